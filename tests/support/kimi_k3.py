"""Small checkpoints of Kimi K3 in the published layout, and their oracle, since transformers has none.

The oracle is one plain, uncached pass over one sequence. It shares no code with the engine.
"""

import json
import math
from dataclasses import dataclass

import torch
from safetensors.torch import save_file
from torch.nn import functional

from tests.support.checkpoints import Checkpoint
from tests.support.four_bit_files import E2M1


@dataclass
class Weights:
    """The tensors below a prefix."""

    tensors: dict
    eps: float
    prefix: str = ""

    def __getitem__(self, name):
        return self.tensors[self.prefix + name]

    def at(self, name):
        return Weights(self.tensors, self.eps, f"{self.prefix}{name}.")

    def linear(self, name, x):
        return x @ self[f"{name}.weight"].T

    def norm(self, name, x, eps=None):
        return x / (x.square().mean(-1, keepdim=True) + (eps or self.eps)).sqrt() * self[f"{name}.weight"]


def best(scores, count):
    """A mask of each row's highest scores, without those at minus infinity."""
    chosen = scores.topk(min(count, scores.shape[-1])).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, chosen, True) & (scores > -math.inf)


def mlp(c, w, x, names=("gate_proj", "up_proj", "down_proj")):
    gate, up = w.linear(names[0], x), w.linear(names[1], x)
    a, b = c["activation_situ_beta"], c["activation_situ_linear_beta"]
    return w.linear(names[2], a * (gate / a).tanh() * gate.sigmoid() * b * (up / b).tanh())


def moe(c, w, x):
    scores, narrow = w.linear("gate", x).sigmoid(), w.linear("routed_expert_down_proj", x)
    shares = scores * best(scores + w["gate.e_score_correction_bias"], c["num_experts_per_token"])
    shares *= c["routed_scaling_factor"] / shares.sum(-1, keepdim=True)
    outputs = [mlp(c, w.at(f"experts.{expert}"), narrow, ("w1", "w3", "w2")) for expert in range(c["num_experts"])]
    total = torch.einsum("te,etd->td", shares, torch.stack(outputs))
    return w.linear("routed_expert_up_proj", w.norm("routed_expert_norm", total)) + mlp(c, w.at("shared_experts"), x)


def delta_attention(c, w, x):
    linear = c["linear_attn_config"]
    heads, size = linear["num_heads"], linear["head_dim"]

    def convolved(letter):
        history = functional.pad(w.linear(f"{letter}_proj", x), (0, 0, 3, 0)).unfold(0, 4, 1)
        return functional.silu((history * w[f"{letter}_conv1d.weight"][:, 0]).sum(-1)).view(-1, heads, size)

    q, k, v = map(convolved, "qkv")
    q, k = (y / (y.square().sum(-1, keepdim=True) + 1e-6).sqrt() for y in (q, k))
    raw = (w.linear("f_b_proj", w.linear("f_a_proj", x)) + w["dt_bias"]).view(-1, heads, size)
    decay = (linear["gate_lower_bound"] * (w["A_log"][:heads, None].exp() * raw).sigmoid()).exp()
    state, outputs = x.new_zeros(heads, size, size), []
    for q_t, k_t, v_t, decay_t, beta_t in zip(q, k, v, decay, w.linear("b_proj", x).sigmoid(), strict=True):
        state = state * decay_t[:, :, None]
        state = state + k_t[:, :, None] * beta_t[:, None, None] * (v_t[:, None] - k_t[:, None] @ state)
        outputs.append((q_t[:, None] @ state)[:, 0] * size**-0.5)
    return w.linear("o_proj", w.norm("o_norm", torch.stack(outputs)).flatten(1) * w.linear("g_proj", x).sigmoid())


