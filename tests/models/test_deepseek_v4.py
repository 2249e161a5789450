import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.shapes import shape
from latentserve.cache.storage import CacheLayout
from latentserve.cache.tensors import Cache
from latentserve.errors import ConfigError
from latentserve.models.raw_config import RawConfig
from latentserve.models.registry import read_architecture
from latentserve.models.source import ModelSource
from latentserve.ops.runtime.dispatch import use_kernels
from latentserve.ops.sparse.reference import sparse_attention
from latentserve.options import EngineOptions
from latentserve.protocol.step import Capacity
from tests.support.batches import make_batch
from tests.support.checkpoints import SMALL, VOCAB, Checkpoint, errors, generate, random_oracle, random_prompts
from tests.support.offline import assert_compiles, every_card, warm_up_model
from tests.support.pressure import errors_under_pressure

PAGE, CPU = 256, torch.device("cpu")
FLASH = {key: value for key, value in shape("deepseek-v4-flash").items() if key != "quantization_config"}
PRO_WIDTHS = {"hidden_size": 7168, "num_attention_heads": 128, "o_groups": 16, "q_lora_rank": 1536, "index_topk": 1024}
CONFIG = FLASH | {key: value for key, value in SMALL.items() if key != "intermediate_size"}
CONFIG |= {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "swiglu_limit": 1.0}
CONFIG |= {"num_attention_heads": 4, "head_dim": 64, "qk_rope_head_dim": 16, "q_lora_rank": 32, "o_lora_rank": 32}
CONFIG |= {"o_groups": 2, "index_n_heads": 32, "index_head_dim": 64, "index_topk": 12}  # few heads would score ties
CONFIG |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_nextn_predict_layers": 1}


def v4_oracle(config, device="cpu"):
    """Also with sinks, position biases and stream weights that are large enough to matter, and a random hash table."""
    oracle = random_oracle(config, device)
    for name, tensor in oracle.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), config["n_routed_experts"]).topk(tensor.shape[1]).indices)
        elif name.endswith(("sinks", "position_bias", "base", "scale")):
            tensor.normal_(0.5, 1)
    return oracle


def saved_tensors(oracle, folder):
    transformers.logging.disable_progress_bar()
    oracle.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def published_name(name):
    name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
    return name.replace(".attn.norm.", ".attn.kv_norm.")


@pytest.fixture(scope="module")
def as_saved(tmp_path_factory):
    torch.manual_seed(0)
    checkpoint = Checkpoint(tmp_path_factory.mktemp("saved"), v4_oracle(CONFIG))
    saved_tensors(checkpoint.oracle, checkpoint.folder)
    return checkpoint


@pytest.fixture(scope="module")
def drafter():
    """transformers has no MTP module for V4, but a model of one layer holds all of it except the input's tensors."""
    torch.manual_seed(1)
    inputs = {f"{name}norm.weight": 1 + 0.2 * torch.randn(64) for name in "eh"}
    inputs |= {f"{name}_proj.weight": torch.randn(64, 64) / 8 for name in "eh"}
    return v4_oracle(CONFIG | {"num_hidden_layers": 1, "num_hash_layers": 0}), inputs


@pytest.fixture(scope="module")
def checkpoint(as_saved, drafter, tmp_path_factory):
    """With the maker's config keys and tensor names."""
    folder, (layer, inputs) = tmp_path_factory.mktemp("published"), drafter
    tensors = {published_name(name): each for name, each in load_file(as_saved.folder / "model.safetensors").items()}
    for name, tensor in (saved_tensors(layer, tmp_path_factory.mktemp("drafter")) | inputs).items():
        if published_name(name) not in ("embed.weight", "head.weight"):
            tensors["mtp.0." + published_name(name).removeprefix("layers.0.")] = tensor
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return Checkpoint(folder, as_saved.oracle)


