"""A small model of each cache kind, with random weights, to test the kernels on. Heads have their published sizes."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from latentserve.models.assembly import META, assemble
from latentserve.models.source import ModelSource
from latentserve.options import EngineOptions
from latentserve.parallel.place import ALONE

VOCAB = 2048
# Sizes are shared so that the models share compiled kernels, and all of them split among 8 ranks.
_SIZES = {"vocab_size": VOCAB, "hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 2}
_SIZES |= {"max_position_embeddings": 8192, "num_attention_heads": 64}  # Hopper's decode kernels need 64 heads
_MOE = _SIZES | {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 6, "moe_intermediate_size": 1024}
_MOE |= {"routed_scaling_factor": 1, "first_k_dense_replace": 1}
_MLA = _MOE | {"q_lora_rank": 512, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
_MLA |= {"v_head_dim": 128}
_INDEXER = {"index_n_heads": 64, "index_head_dim": 128}
_KDA = {"num_heads": 16, "head_dim": 128, "short_conv_kernel_size": 4, "kda_layers": [1], "full_attn_layers": [2]}
_KIMI = {"num_attention_heads": 16, "num_experts": 8, "q_lora_rank": None, "linear_attn_config": _KDA}
_V4: dict[str, Any] = {"head_dim": 512, "q_lora_rank": 512, "o_groups": 8, "o_lora_rank": 256, "sliding_window": 128}
_V4 |= {"compress_ratios": [4, 128], "num_hash_layers": 1, "swiglu_limit": 10}
CONFIGS: dict[str, dict[str, Any]] = {
    "mla": _MLA | {"model_type": "deepseek_v3"},
    "sparse": _MLA | _INDEXER | {"model_type": "deepseek_v32", "index_topk": 512},
    "kda": _MLA | _KIMI | {"model_type": "kimi_linear"},
    "compressed": _MOE | _INDEXER | _V4 | {"model_type": "deepseek_v4", "index_topk": 128},
    "gqa": _SIZES | {"model_type": "llama", "num_attention_heads": 16, "num_key_value_heads": 8},
}
# Relative to dummy weights. Attention averages over its context, so it needs a larger output for a fault to show. The
# router is sharp, so that the last expert chosen has little weight, and rounding that swaps it changes little.
_GAINS = {"o_proj.weight": 30, "wo_b.weight": 30, "down_proj.weight": 10, "w2.weight": 10, "gate.weight": 4}


def write_checkpoint(folder: Path, config: dict[str, Any]) -> str:
    """Random weights in a file: unlike dummy weights, they are the same in every dtype and layout."""
    (folder / "config.json").write_text(json.dumps(config))
    source = ModelSource(EngineOptions(str(folder), load_format="dummy"))
    tensors, generator = {}, torch.Generator().manual_seed(0)
    for name, (shape, dtype, init) in assemble(source, META, torch.bfloat16, ALONE).builder.loader.requested.items():
        tensors[name] = values = torch.empty(shape, dtype=dtype)
        init(values, generator)
        values *= _GAINS.get(".".join(name.split(".")[-2:]), 1)
        if "norm.weight" in name:
            values.normal_(1, 0.2, generator=generator)
    save_file(tensors, folder / "model.safetensors")
    return str(folder)
