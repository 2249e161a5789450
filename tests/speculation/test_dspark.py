"""DSpark's drafts are those of a plain oracle, and the output that of plain decoding, wherever the engine takes it."""

import json
import random
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from latentserve import LLM, SamplingParams
from latentserve.errors import ConfigError
from latentserve.models.assembly import META, assemble
from latentserve.models.decoder import Decoder
from latentserve.models.source import ModelSource
from latentserve.options import EngineOptions
from latentserve.parallel.place import ALONE
from tests.models import test_deepseek_v4 as v4
from tests.speculation.scripts import speculative
from tests.speculation.test_graphs import excerpt_of, pretend_to_capture
from tests.support import v41_files
from tests.support.batches import as_pieces_see
from tests.support.dspark import DSparkOracle
from tests.support.ranks import DATA, EXPERT, PIPELINE, SMALL_ENGINE, TENSOR, ranks_as_threads
from tests.support.tiny import VOCAB, assert_same, run, tiny_llm

pytestmark = pytest.mark.usefixtures("poisoned_memory")
BLOCK = 5
DSPARK = {"dspark_block_size": BLOCK, "dspark_noise_token_id": 250, "dspark_markov_rank": 16}
SMALLER = {"sliding_window": 16, "hc_sinkhorn_iters": 2, "n_routed_experts": 4}


@dataclass(eq=False)
class Model:
    folder: Path
    oracle: DSparkOracle
    taps: object  # from a tuple of tokens to what the drafter reads of them

    def llm(self, **options):
        with ranks_as_threads() if any("parallel" in name for name in options) else nullcontext():
            return LLM(str(self.folder), **SMALL_ENGINE | options)


def add_drafter(folder, config, tensors):
    """Adds random tensors for the drafter to the checkpoint, and returns its oracle."""
    source = ModelSource(EngineOptions(str(folder), load_format="dummy", speculative_config={"method": "dspark"}))
    for name, (shape, _, _) in assemble(source, META, torch.float32, ALONE).builder.loader.requested.items():
        if name.startswith("mtp."):
            tensors[name] = torch.randn(shape) * shape[-1] ** -0.5 if len(shape) > 1 else 1 + 0.3 * torch.randn(shape)
    save_file(tensors, folder / "model.safetensors")
    return DSparkOracle(config, tensors)


def v4_model(folder):
    """Of two pipeline stages, the last one's first tap is what it receives."""
    config = v4.CONFIG | SMALLER | DSPARK | {"compress_ratios": [0, 4, 128, 0, 0], "dspark_target_layer_ids": [1, 2]}
    network = v4.v4_oracle(config)
    tensors = {v4.published_name(name): each.clone() for name, each in v4.saved_tensors(network, folder).items()}
    (folder / "config.json").write_text(json.dumps(config))

    @torch.no_grad()
    def taps(tokens):
        means = []
        layers = [network.model.layers[index] for index in config["dspark_target_layer_ids"]]
        hooks = [layer.register_forward_hook(lambda *call: means.append(call[2][0].mean(1))) for layer in layers]
        network(torch.tensor([tokens]), use_cache=False)
        for hook in hooks:
            hook.remove()
        return torch.cat(means, -1)

    return Model(folder, add_drafter(folder, config, tensors), cache(taps))


def v41_model(folder):
    """The first target layer looks up n-grams, and starts the last of two pipeline stages."""
    config = v41_files.CONFIG | DSPARK | {"dspark_target_layer_ids": [3, 5], "dspark_n_routed_experts": 2}
    config |= {"dspark_num_experts_per_tok": 1, "compress_ratios": [*v41_files.LAYERS["compress_ratios"], 0, 0]}
    network = v41_files.write_v41(folder, config).oracle

    def taps(tokens):
        network.logits(list(tokens), means := [])
        return torch.cat([means[index] for index in config["dspark_target_layer_ids"]], -1)

    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    return Model(folder, add_drafter(folder, config, tensors), cache(taps))