class Stepper:
    """A decoder without an engine, for spans that the test chooses. Each sequence has one page."""

    def __init__(self, checkpoint, sequences, max_drafts=0):
        source = ModelSource(EngineOptions(str(checkpoint.folder)))
        self.decoder, builder = source.build(CPU, torch.float32)[:2]
        self.predictor = source.architecture.predictor(builder, self.decoder)
        builder.loader.fill(0)
        layout = CacheLayout(tuple(builder.storages), PAGE, max_drafts)
        self.cache = Cache(layout, Capacity(PAGE, sequences, sequences), CPU)

    def batch(self, starts, tokens):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # the same slots and pages in every step
            batch = make_batch(
                [(start, len(ids)) for start, ids in zip(starts, tokens, strict=True)], CPU, page_size=PAGE
            )
        return replace(batch, token_ids=torch.tensor([token for ids in tokens for token in ids], dtype=torch.int32))

    def logprobs(self, starts, tokens):
        return self.decoder.logits(self.decoder.forward(self.batch(starts, tokens), self.cache)).log_softmax(-1)


@pytest.mark.parametrize("chunk", [512, 150, 21])
def test_matches_transformers_however_it_is_chunked(checkpoint, chunk, poisoned_memory):
    prompts = random_prompts(1, 7, 125, 290)
    checkpoint.assert_matches(generate(checkpoint.llm(max_num_batched_tokens=chunk), prompts, prompt_logprobs=0))


def test_reads_what_transformers_saves(as_saved):
    assert "compress_ratios" not in json.loads((as_saved.folder / "config.json").read_text())
    as_saved.assert_matches(generate(as_saved.llm(), random_prompts(140), prompt_logprobs=0))


def test_a_prefix_hit_restores_the_window_and_the_compressors(checkpoint, poisoned_memory):
    llm, (first, other) = checkpoint.llm(max_num_seqs=1), random_prompts(PAGE + 2, 140)
    results = generate(llm, [first, other, first, [*first[:PAGE], 5]])
    assert [result.num_cached_tokens for result in results] == [0, 0, PAGE, PAGE]
    checkpoint.assert_matches(results)


def test_snapshots_of_prefills_that_share_a_budget(checkpoint, poisoned_memory):
    llm, prompts = checkpoint.llm(max_num_batched_tokens=100), random_prompts(270, 300)
    generate(llm, prompts, max_tokens=1)
    results = generate(llm, prompts)
    assert [result.num_cached_tokens for result in results] == [PAGE, PAGE]
    checkpoint.assert_matches(results)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_tokens_that_are_grouped_see_one_run_of_each_list(checkpoint, kv_cache_dtype, monkeypatch):
    """Only the Hopper kernel reads the groups, so on the CPU nothing else would show a wrong one."""
    attend, grouped = sparse_attention.reference, set()

    def checked(q, q_rope, sources, *args, groups=None, **rest):
        for first, count in [] if groups is None else groups.tolist():
            for _, selection in sources:
                begins, lengths = selection.ranges[first : first + count].unbind(1)
                ends = begins + lengths
                assert (begins.diff() >= 0).all() and (ends.diff() >= 0).all() and (begins[1:] <= ends[:-1]).all()
        if groups is not None:
            assert [first + each for first, count in groups.tolist() for each in range(count)] == list(range(len(q)))
            grouped.add(len(sources))
        return attend(q, q_rope, sources, *args, **rest)

    monkeypatch.setattr(sparse_attention, "reference", checked)
    generate(checkpoint.llm(max_num_batched_tokens=70, kv_cache_dtype=kv_cache_dtype), random_prompts(1, 30, 19, 290))
    assert grouped == {1, 2}


def test_a_reused_slot_starts_empty(checkpoint):
    checkpoint.assert_matches(generate(checkpoint.llm(max_num_seqs=1), random_prompts(150, 1), max_tokens=9))


def test_preemption(checkpoint, poisoned_memory):
    llm = checkpoint.llm(num_gpu_blocks_override=2)
    checkpoint.assert_matches(generate(llm, random_prompts(252, 250), max_tokens=10))
    assert llm._core.stats().preemptions > 0


def test_speculation_changes_no_token(checkpoint, poisoned_memory):
    llm = checkpoint.llm(speculative_config={"method": "mtp", "num_speculative_tokens": 3})
    checkpoint.assert_matches(generate(llm, random_prompts(3, 123), max_tokens=10))


