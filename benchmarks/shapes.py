"""The published models' shapes, as configs for dummy weights.

python -m benchmarks.shapes deepseek-v2-lite FOLDER [--layers N]
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

Config = dict[str, Any]


def _yarn(factor: float, length: int = 4096, beta_fast: float = 32, **magnitudes: float) -> Config:
    stretch = {"factor": factor, "original_max_position_embeddings": length, "beta_fast": beta_fast, "beta_slow": 1}
    return {"type": "yarn"} | stretch | magnitudes


def _sizes(model_type: str, vocab: int, hidden: int, layers: int, heads: int, length: int, eps: float) -> Config:
    sizes = {"model_type": model_type, "vocab_size": vocab, "hidden_size": hidden, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads, "max_position_embeddings": length, "rms_norm_eps": eps}


def _latent(heads: int, q_rank: int | None, nope: int = 128, value: int = 128) -> Config:
    ranks = {"num_key_value_heads": heads, "q_lora_rank": q_rank, "kv_lora_rank": 512}
    return ranks | {"qk_nope_head_dim": nope, "qk_rope_head_dim": 64, "v_head_dim": value}


def _experts(routed: int, shared: int, chosen: int, width: int, scale: float, groups: int = 1, best: int = 1) -> Config:
    counts = {"n_routed_experts": routed, "n_shared_experts": shared, "num_experts_per_tok": chosen}
    routing = {"routed_scaling_factor": scale, "n_group": groups, "topk_group": best}
    return counts | routing | {"moe_intermediate_size": width, "norm_topk_prob": True, "topk_method": "noaux_tc"}


def _dense(layers: int, width: int) -> Config:
    return {"first_k_dense_replace": layers, "intermediate_size": width}


_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_FP8_POWERS = {"quantization_config": _FP8 | {"scale_fmt": "ue8m0"}}
_V2 = {"norm_topk_prob": False, "rope_theta": 10000, "rope_scaling": _yarn(40, mscale=0.707, mscale_all_dim=0.707)}
_GLM = {"rope_theta": 1000000, "num_nextn_predict_layers": 1}
_KIMI_LATENT_LAYERS = [4, 8, 12, 16, 20, 24, 27]
_K3_LATENT_LAYERS = [*range(4, 93, 4), 93]
_MXFP4 = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}
_MXFP4_WEIGHTS = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}
_FLASH_PLAIN = ["kv_b_proj", "indexer", *(f"layers.{layer}.self_attn" for layer in range(45) if layer % 4 < 3)]

SHAPES: dict[str, Config] = {
    "smollm2-135m": _sizes("llama", 49152, 576, 30, 9, 8192, 1e-5)
    | {"num_key_value_heads": 3, "intermediate_size": 1536, "rope_theta": 100000, "tie_word_embeddings": True},
    "deepseek-v2-lite": _sizes("deepseek_v2", 102400, 2048, 27, 16, 163840, 1e-6)
    | (_latent(16, None) | _experts(64, 2, 6, 1408, 1.0) | _dense(1, 10944) | _V2 | {"topk_method": "greedy"}),
    "deepseek-v2": _sizes("deepseek_v2", 102400, 5120, 60, 128, 163840, 1e-6)
    | (_latent(128, 1536) | _experts(160, 2, 6, 1536, 16.0, 8, 3) | _dense(1, 12288) | _V2)
    | {"topk_method": "group_limited_greedy"},
    "deepseek-v3": _sizes("deepseek_v3", 129280, 7168, 61, 128, 163840, 1e-6)
    | (_latent(128, 1536) | _experts(256, 1, 8, 2048, 2.5, 8, 4) | _dense(3, 18432) | {"quantization_config": _FP8})
    | {"rope_theta": 10000, "rope_scaling": _yarn(40, mscale=1.0, mscale_all_dim=1.0), "num_nextn_predict_layers": 1},
    "kimi-k2": _sizes("kimi_k2", 163840, 7168, 61, 64, 131072, 1e-6)
    | (_latent(64, 1536) | _experts(384, 1, 8, 2048, 2.827) | _dense(1, 18432) | {"quantization_config": _FP8})
    | {"rope_theta": 50000, "rope_scaling": _yarn(32, beta_fast=1, mscale=1.0, mscale_all_dim=1.0)},
    "moonlight-16b": _sizes("deepseek_v3", 163840, 2048, 27, 16, 8192, 1e-5)
    | (_latent(16, None) | _experts(64, 2, 6, 1408, 2.446) | _dense(1, 11264) | {"rope_theta": 50000}),
    "glm-4.7-flash": _sizes("glm4_moe_lite", 154880, 2048, 47, 20, 202752, 1e-5)
    | (_latent(20, 768, 192, 256) | _experts(64, 1, 4, 1536, 1.8) | _dense(1, 10240) | _GLM),
    "glm-5": _sizes("glm_moe_dsa", 154880, 6144, 78, 64, 202752, 1e-5)
    | (_latent(64, 2048, 192, 256) | _experts(256, 1, 8, 2048, 2.5) | _dense(3, 12288) | _GLM)
    | {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048, "indexer_rope_interleave": True},
    "kimi-linear-48b": _sizes("kimi_linear", 163840, 2304, 27, 32, 1048576, 1e-5)
    | (_latent(32, None) | _dense(1, 9216) | {"model_max_length": 1048576, "mla_use_nope": True})
    | {"num_experts": 256, "num_shared_experts": 1, "num_experts_per_token": 8, "moe_intermediate_size": 1024}
    | {"routed_scaling_factor": 2.446, "moe_renormalize": True, "num_expert_group": 1, "topk_group": 1}
    | {
        "linear_attn_config": {"num_heads": 32, "head_dim": 128, "short_conv_kernel_size": 4}
        | {"full_attn_layers": _KIMI_LATENT_LAYERS}
        | {"kda_layers": [layer for layer in range(1, 28) if layer not in _KIMI_LATENT_LAYERS]}
    },
    "kimi-k3": _sizes("kimi_linear", 163840, 7168, 93, 96, 1048576, 1e-5)
    | (_latent(96, 1536) | _dense(1, 33792) | {"mla_use_nope": True, "mla_use_output_gate": True})
    | {"num_experts": 896, "num_shared_experts": 2, "num_experts_per_token": 16, "moe_intermediate_size": 3072}
    | {"routed_scaling_factor": 1.0, "routed_expert_hidden_size": 3584, "latent_moe_use_norm": True}
    | {"hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
    | {
        "attn_res_block_size": 12,
        "linear_attn_config": {"num_heads": 96, "head_dim": 128, "short_conv_kernel_size": 4}
        | {"gate_lower_bound": -5.0, "use_full_rank_gate": True, "full_attn_layers": _K3_LATENT_LAYERS}
        | {"kda_layers": [layer for layer in range(1, 94) if layer not in _K3_LATENT_LAYERS]},
        "quantization_config": _MXFP4
        | {"config_groups": {"experts": {"targets": [r"re:.*\.experts\."], "weights": _MXFP4_WEIGHTS}}},
    },
    "ling-3.0-tiny": _sizes("bailing_hybrid", 157184, 1536, 24, 16, 131072, 1e-6)
    | (_latent(16, 256) | _dense(1, 4608) | {"architectures": ["BailingMoeV3ForCausalLM"], "rope_theta": 6000000})
    | {"num_experts": 128, "num_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    | {"routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4, "num_nextn_predict_layers": 0}
    | {"layer_group_size": 4, "head_dim": 128, "kda_lower_bound": -5.0, "partial_rotary_factor": 0.5},
    "glm-5.3-flash": _sizes("glm5_next_text", 154880, 4096, 45, 64, 1048576, 1e-5)
    | (_latent(64, 1536, 256, 256) | _experts(288, 1, 8, 2048, 2.5) | _dense(3, 12288) | {"qk_rope_head_dim": 0})
    | {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048, "index_kpool": 4, "swiglu_limit": 10.0}
    | {"linear_num_heads": 64, "linear_head_dim": 128, "linear_conv_kernel_dim": 4, "linear_lower_bound": -5.0}
    | {"layer_types": ["linear_attention" if layer % 4 < 3 else "indexed_attention" for layer in range(45)]}
    | {"quantization_config": _FP8 | {"modules_to_not_convert": _FLASH_PLAIN}, "num_nextn_predict_layers": 1},
    "deepseek-v4-flash": _sizes("deepseek_v4", 129280, 4096, 43, 64, 1048576, 1e-6)
    | {key: value for key, value in _experts(256, 1, 6, 2048, 1.5).items() if "group" not in key}
    | {"scoring_func": "sqrtsoftplus", "swiglu_limit": 10.0, "num_hash_layers": 3, "expert_dtype": "fp4"}
    | {"num_key_value_heads": 1, "head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 1024, "sliding_window": 128}
    | {"o_groups": 8, "o_lora_rank": 1024, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512}
    | {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0]}
    | {"rope_theta": 10000, "compress_rope_theta": 160000, "rope_scaling": _yarn(16, 65536)}
    | (_FP8_POWERS | {"num_nextn_predict_layers": 1}),
}
SHAPES["deepseek-v3.2"] = SHAPES["deepseek-v3"] | _FP8_POWERS | {"model_type": "deepseek_v32"}
SHAPES["deepseek-v3.2"] |= {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
_DSPARK = {"dspark_block_size": 5, "dspark_noise_token_id": 128799, "dspark_markov_rank": 256}
SHAPES["deepseek-v4-flash-0731"] = SHAPES["deepseek-v4-flash"] | _DSPARK | {"dspark_target_layer_ids": [40, 41, 42]}
SHAPES["deepseek-v4-flash-0731"]["compress_ratios"] = [0, 0, *[4, 128] * 20, 4, 0, 0, 0]
SHAPES["deepseek-v4.1-flash"] = (
    SHAPES["deepseek-v4-flash"]
    | _sizes("deepseek_v41_text", 129280, 5120, 40, 64, 1048576, 1e-20)
    | {"n_routed_experts": 384, "moe_intermediate_size": 2304, "num_hash_layers": 0, "q_lora_rank": 1280}
    | {"compress_ratios": [0, 0, *[2] * 18, *[1] * 20, 0, 0, 0], "index_n_heads": 32, "num_nextn_predict_layers": 3}
    | {"kv_source_layer_ids": [2, 8, 14, 20], "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36]}
    | {"candidate_source_layer_id": 20, "candidate_topk_blocks": 2048, "candidate_block_size": 8}
    | {"engram_layer_ids": [1, 14], "engram_max_ngram_size": 4, "engram_vocab_size": 16000000, "engram_n_heads": 8}
    | (_DSPARK | {"dspark_target_layer_ids": [37, 38, 39]})
    | {"dspark_n_routed_experts": 128, "dspark_num_experts_per_tok": 3}
    | {"engram_head_dim": 256, "engram_pad_token_id": 2, "engram_compressed_vocab_size": 99092}
    | {"quantization_config": _FP8_POWERS["quantization_config"] | {"weight_block_size": [32, 32]}}
)
SHAPES["kimi-k3.1"] = SHAPES["kimi-k3"] | {
    "dsa_config": {"dsa_layers": _K3_LATENT_LAYERS, "index_num_heads": 32, "index_head_dim": 128, "index_topk": 2048}
    | {"index_k_norm_type": "layernorm"}
}
SHAPES["glm-5.3"] = SHAPES["glm-5"] | {"rope_theta": 8000000, "max_position_embeddings": 1048576}
SHAPES["glm-5.3"] |= {"index_topk_freq": 4, "index_skip_topk_offset": 3, "quantization_config": _FP8}
for _name in ("glm-5.3", "glm-5.3-flash"):
    SHAPES[_name]["index_share_for_mtp_iteration"] = True


def shape(name: str, layers: int | None = None) -> Config:
    """The model's config, or that of its first layers."""
    config: Config = json.loads(json.dumps(SHAPES[name]))
    if layers:
        whole, config["num_hidden_layers"] = config["num_hidden_layers"], layers
        if "compress_ratios" in config:
            del config["compress_ratios"][layers:whole]  # the rest are the drafter's
        if "dspark_target_layer_ids" in config:
            config["dspark_target_layer_ids"] = list(range(layers))[-len(config["dspark_target_layer_ids"]) :]
        for key in ("kda_layers", "full_attn_layers") if "linear_attn_config" in config else ():
            config["linear_attn_config"][key] = [n for n in config["linear_attn_config"][key] if n <= layers]
    return config


def write_shape(name: str, layers: int | None = None, folder: Path | None = None) -> str:
    """A folder to load with `load_format="dummy"` and `skip_tokenizer_init=True`."""
    folder = folder or Path(tempfile.mkdtemp(prefix=name))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(shape(name, layers), indent=2))
    return str(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=sorted(SHAPES))
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--layers", type=int)
    args = parser.parse_args()
    print(write_shape(args.name, args.layers, args.folder))