def latent_attention(c, w, x, indexed):
    length, heads, nope = len(x), c["num_attention_heads"], c["qk_nope_head_dim"]
    q_latent = w.norm("q_a_layernorm", w.linear("q_a_proj", x), 1e-6)
    q = w.linear("q_b_proj", q_latent).view(length, heads, -1)
    latent, shared_key = w.linear("kv_a_proj_with_mqa", x).tensor_split([c["kv_lora_rank"]], -1)
    kv = w.linear("kv_b_proj", w.norm("kv_a_layernorm", latent, 1e-6)).view(length, heads, -1)
    keys = torch.cat([kv[..., :nope], shared_key[:, None].expand(-1, heads, -1)], -1)
    visible = torch.ones(length, length, dtype=torch.bool).tril()
    if indexed:
        i, size = w.at("indexer"), c["dsa_config"]["index_head_dim"]
        index_keys = functional.layer_norm(i.linear("wk", x), [size], i["k_norm.weight"], i["k_norm.bias"], 1e-6)
        by_head = (i.linear("wq_b", q_latent).view(length, -1, size) @ index_keys.T).relu()
        merits = torch.einsum("th,ths->ts", i.linear("weights_proj", x), by_head)
        visible = best(merits.masked_fill(~visible, -math.inf), c["dsa_config"]["index_topk"])
    scores = torch.einsum("thd,shd->hts", q, keys) * q.shape[-1] ** -0.5
    out = torch.einsum("hts,shd->thd", scores.masked_fill(~visible, -math.inf).softmax(-1), kv[..., nope:])
    return w.linear("o_proj", out.flatten(1) * w.linear("g_proj", x).sigmoid())


def over_depth(w, name, sums):
    stacked = torch.stack(sums)
    return (w.linear(f"{name}_proj", w.norm(f"{name}_norm", stacked)).softmax(0) * stacked).sum(0)


def logits(c, tensors, tokens):
    root = Weights(tensors, c["rms_norm_eps"], "language_model.")
    model = root.at("model")
    sums = [model["embed_tokens.weight"][tokens]]
    for layer in range(c["num_hidden_layers"]):
        w = model.at(f"layers.{layer}")
        x = w.norm("input_layernorm", over_depth(w, "self_attention_res", sums))
        if layer + 1 in c["linear_attn_config"]["kda_layers"]:
            out = delta_attention(c, w.at("self_attn"), x)
        else:
            out = latent_attention(c, w.at("self_attn"), x, _is_indexed(c, layer))
        sums.append(out if layer % c["attn_res_block_size"] == 0 else sums.pop() + out)
        x = w.norm("post_attention_layernorm", over_depth(w, "mlp_res", sums))
        out = mlp(c, w.at("mlp"), x) if layer < c["first_k_dense_replace"] else moe(c, w.at("block_sparse_moe"), x)
        sums.append(sums.pop() + out)
    return root.linear("lm_head", model.norm("norm", over_depth(model, "output_attn_res", sums)))


def _is_indexed(c, layer):
    return layer + 1 in c.get("dsa_config", {}).get("dsa_layers", ())


def _under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _mlp_shapes(outer, inner):
    return _weights(gate_proj=(inner, outer), up_proj=(inner, outer), down_proj=(outer, inner))


def _attention_shapes(c, layer):
    d, linear = c["hidden_size"], c["linear_attn_config"]
    if layer + 1 in linear["kda_layers"]:
        heads, size = linear["num_heads"], linear["head_dim"]
        wide = heads * size
        shapes = {f"{name}_proj": (wide, d) for name in "qkvg"} | {f"{name}_conv1d": (wide, 1, 4) for name in "qkv"}
        shapes |= {"f_a_proj": (size, d), "f_b_proj": (wide, size), "b_proj": (heads, d), "o_norm": (size,)}
        return _weights(**shapes, o_proj=(d, wide)) | {"A_log": (size,), "dt_bias": (wide,)}
    heads, q_rank, kv_rank = c["num_attention_heads"], c["q_lora_rank"], c["kv_lora_rank"]
    nope, rope, value = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
    shapes = _weights(q_a_proj=(q_rank, d), q_a_layernorm=(q_rank,), q_b_proj=(heads * (nope + rope), q_rank))
    shapes |= _weights(kv_a_proj_with_mqa=(kv_rank + rope, d), kv_a_layernorm=(kv_rank,))
    shapes |= _weights(
        kv_b_proj=(heads * (nope + value), kv_rank), g_proj=(heads * value, d), o_proj=(d, heads * value)
    )
    if _is_indexed(c, layer):
        heads, size = c["dsa_config"]["index_num_heads"], c["dsa_config"]["index_head_dim"]
        indexer = _weights(wq_b=(heads * size, q_rank), wk=(size, d), weights_proj=(heads, d), k_norm=(size,))
        shapes |= _under("indexer", indexer | {"k_norm.bias": (size,)})
    return shapes