@pytest.mark.slow
def test_heads_and_output_groups_split_over_two_ranks(checkpoint):
    with checkpoint.llm(tensor_parallel_size=2) as llm:
        checkpoint.assert_matches(generate(llm, random_prompts(3, 140), prompt_logprobs=0))


def test_rejected_drafts_leave_no_trace(checkpoint, poisoned_memory):
    """Six drafts, every count of accepted ones, and every start around the end of a block of 128."""
    starts, kept = zip(*((start, 1 + accepted) for start in range(121, 130) for accepted in range(7)), strict=True)
    (truth,), stepper = random_prompts(150), Stepper(checkpoint, len(starts), max_drafts=6)
    stepper.logprobs([0] * len(starts), [truth[:start] for start in starts])
    ends = [start + count for start, count in zip(starts, kept, strict=True)]
    stepper.logprobs(starts, [(truth[start:end] + [0] * 6)[:7] for start, end in zip(starts, ends, strict=True)])
    found = stepper.logprobs(ends, [truth[end : end + 9] for end in ends])
    expected = checkpoint.logprobs(truth)
    assert (found - torch.cat([expected[end : end + 9] for end in ends])).abs().max() < 1e-3


@torch.no_grad()
def test_draft_logits(checkpoint, drafter):
    (tokens,), main, (layer, inputs) = random_prompts(150), checkpoint.oracle, drafter
    ids, seen = torch.tensor([tokens]), []
    with main.model.hc_head.register_forward_pre_hook(lambda _, arguments: seen.extend(arguments)):
        main(ids[:, :-1], use_cache=False)

    def project(x, name):
        return torch.rms_norm(x, (64,), inputs[f"{name}norm.weight"], 1e-6) @ inputs[f"{name}_proj.weight"].T

    streams = project(seen[0], "h") + project(main.model.embed_tokens(ids[:, 1:]), "e")[:, :, None]
    with layer.model.layers[0].register_forward_pre_hook(lambda _, arguments: (streams, *arguments[1:])):
        expected = main.lm_head(layer.model(ids[:, 1:], use_cache=False).last_hidden_state)[0]

    stepper = Stepper(checkpoint, 1)
    state = stepper.predictor.start(stepper.decoder.forward(stepper.batch([0], [tokens[:-1]]), stepper.cache))
    state = stepper.predictor.forward(state, stepper.batch([0], [tokens[1:]]), stepper.cache)
    assert (stepper.predictor.logits(state) - expected).abs().max() < 1e-3


def test_the_kernels_together(checkpoint, poisoned_memory):
    """A decode step that ends a block of either size. On a GPU, the engine's tests below do this."""
    if torch.cuda.is_available():
        pytest.skip("needs Triton's interpreter")
    (tokens,), stepper = random_prompts(129), Stepper(checkpoint, 1)
    stepper.logprobs([0], [tokens[:127]])
    with use_kernels():
        found = stepper.logprobs([127], [tokens[127:]])
    assert (found - checkpoint.logprobs(tokens)[127:]).abs().max() < 1e-3


def test_dummy_weights_spread_tokens_over_the_experts(checkpoint):
    source = ModelSource(EngineOptions(str(checkpoint.folder), load_format="dummy", enable_expert_metrics=True))
    decoder, builder = source.build(CPU, torch.float32)[:2]
    builder.loader.fill(0)
    batch = replace(make_batch([(0, VOCAB)], CPU, page_size=PAGE), token_ids=torch.arange(VOCAB))
    decoder.forward(batch, Cache(CacheLayout(tuple(builder.storages), PAGE), Capacity(PAGE, 1, 1), CPU))
    counts = torch.stack(list(builder.expert_counters.values())).float()
    assert len(counts) == 3 and (counts > counts.mean() / 2).all()


def test_a_hash_table_that_names_no_expert_is_refused(checkpoint, tmp_path):
    tensors = load_file(checkpoint.folder / "model.safetensors")
    tensors["layers.0.ffn.gate.tid2eid"][3, 1] = 8
    save_file(tensors, tmp_path / "model.safetensors")
    shutil.copy(checkpoint.folder / "config.json", tmp_path)
    with pytest.raises(ConfigError, match="tid2eid"):
        Checkpoint(tmp_path, None).llm()


