import json
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file, save_file

from latentserve import SamplingParams
from latentserve.errors import ConfigError
from latentserve.options import EngineOptions
from latentserve.runner.drafter import Proposer
from latentserve.scheduler.drafts import NgramLookup
from tests.speculation.scripts import speculative
from tests.support.checkpoints import SMALL, Checkpoint, generate, random_oracle, random_prompts
from tests.support.tiny import assert_same, run, tiny_folder, tiny_llm

REUSE = "index_share_for_mtp_iteration"


def with_mtp_layer(folder, kind):
    """transformers builds three layers and the third becomes the MTP layer's. Returns the rest of that layer too."""
    with open(f"{tiny_folder(kind)}/config.json") as file:
        config = {key: value for key, value in (json.load(file) | SMALL).items() if key != "quantization_config"}
    oracle = random_oracle(config | {"num_hidden_layers": 3})
    oracle.save_pretrained(folder)
    own = {name: 1 + 0.3 * torch.randn(64) for name in ("enorm", "hnorm", "shared_head.norm")}
    own["eh_proj"] = torch.randn(64, 128) / 11
    tensors = load_file(folder / "model.safetensors") | {f"model.layers.2.{name}.weight": own[name] for name in own}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint(folder, oracle), own


@torch.no_grad()
def expected_draft_logits(oracle, own, tokens, drafts):
    """Uncached, through transformers' layers."""

    def norm(x, weight):
        return x * (x.square().mean(-1, keepdim=True) + oracle.config.rms_norm_eps).rsqrt() * weight

    model, layers, final = oracle.model, oracle.model.layers, oracle.model.norm
    model.layers = layers[:2]
    states = model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
    model.layers, model.norm = layers[2:], torch.nn.Identity()
    following, logits = list(tokens[1:]), []
    for _ in range(drafts):
        joined = torch.cat(
            [norm(model.embed_tokens(torch.tensor([following])), own["enorm"]), norm(states, own["hnorm"])], -1
        )
        out = model(inputs_embeds=joined @ own["eh_proj"].T, use_cache=False).last_hidden_state
        last = norm(out[:, -1:], own["shared_head.norm"])
        logits.append(oracle.lm_head(last)[0, 0])
        states, following = torch.cat([states, last], 1), [*following, int(logits[-1].argmax())]
    model.layers, model.norm = layers, final
    return logits


def reuse_selection(oracle, row):
    """In the MTP layer, the tokens after this row select what it does."""

    def hook(indexer, inputs, selected):
        selected[:, row:] = selected[:, row, None].where(selected[:, row, None] <= row, -1)

    return oracle.model.layers[2].self_attn.indexer.register_forward_hook(hook)


@pytest.mark.parametrize(
    ("kind", "length", "reuses"),
    [("latent", 62, False), ("sparse", 62, False), ("sparse", 62, True), ("sparse", 14, True)],  # top-k is 16
)
def test_mtp_logits_match_an_independent_computation(tmp_path, monkeypatch, poisoned_memory, kind, length, reuses):
    checkpoint, own = with_mtp_layer(tmp_path, kind)
    seen, sample = [], Proposer._sample
    monkeypatch.setattr(
        Proposer, "_sample", lambda self, logits, *rest: seen.append(logits[0]) or sample(self, logits, *rest)
    )
    options = {"max_num_batched_tokens": 37, "async_scheduling": True, "hf_overrides": {REUSE: reuses}}
    llm = checkpoint.llm(speculative_config=speculative("mtp", 3), **options)
    [prompt] = random_prompts(length)
    output = generate(llm, [prompt], max_tokens=14)[0].outputs[0].token_ids
    assert llm._core.stats().accepted_draft_tokens == 0  # so step n leaves n + 1 tokens
    for step in range(4):
        with reuse_selection(checkpoint.oracle, length + step - 1) if reuses else nullcontext():
            expected = expected_draft_logits(checkpoint.oracle, own, [*prompt, *output[: step + 1]], 3)
        torch.testing.assert_close(seen[3 * step : 3 * step + 3], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("overlap_scheduling", [False, True])
def test_a_model_accepts_all_of_its_own_drafts(poisoned_memory, overlap_scheduling):
    """Also when sampling, since the two share their noise; and after a prefix hit."""
    prompts, params = random_prompts(70, 5), SamplingParams(temperature=1, seed=3, max_tokens=21, logprobs=0)
    config = {"model": tiny_folder("latent"), "num_speculative_tokens": 4}
    llm = tiny_llm("latent", speculative_config=config, async_scheduling=overlap_scheduling, max_num_batched_tokens=32)
    plain = run(tiny_llm("latent"), prompts, params)
    for _ in range(2):
        assert_same(run(llm, prompts, params), plain)
    stats = llm._core.stats()
    assert stats.accepted_draft_tokens == stats.draft_tokens > 40 and stats.prefix_hit_tokens == 64


@pytest.mark.parametrize("overlap_scheduling", [False, True])
def test_ngram_follows_a_repeating_output(overlap_scheduling):
    config = {"method": "ngram", "num_speculative_tokens": 4}
    llm = tiny_llm("grouped", speculative_config=config, async_scheduling=overlap_scheduling)
    params = SamplingParams(temperature=0, max_tokens=60, logit_bias={9: 99.0})
    assert run(llm, [[1, 2, 3]], params)[0].outputs[0].token_ids == [9] * 60
    assert llm._core.stats().accepted_draft_tokens >= 40


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 5, 1, 2], [3, 4, 5]),
        ([7, 1, 2, 3, 0, 1, 2, 4, 7, 1, 2], [3, 0, 1]),  # the longest match, not the latest
        ([1, 2, 3, 1, 2, 4, 5, 1, 2], [4, 5, 1]),  # the latest among equals
        ([8, 1, 2, 1, 2], [1, 2, 1]),
        ([0xD800, 160000, 5, 0xD800, 160000], [5, 0xD800, 160000]),
        ([1, 2, 3, 2], []),
        ([1], []),
    ],
)
def test_lookup(tokens, expected):
    assert NgramLookup(tokens, 2, 4).guess(3) == expected


