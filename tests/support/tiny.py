"""The smallest model of each kind of storage, with dummy weights, for comparing an engine with another engine."""

import json
from functools import cache
from pathlib import Path

from benchmarks.shapes import shape, write_shape
from latentserve import LLM

VOCAB = 256
_COMMON = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32}
_COMMON |= {"quantization_config": None, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
_LATENT = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 32}
_LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16, "first_k_dense_replace": 1}
_INDEX = {"index_n_heads": 8, "index_head_dim": 64, "index_topk": 16}
_DELTA = {"num_heads": 2, "head_dim": 16, "short_conv_kernel_size": 4, "kda_layers": [1], "full_attn_layers": [2]}
# kind: the published shape, its first layers, and what shrinks it
KINDS = {
    "grouped": ("smollm2-135m", 1, {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": False}),
    "latent": ("glm-4.7-flash", 2, _LATENT),
    "sparse": ("glm-5", 2, _LATENT | _INDEX),
    "delta": (
        "kimi-linear-48b",
        2,
        _LATENT | {"q_lora_rank": None, "num_experts": 4, "num_experts_per_token": 2, "linear_attn_config": _DELTA},
    ),
    "pooled": (
        "glm-5.3-flash",
        2,
        _LATENT
        | _INDEX
        | {"qk_rope_head_dim": 0, "layer_types": ["linear_attention", "indexed_attention"], "hc_sinkhorn_iters": 2}
        | {"linear_num_heads": 2, "linear_head_dim": 64},
    ),
    "depth": (
        "kimi-k3.1",
        2,
        _LATENT
        | {"num_experts": 4, "num_experts_per_token": 2, "routed_expert_hidden_size": 32, "attn_res_block_size": 2}
        | {"linear_attn_config": _DELTA | {"head_dim": 64, "gate_lower_bound": -5, "use_full_rank_gate": True}}
        | {"dsa_config": _INDEX | {"index_num_heads": 8, "dsa_layers": [2], "index_k_norm_type": "layernorm"}},
    ),
    "compressed": (
        "deepseek-v4-flash",
        2,
        _INDEX
        | {"num_attention_heads": 2, "head_dim": 64, "qk_rope_head_dim": 16, "q_lora_rank": 32, "o_groups": 1}
        | {"o_lora_rank": 32, "compress_ratios": [4, 128, 0], "num_hash_layers": 1, "expert_dtype": None}
        | {"sliding_window": 16, "hc_sinkhorn_iters": 2},
    ),
}
_DSPARK = {"dspark_block_size": 5, "dspark_noise_token_id": 250, "dspark_markov_rank": 64}
_DSPARK |= {"dspark_target_layer_ids": [0, 1], "compress_ratios": [4, 128, 0, 0]}
# With another drafter, and no other kind of storage
VARIANTS = {"blockwise": (*KINDS["compressed"][:2], KINDS["compressed"][2] | _DSPARK)}


@cache
def tiny_folder(kind, on_gpu=False):
    name, layers, smaller = (KINDS | VARIANTS)[kind]
    if on_gpu and kind == "delta":  # the narrowest heads that its kernels take
        smaller = smaller | {"linear_attn_config": _DELTA | {"head_dim": 64}}
    folder = write_shape(name)
    Path(folder, "config.json").write_text(json.dumps(shape(name, layers) | _COMMON | smaller))
    return folder


def tiny_llm(kind, **options):
    defaults = {"load_format": "dummy", "skip_tokenizer_init": True, "device": "cpu", "max_model_len": 1024}
    defaults |= {"max_num_seqs": 32, "num_gpu_blocks_override": 128, "snapshot_memory_gb": 0.002}
    return LLM(tiny_folder(kind, options.get("device") == "cuda"), **defaults | options)


def run(llm, prompts, params):
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)


def assert_same(results, expected, tolerance=2e-5):
    """The same tokens and ending, and the same log-probabilities where they were asked for."""
    for result, wanted in zip(results, expected, strict=True):
        got, want = result.outputs[0], wanted.outputs[0]
        assert (got.token_ids, got.text, got.finish_reason) == (want.token_ids, want.text, want.finish_reason)
        for got_scores, want_scores in zip(got.logprobs or (), want.logprobs or (), strict=True):
            assert got_scores.keys() == want_scores.keys()
            assert all(abs(got_scores[id].logprob - want_scores[id].logprob) <= tolerance for id in want_scores)
