"""Decode graphs with a second branch, against the same kernels in a row. A race would show at real widths."""

from contextlib import nullcontext
from pathlib import Path

import pytest

from benchmarks.shapes import write_shape
from benchmarks.workloads import model_folder
from latentserve import LLM
from latentserve.cli.check import generate

pytestmark = pytest.mark.gpu
OPTIONS = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 4096, "max_num_seqs": 20}
OPTIONS |= {"num_gpu_blocks_override": 256, "snapshot_memory_gb": 0.1, "max_num_batched_tokens": 1024}


@pytest.mark.parametrize(("name", "ranks"), [("deepseek-v3.2", 8), ("deepseek-v4-flash", 4), ("glm-5.3-flash", 4)])
def test_a_branch_changes_no_bit(name, ranks, monkeypatch):
    def logprobs():
        with LLM(model_folder(Path(write_shape(name, layers=4)), None, ranks), **OPTIONS) as llm:
            # The first leaves the graphs without an indexer on its way.
            results = generate(llm, 1000, [(2000,), (2100, 5, 70), range(1, 21)], 100)
        return [(result.outputs[0].token_ids, result.outputs[0].cumulative_logprob) for result in results]

    branched = logprobs()
    monkeypatch.setattr("latentserve.runner.graphs.branching", lambda stream: nullcontext())
    assert branched == logprobs()