def test_backing_off_and_trying_again(scripts):
    [prompt], params = random_prompts(5), SamplingParams(temperature=1, seed=0, max_tokens=200)
    [plain] = run(tiny_llm("grouped"), [prompt], params)
    scripts.add(0, plain, 0)
    scripts.by_seed[0][105:205] = plain.outputs[0].token_ids[100:]
    llm = tiny_llm("grouped", speculative_config=speculative("ngram", 4, back_off=True))
    assert_same(run(llm, [prompt], params), [plain])
    assert sum(drafts for start, drafts, _ in scripts.verdicts if start < 100) <= 10
    assert sum(accepted for _, _, accepted in scripts.verdicts) >= 50


@pytest.mark.parametrize(
    ("sequences", "keys", "most"), [(3, {"disable_by_batch_size": 3}, 0), (64, {}, 3), (129, {}, 0)]
)
def test_large_batches_get_fewer_drafts(scripts, sequences, keys, most):
    scripts.by_seed[0] = [3] * 99
    config = speculative("ngram", 6, **keys)
    llm = tiny_llm("grouped", speculative_config=config, max_num_seqs=256, num_gpu_blocks_override=256)
    run(llm, [[1]] * sequences, SamplingParams(temperature=0, seed=0, max_tokens=6, logit_bias={9: 99.0}))
    assert max((drafts for _, drafts, _ in scripts.verdicts), default=0) == most


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "eagle3", "model": "x"}, "method='eagle3' is not supported"),
        ({}, "method=None is not supported"),
        ({"method": "draft_model"}, "model is missing"),
        ({"method": "dspark", "model": "x"}, "repository of its own"),
        ({"method": "mtp", "model": "x"}, "belong to the method draft_model"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "at least 1"),
        ({"method": "ngram", "num_speculative_tokens": 16}, "at most 15"),
        ({"method": "ngram", "num_speculative_tokens": "3"}, "wrong type"),
        ({"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 2}, "above prompt_lookup_max"),
        ({"method": "ngram", "speculative_token_tree": "[]"}, "no key 'speculative_token_tree'"),
    ],
)
def test_bad_configs_are_refused(config, message):
    with pytest.raises(ConfigError, match=message):
        EngineOptions(speculative_config=config)


@pytest.mark.parametrize(
    ("kind", "config", "overrides", "message"),
    [
        ("grouped", {"method": "mtp"}, {}, "has no multi-token prediction layer"),
        ("latent", {"method": "deepseek_mtp"}, {"num_nextn_predict_layers": 0}, "has no multi-token prediction layer"),
        ("latent", {"model": "grouped"}, {"vocab_size": 300}, "vocabulary of 256 tokens"),
        ("latent", {"model": "delta"}, {}, "cannot be rolled back"),
    ],
)
def test_unusable_drafters_are_refused(kind, config, overrides, message):
    config = config | ({"model": tiny_folder(config["model"])} if "model" in config else {})
    with pytest.raises(ConfigError, match=message):
        tiny_llm(kind, speculative_config=config, hf_overrides=overrides)


def test_mtp_is_refused_where_its_tensors_were_left_out(tmp_path):
    checkpoint, _ = with_mtp_layer(tmp_path, "latent")
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({name: tensors[name] for name in tensors if ".layers.2." not in name}, tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match=r"lacks the tensor model\.layers\.2\..*ngram"):
        checkpoint.llm(speculative_config={"method": "mtp"})
