"""A small DeepSeek V4.1 in the published layout, with its oracle."""

import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

from benchmarks.shapes import shape
from latentserve.models.assembly import META
from latentserve.models.source import ModelSource
from latentserve.options import EngineOptions
from tests.support.checkpoints import VOCAB, Checkpoint
from tests.support.v41_oracle import V41Oracle

PUBLISHED = shape("deepseek-v4.1-flash")
# One layer of each kind: a window alone, and at either ratio a source and a reader; the last has queries of its own.
LAYERS = {"num_hidden_layers": 6, "compress_ratios": [0, 2, 2, 1, 1, 1], "engram_layer_ids": [1, 3]}
LAYERS |= {"kv_source_layer_ids": [1, 3], "index_source_layer_ids": [1, 3, 5], "candidate_source_layer_id": 3}
CONFIG = PUBLISHED | LAYERS | {"vocab_size": VOCAB, "hidden_size": 64, "swiglu_limit": 1.0, "hc_sinkhorn_iters": 2}
CONFIG |= {"num_attention_heads": 4, "head_dim": 64, "qk_rope_head_dim": 16, "q_lora_rank": 32, "o_lora_rank": 32}
CONFIG |= {"o_groups": 2, "index_head_dim": 64, "index_topk": 12, "candidate_topk_blocks": 3, "sliding_window": 16}
CONFIG |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "expert_dtype": "fp8"}
CONFIG |= {"engram_vocab_size": 100, "engram_n_heads": 2, "engram_head_dim": 64}
CONFIG |= {"engram_compressed_vocab_size": VOCAB // 2}
_FP8 = ("wq_a", "wq_b", "attn.wkv", "wo_a", "wo_b", "w1", "w2", "w3", "engram.wkv", "engram.embed")


class V41Checkpoint(Checkpoint):
    def logprobs(self, tokens):
        return self.oracle.logits(list(tokens)).log_softmax(-1)


def write_tokenizer(folder, size=VOCAB):
    """Every two tokens differ only in their case."""
    vocab = {f"{'tT'[token % 2]}{token // 2}": token for token in range(size)}
    Tokenizer(models.BPE(vocab, [])).save(str(folder / "tokenizer.json"))


def write_v41(folder, config=CONFIG):
    text = {key: value for key, value in config.items() if key != "quantization_config"}
    whole = {"model_type": "deepseek_v41", "quantization_config": config["quantization_config"], "text_config": text}
    (folder / "config.json").write_text(json.dumps(whole))
    write_tokenizer(folder, config["vocab_size"])
    _, builder = ModelSource(EngineOptions(str(folder), load_format="dummy")).build(META, torch.float32)
    generator, stored, exact = torch.Generator().manual_seed(0), {}, {}
    for name, (size, _, _) in builder.loader.requested.items():
        values = torch.randn(size, generator=generator)
        if name.endswith(("norm.weight", "_scale", "_weight", "gate.bias")):
            values = 1 + 0.2 * values
        elif len(size) == 2 and "embed" not in name:
            values *= size[1] ** -0.5
        stored[name] = exact[name] = values
        if (module := name.removesuffix(".weight")).endswith(_FP8):
            height = 1 if "embed" in name else 32
            scales = 2.0 ** torch.randint(-6, -2, (size[0] // height, size[1] // 32), generator=generator)
            spread = scales.repeat_interleave(height, 0).repeat_interleave(32, 1)
            stored[name] = (values / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
            stored[f"{module}.scale"], exact[name] = scales.to(torch.float8_e8m0fnu), stored[name].float() * spread
    unused = ("vision.norm.weight", "aligner.w1.bias", "image_start", "layers.0.ffn.gate.bias_vl", "mtp.2.norm.weight")
    save_file(stored | {name: torch.zeros(4) for name in unused}, folder / "model.safetensors")
    return V41Checkpoint(folder, V41Oracle(config, exact, [token // 2 for token in range(config["vocab_size"])]))
