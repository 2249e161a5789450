"""Small configs in the published dialects, with every routing and attention variant between them."""

from benchmarks.shapes import shape
from tests.support.checkpoints import SMALL

_LATENT = {"num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 64, "qk_rope_head_dim": 16}
_LATENT |= {"qk_nope_head_dim": 16, "v_head_dim": 16, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0}
_LATENT |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LOW_RANK, _GROUPS = {"q_lora_rank": 32}, {"n_group": 4, "topk_group": 2}
_LLAMA = {"num_attention_heads": 4, "num_key_value_heads": 2}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
_LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def _small(name, changes):
    return {key: value for key, value in shape(name).items() if key != "quantization_config"} | SMALL | changes


FAMILIES = {
    "deepseek-v2-lite": _small("deepseek-v2-lite", _LATENT),
    "deepseek-v2": _small("deepseek-v2", _LATENT | _LOW_RANK | _GROUPS),
    "deepseek-v3": _small("deepseek-v3", _LATENT | _LOW_RANK | _GROUPS),
    "kimi-k2": _small("kimi-k2", _LATENT | _LOW_RANK),
    "moonlight": _small("moonlight-16b", _LATENT),
    "glm-4.7-flash": _small("glm-4.7-flash", _LATENT | _LOW_RANK | {"qk_nope_head_dim": 48, "v_head_dim": 32}),
    "smollm2": _small("smollm2-135m", _LLAMA),
    "llama3": _small("smollm2-135m", _LLAMA | {"rope_scaling": _LLAMA3, "tie_word_embeddings": False}),
}
