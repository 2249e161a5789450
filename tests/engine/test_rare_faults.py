"""Faults that a median hides: a wrong token among thousands, a race between kernels, an access out of bounds."""

import os
import random
import shutil
import subprocess
import sys

import pytest
import torch

from latentserve import LLM, SamplingParams
from latentserve.cli.check import BATCHES, CASES, ENGINE, errors_from_float32, generate, report
from latentserve.models.builtin import VOCAB, write_checkpoint

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", CASES)]
SANITIZER = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")


@pytest.fixture
def folder(name, tmp_path):
    yield write_checkpoint(tmp_path, CASES[name].config)
    (tmp_path / "model.safetensors").unlink()


def random_requests(rng, stems, count):
    def tokens():
        return rng.choice(stems)[: rng.choice([0, 0, 64, 257, 560])] + rng.choices(range(VOCAB), k=rng.randint(1, 100))

    def params():
        mix = {"temperature": rng.choice([0, 0.8]), "top_p": rng.choice([1, 0.9]), "seed": rng.randrange(1000)}
        return SamplingParams(max_tokens=rng.randint(1, 150), ignore_eos=True, logprobs=0, **mix)

    return [tokens() for _ in range(count)], [params() for _ in range(count)]


def test_every_generated_token_is_near_float32_through_prefix_hits_and_preemption(name, folder):
    case, rng, results = CASES[name], random.Random(0), []
    stems = [rng.choices(range(VOCAB), k=560) for _ in range(3)]
    pages = 12 if name == "compressed" else 32  # of 256 tokens, or of 64
    crowded = {"num_gpu_blocks_override": pages, "enable_prefix_caching": True, "snapshot_memory_gb": 0.1}
    with LLM(folder, dtype="bfloat16", **ENGINE | case.options | crowded) as llm:
        for count in (1, 2, 3, 5, 9, 17, 30):
            results += llm.generate(*random_requests(rng, stems, count), use_tqdm=False)
        params = SamplingParams(max_tokens=30, seed=0, ignore_eos=True, logprobs=0)
        filling = [rng.choices(range(VOCAB), k=250) for _ in range(12)]  # they outgrow their pages together
        for prompts in (filling, stems[:1], stems[:1]):
            results += llm.generate(prompts, params, use_tqdm=False)
        assert llm._core.stats().preemptions > 0 and results[-1].num_cached_tokens == 512
    _, generated = errors_from_float32(folder, case.options, results)
    assert report(f"{name} soak", generated, case.limits)


def test_pdl_changes_no_bit(name, folder, monkeypatch):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("PDL needs compute capability 9.0")

    def logprobs(pdl):
        monkeypatch.setenv("LATENTSERVE_PDL", pdl)
        with LLM(folder, **ENGINE | CASES[name].options) as llm:
            results = generate(llm, VOCAB, [*BATCHES, (9, 40)], 200)
        entries = [entry for result in results for entry in result.prompt_logprobs[1:] + result.outputs[0].logprobs]
        return [{token: each.logprob for token, each in entry.items()} for entry in entries]

    on, off = logprobs("1"), logprobs("0")
    different = sum(first != second for first, second in zip(on, off, strict=True))
    print(f"{name}: {different} of {len(on)} logprobs differ with PDL off")
    assert not different


# Without the caching allocator every tensor is an allocation of its own, but no graph can be captured.
UNDER_MEMCHECK = """
import sys
from latentserve import LLM
from latentserve.cli.check import CASES, ENGINE, generate
from latentserve.models.builtin import VOCAB

small = {"enforce_eager": True, "max_num_seqs": 5, "max_num_batched_tokens": 256, "num_gpu_blocks_override": 16}
with LLM(sys.argv[1], **ENGINE | CASES[sys.argv[2]].options | small) as llm:
    print(len(generate(llm, VOCAB, [(639,), (1, 17, 63, 70, 255)], 3)), "requests finished")
"""


@pytest.mark.slow
@pytest.mark.skipif(not SANITIZER, reason="needs compute-sanitizer, from the CUDA toolkit")
def test_memcheck_finds_no_illegal_access(name, folder):
    memcheck = [SANITIZER, "--tool=memcheck", "--padding=4096", "--report-api-errors=no", "--print-limit=5"]
    command = [*memcheck, "--target-processes=application-only", sys.executable, "-c", UNDER_MEMCHECK, folder, name]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if "Device not supported" in result.stdout:
        pytest.skip("compute-sanitizer does not support this device")
    print(f"{name}: {result.stdout}")
    assert result.returncode == 0 and "6 requests finished" in result.stdout
    assert "ERROR SUMMARY: 0 errors" in result.stdout