@pytest.fixture(scope="module", params=[v4_model, pytest.param(v41_model, marks=pytest.mark.slow)], ids=["v4", "v4.1"])
def model(request, tmp_path_factory):
    torch.manual_seed(0)
    return request.param(tmp_path_factory.mktemp("dspark"))


def prompt(length):
    return random.Random(length).choices(range(VOCAB), k=length)


def params(seed, tokens):
    """Odd seeds sample."""
    return SamplingParams(temperature=seed % 2, seed=seed, max_tokens=tokens, ignore_eos=True, logprobs=0)


@cache
def plain(model, lengths, tokens):
    with model.llm() as llm:
        return run(llm, list(map(prompt, lengths)), [params(seed, tokens) for seed in range(len(lengths))])


def check(model, llm, scripts, lengths, tokens=10, rights=(2, 9, 0)):
    """Forces `rights` accepted drafts in turn. Holds the output to plain decoding, and every block to the oracle."""
    expected = plain(model, lengths, tokens)
    for seed, result in enumerate(expected):
        scripts.add(seed, result, rights[seed % len(rights)])
    scripts.blocks.clear()
    results = run(llm, list(map(prompt, lengths)), [params(seed, tokens) for seed in range(len(lengths))])
    assert_same(results, expected, 1e-4)
    assert {seed for seed, _ in scripts.blocks} == set(range(len(lengths)))
    for (seed, position), (drafts, logits) in scripts.blocks.items():
        whole = (*expected[seed].prompt_token_ids, *expected[seed].outputs[0].token_ids)
        if position < len(whole):  # a step may be in flight when its sequence ends
            tokens = [whole[position], *drafts[:-1]]
            wanted = model.oracle.draft_logits(model.taps(whole)[:position], tokens, max(BLOCK, len(drafts)))
            torch.testing.assert_close(logits, wanted, atol=2e-4, rtol=0)
            assert seed % 2 or drafts == wanted.argmax(1).tolist()
    return results


@pytest.mark.parametrize("overlap_scheduling", [False, True])
def test_every_accept_count_greedy_and_seeded(model, scripts, overlap_scheduling):
    """Seven drafts, as in the published command. Contexts are shorter and longer than the window, and cross 128."""
    options = {"async_scheduling": overlap_scheduling, "max_num_seqs": 16, "max_num_batched_tokens": 1024}
    llm = model.llm(speculative_config=speculative("dspark", 7), **options)
    check(model, llm, scripts, (1, 121, 12, 30) * 4, rights=[right for right in range(8) for _ in range(2)])
    assert {accepted for _, drafts, accepted in scripts.verdicts if drafts == 7} == set(range(8))


def test_chunks_and_fewer_drafts_than_the_block(model, scripts):
    llm = model.llm(speculative_config=speculative("dspark", 2), max_num_batched_tokens=19)
    check(model, llm, scripts, (3, 70, 40))
    assert scripts.accept_counts == {0, 1, 2}


def test_prefix_hits_from_a_cut_and_from_the_end_of_a_chunk(model, scripts):
    for budget in (1024, 128):
        llm = model.llm(speculative_config=speculative("dspark", 7), max_num_batched_tokens=budget)
        hits = [check(model, llm, scripts, (258,), tokens=4)[0].num_cached_tokens for _ in range(2)]
        assert hits == [0, 256]


def test_preemption_the_host_tier_and_the_longest_sequence(model, scripts):
    options = {"num_gpu_blocks_override": 2, "kv_offloading_size": 0.01, "max_model_len": 268}
    llm = model.llm(speculative_config=speculative("dspark", BLOCK), async_scheduling=True, **options)
    check(model, llm, scripts, (250, 251))
    assert llm._core.stats().preemptions > 0
    check(model, llm, scripts, (258, 257))
    assert [result.num_cached_tokens for result in check(model, llm, scripts, (258, 257))] == [256, 256]


@pytest.mark.parametrize("layout", [TENSOR | EXPERT, PIPELINE, DATA | EXPERT], ids=["tensor", "pipeline", "data"])
def test_layouts(model, scripts, layout):
    with model.llm(speculative_config=speculative("dspark", BLOCK), **layout) as llm:
        check(model, llm, scripts, (3, 70, 40))
    assert max(scripts.accept_counts) == BLOCK