def test_a_model_with_dspark_runs_without_it_and_refuses_mtp(checkpoint):
    overrides = {"hf_overrides": {"dspark_block_size": 5}}
    with pytest.raises(ConfigError, match="method dspark"):
        checkpoint.llm(**overrides, speculative_config={"method": "mtp"})
    checkpoint.assert_matches(generate(checkpoint.llm(**overrides), random_prompts(5)))


@pytest.mark.parametrize(
    "change",
    [
        {"hc_mult": 2},
        {"compress_ratios": [0, 8, 128]},
        {"compress_ratios": [0, 4]},
        {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 128}},
        {"layer_types": ["full_attention"] * 3},
        {"mlp_layer_types": ["dense"] * 3},
        {"scoring_func": "sigmoid"},
        {"n_group": 4},
        {"n_shared_experts": 2},
        {"num_experts_per_tok": 9},
        {"num_key_value_heads": 4},
        {"o_groups": 3},
        {"head_dim": 96},
        {"index_topk_freq": 2},
        {"rope_scaling": CONFIG["rope_scaling"] | {"attention_factor": 1.3}},
    ],
    ids=str,
)
def test_variants_are_refused_by_name(change):
    with pytest.raises(ConfigError, match=next(iter(change))):
        read_architecture(RawConfig(CONFIG | change))


def three_layers():
    warm_up_model(shape("deepseek-v4-flash", layers=3) | {"compress_ratios": [0, 4, 128], "num_hash_layers": 1})


@pytest.mark.slow
@every_card
def test_every_kernel_of_the_model_compiles(capability):
    assert_compiles(three_layers, capability)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"kv_cache_dtype": "fp8"}, {"speculative_config": {"method": "mtp"}}], ids=str)
def test_graphs_preemption_and_prefix_hits_on_unwritten_memory(checkpoint, options, monkeypatch):
    for found in errors_under_pressure(checkpoint, options, monkeypatch):
        assert found.isfinite().all() and found.median() < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("changes", [{}, {"index_topk": 64}, PRO_WIDTHS], ids=["flash", "selecting", "pro"])
def test_at_real_widths_bfloat16_is_as_close_to_float32_as_in_transformers(tmp_path, changes):
    config = FLASH | {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1} | changes
    config |= {"vocab_size": 4096, "n_routed_experts": 8, "moe_intermediate_size": 512, "pad_token_id": None}
    checkpoint = Checkpoint(tmp_path, v4_oracle(config, "cuda"))

    def cast_weights(dtype):
        """Buffers, such as the rotary frequencies, stay in float32."""
        for parameter in checkpoint.oracle.parameters():
            parameter.data = parameter.data.bfloat16().to(dtype)

    cast_weights(torch.bfloat16)
    saved_tensors(checkpoint.oracle, tmp_path)
    on_gpu = {"device": "cuda", "dtype": "bfloat16", "max_num_batched_tokens": 512, "snapshot_memory_gb": 0.01}
    with checkpoint.llm(**on_gpu, max_model_len=1024) as llm:
        results = generate(llm, random_prompts(1, 200, 600, vocab=4096), max_tokens=140, prompt_logprobs=0)

    def logprobs(dtype):
        cast_weights(dtype)
        return [checkpoint.logprobs([*result.prompt_token_ids, *result.outputs[0].token_ids]) for result in results]

    ours, theirs = [], []
    for result, exact, peer in zip(results, logprobs(torch.float32), logprobs(torch.bfloat16), strict=True):
        following = torch.tensor([*result.prompt_token_ids[1:], *result.outputs[0].token_ids])[:, None]
        ours.append(errors(result, exact))
        theirs.append((peer - exact)[:-1].gather(1, following)[:, 0].abs())
    for statistic in (torch.median, torch.mean):
        found, allowed = statistic(torch.cat(ours)), statistic(torch.cat(theirs))
        print(f"{statistic.__name__} error {found:.4f}, transformers' {allowed:.4f}")
        assert found <= allowed