def _moe_shapes(c):
    d, narrow, inner = c["hidden_size"], c["routed_expert_hidden_size"], c["moe_intermediate_size"]
    shapes = _weights(gate=(c["num_experts"], d), routed_expert_norm=(narrow,))
    shapes |= _weights(routed_expert_down_proj=(narrow, d), routed_expert_up_proj=(d, narrow))
    for expert in range(c["num_experts"]):
        shapes |= _under(f"experts.{expert}", _weights(w1=(inner, narrow), w3=(inner, narrow), w2=(narrow, inner)))
    shared = _under("shared_experts", _mlp_shapes(d, c["num_shared_experts"] * inner))
    return shapes | shared | {"gate.e_score_correction_bias": (c["num_experts"],)}


def _shapes(c):
    d, table = c["hidden_size"], (c["vocab_size"], c["hidden_size"])
    shapes = _weights(embed_tokens=table, norm=(d,), output_attn_res_norm=(d,), output_attn_res_proj=(1, d))
    for layer in range(c["num_hidden_layers"]):
        own = _weights(input_layernorm=(d,), self_attention_res_norm=(d,), self_attention_res_proj=(1, d))
        own |= _weights(post_attention_layernorm=(d,), mlp_res_norm=(d,), mlp_res_proj=(1, d))
        if layer < c["first_k_dense_replace"]:
            own |= _under("mlp", _mlp_shapes(d, c["intermediate_size"]))
        else:
            own |= _under("block_sparse_moe", _moe_shapes(c))
        shapes |= _under(f"layers.{layer}", own | _under("self_attn", _attention_shapes(c, layer)))
    return _under("language_model", _under("model", shapes) | _weights(lm_head=table))


@dataclass
class KimiK3Checkpoint(Checkpoint):
    """Its `oracle` is the text config and the exact values of the tensors."""

    def logprobs(self, tokens):
        return logits(*self.oracle, tokens).log_softmax(-1)


def write_kimi_k3(folder, text_config):
    """The routed experts are MXFP4. Decay is slow, so that a wrong state still shows a hundred tokens later."""
    generator, exact, stored = torch.Generator().manual_seed(0), {}, {"vision_tower.patch_embed.weight": torch.ones(2)}
    for name, shape in _shapes(text_config).items():
        if ".experts." in name:
            codes = torch.randint(16, shape, generator=generator, dtype=torch.uint8)
            usual = 127 - round(math.log2(E2M1.std() * shape[1] ** 0.5))
            exponents = torch.randint(usual - 1, usual + 2, (shape[0], shape[1] // 32), generator=generator).byte()
            stored |= {f"{name}_packed": codes[:, 0::2] + 16 * codes[:, 1::2], f"{name}_scale": exponents}
            exact[name] = E2M1[codes.long()] * 2 ** (exponents - 127.0).repeat_interleave(32, 1)
            continue
        deviation = 0.2 if len(shape) == 1 else 1 if "embed" in name else shape[-1] ** -0.5
        mean = 1 if name.endswith("norm.weight") else -5 if name.endswith("dt_bias") else 0
        stored[name] = torch.normal(mean, deviation, shape, generator=generator).bfloat16()
        exact[name] = stored[name].float()
    save_file(stored, folder / "model.safetensors")
    model_type = "kimi_k31" if "dsa_config" in text_config else "kimi_k3"
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "text_config": text_config}))
    return KimiK3Checkpoint(folder, (text_config, exact))