def test_v41_in_a_pipeline(tmp_path, scripts):
    """The quick one of V4.1's tests."""
    model = v41_model(tmp_path)
    with model.llm(speculative_config=speculative("dspark", BLOCK), **PIPELINE) as llm:
        check(model, llm, scripts, (3, 40))


def test_graphs(model, scripts, monkeypatch):
    """Stand-ins, with the padding of decode graphs, and with the gaps of piecewise ones."""
    for module in ("runner", "block_drafter"):
        monkeypatch.setattr(f"latentserve.runner.{module}.capture", pretend_to_capture)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    llm = model.llm(speculative_config=speculative("dspark", BLOCK), async_scheduling=True, max_num_seqs=6)
    runner, forward = llm._core.executor._started.runner, Decoder.forward
    runner.capture_graphs(runner.graph_shapes(100), excerpt_of(runner))

    def forward_with_gaps(decoder, batch, cache):
        return forward(decoder, as_pieces_see(batch), cache)

    monkeypatch.setattr(Decoder, "forward", forward_with_gaps)
    check(model, llm, scripts, (3, 70, 40))


def test_drafts_are_sampled_with_the_noise_of_the_target():
    """So hot that the noise alone picks the tokens: then every draft is right."""
    llm = tiny_llm("blockwise", speculative_config={"method": "dspark", "back_off": False}, async_scheduling=True)
    hot = SamplingParams(temperature=1e6, seed=1, max_tokens=19)
    assert_same(run(llm, [[1, 2], [3]], hot), run(tiny_llm("blockwise"), [[1, 2], [3]], hot))
    stats = llm._core.stats()
    assert stats.accepted_draft_tokens == stats.draft_tokens == 2 * 3 * BLOCK


def test_a_sequence_starts_with_a_whole_block(scripts):
    """The pass is paid for once. At the cost of MTP's drafts, it would get two."""
    scripts.by_seed[0] = [9] * 99
    llm = tiny_llm("blockwise", speculative_config={"method": "dspark"})
    run(llm, [[1]], SamplingParams(temperature=0, seed=0, max_tokens=20, logit_bias={9: 99.0}))
    assert scripts.verdicts[0][1:] == (BLOCK, BLOCK) and BLOCK > 2


def test_a_sequence_that_backs_off_costs_no_pass(scripts):
    scripts.by_seed[0] = [3] * 99
    llm = tiny_llm("blockwise", speculative_config={"method": "dspark"})
    run(llm, [[1]], SamplingParams(temperature=0, seed=0, max_tokens=40, logit_bias={9: 99.0}))
    assert 1 < len(scripts.blocks) < 8


@pytest.mark.parametrize(
    ("kind", "method", "overrides", "options", "message"),
    [
        ("latent", "dspark", {}, {}, "has no DSpark drafter"),
        ("compressed", "dspark", {}, {}, "has no DSpark drafter"),
        ("blockwise", "mtp", {}, {}, "Use the speculative method dspark"),
        ("blockwise", "dspark", {"dspark_target_layer_ids": [1, 2]}, {}, "dspark_target_layer_ids is"),
        ("blockwise", "dspark", {"dspark_noise_token_id": VOCAB}, {}, "dspark_noise_token_id is"),
        ("blockwise", "dspark", {"compress_ratios": [4, 128]}, {}, "each of DSpark's stages"),
        (
            "blockwise",
            "dspark",
            {"num_hidden_layers": 3, "compress_ratios": [0] * 4},
            PIPELINE,
            "DSpark cannot be used.*starts at layer 2. Lower pipeline_parallel_size",
        ),
    ],
)
def test_what_cannot_work_is_refused(kind, method, overrides, options, message):
    with pytest.raises(ConfigError, match=message):
        tiny_llm(kind, speculative_config={"method": method}, hf_overrides=overrides, **options)
