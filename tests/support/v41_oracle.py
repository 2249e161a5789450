"""DeepSeek V4.1, which transformers lacks, in one plain and uncached pass. It shares no code with the engine."""

import itertools
import math

import numpy as np
import torch
from torch.nn import functional


def unit(x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def best(scores, count):
    """A mask of each row's highest scores, without those at minus infinity."""
    chosen = scores.topk(min(count, scores.shape[-1])).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, chosen, True) & (scores > -math.inf)


class V41Oracle:
    """`tensors` are float32 under their published names, and `classes` has the class of each token."""

    def __init__(self, config, tensors, classes):
        self.c, self.w, self.classes, self.eps = config, tensors, torch.tensor(classes), config["rms_norm_eps"]

    def logits(self, tokens, means=None):
        """`means` collects the mean of the streams before each layer's attention."""
        c, shared = self.c, {}
        streams, read = self.w["embed.weight"][tokens][:, None].expand(-1, 4, -1), torch.eye(4)[[0] * len(tokens)]
        for layer in range(c["num_hidden_layers"]):
            at = f"layers.{layer}."
            if layer in c["engram_layer_ids"]:
                streams = streams + self.engram(at + "engram.", layer, streams, tokens)
            if means is not None:
                means.append(streams.mean(1))
            for name in ("attn", "ffn"):
                x = self.norm(f"{at}{name}_norm", torch.einsum("tn,tnd->td", read, streams))
                read, write, mix = self.stream_weights(f"{at}hc_{name}_", streams)
                out = self.attention(at + "attn.", layer, x, shared) if name == "attn" else self.moe(at + "ffn.", x)
                streams = mix.mT @ streams + write[:, :, None] * out[:, None]
        return self.linear("head", self.norm("norm", torch.einsum("tn,tnd->td", read, streams)))

    def linear(self, name, x):
        return x @ self.w[f"{name}.weight"].T

    def norm(self, name, x):
        return unit(x, self.eps) * self.w[f"{name}.weight"]

    def stream_weights(self, at, streams):
        eps, scale = self.c["hc_eps"], self.w[at + "scale"].repeat_interleave(torch.tensor([4, 4, 16]))
        raw = unit(streams.flatten(1), self.eps) @ self.w[at + "fn"].T * scale + self.w[at + "base"]
        mix = raw[:, 8:].view(-1, 4, 4).softmax(2) + eps
        for axis in [1] + [2, 1] * (self.c["hc_sinkhorn_iters"] - 1):
            mix = mix / (mix.sum(axis, keepdim=True) + eps)
        return raw[:, :4].sigmoid() + eps, 2 * raw[:, 4:8].sigmoid(), mix

    def rotate(self, x, positions, compressed=True):
        width, theta = self.c["qk_rope_head_dim"], self.c["compress_rope_theta" if compressed else "rope_theta"]
        pair = torch.arange(width // 2).float()
        speed = theta ** (-2 * pair / width)
        if compressed:
            yarn = self.c["rope_scaling"]
            turns = yarn["original_max_position_embeddings"] / math.tau
            low, high = (width / 2 * math.log(turns / yarn[key], theta) for key in ("beta_fast", "beta_slow"))
            slowed = ((pair - math.floor(low)) / (math.ceil(high) - math.floor(low))).clamp(0, 1)
            speed = torch.lerp(speed, speed / yarn["factor"], slowed)
        angle = positions.view(-1, *[1] * (x.ndim - 1)) * speed
        even, odd = x[..., -width::2], x[..., -width + 1 :: 2]
        turned = torch.stack([even * angle.cos() - odd * angle.sin(), even * angle.sin() + odd * angle.cos()], -1)
        return torch.cat([x[..., :-width], turned.flatten(-2)], -1)

    def attention(self, at, layer, x, shared):
        c, length, positions = self.c, len(x), torch.arange(len(x))
        ratio, latent = c["compress_ratios"][layer], self.norm(at + "q_norm", self.linear(at + "wq_a", x))
        if layer in c["kv_source_layer_ids"]:
            whole = x[: length // ratio * ratio].unflatten(0, (length // ratio, ratio))
            shares = self.linear(at + "compressor.wgate", whole).softmax(1) if ratio > 1 else 1
            entries = self.norm(at + "compressor.norm", (shares * self.linear(at + "compressor.wkv", whole)).sum(1))
            keys = self.norm(at + "indexer.k_norm", self.linear(at + "indexer.wk", entries))
            shared["rows"], shared["keys"] = (self.rotate(y, torch.arange(len(y)) * ratio) for y in (entries, keys))
        if layer in c["index_source_layer_ids"]:
            shared["selected"] = self.select(at + "indexer.", layer, x, latent, shared)
        age = positions[:, None] - positions
        rows = self.rotate(self.norm(at + "kv_norm", self.linear(at + "wkv", x)), positions, ratio > 0)
        visible = (age >= 0) & (age < c["sliding_window"])
        if ratio:
            rows, visible = torch.cat([rows, shared["rows"]]), torch.cat([visible, shared["selected"]], 1)
        q = self.linear(at + "wq_b", latent).view(length, c["num_attention_heads"], -1)
        scores = self.rotate(q, positions, ratio > 0) @ rows.T * c["head_dim"] ** -0.5
        sinks = self.w[at + "attn_sink"].expand(length, -1)[..., None]
        shares = torch.cat([scores.masked_fill(~visible[:, None], -math.inf), sinks], -1).softmax(-1)[..., :-1]
        out = self.rotate(shares @ rows, -positions, ratio > 0).view(length, c["o_groups"], -1)
        down = self.w[at + "wo_a.weight"].view(c["o_groups"], c["o_lora_rank"], -1)
        return self.linear(at + "wo_b", torch.einsum("tgd,grd->tgr", out, down).flatten(1))

    def select(self, at, layer, x, latent, shared):
        c, positions, ratio = self.c, torch.arange(len(x)), self.c["compress_ratios"][layer]
        queries = self.rotate(self.linear(at + "wq_b", latent).view(len(x), c["index_n_heads"], -1), positions)
        scores = torch.einsum("th,ths->ts", self.linear(at + "weights_proj", x), (queries @ shared["keys"].T).relu())
        entry, newest = torch.arange(len(x) // ratio), (positions[:, None] + 1) // ratio - 1
        scores = scores.masked_fill(entry > newest, -math.inf)
        if layer == c["candidate_source_layer_id"]:
            size = c["candidate_block_size"]
            blocks = functional.max_pool1d(scores.masked_fill(entry == newest, math.inf), size, ceil_mode=True)
            shared["candidates"] = best(blocks, c["candidate_topk_blocks"])[:, entry // size]
        elif "candidates" in shared:
            scores = scores.masked_fill(~shared["candidates"], -math.inf)
        return best(scores, c["index_topk"])

    def moe(self, at, x):
        def expert(name):
            gate, up, limit = self.linear(f"{name}.w1", x), self.linear(f"{name}.w3", x), self.c["swiglu_limit"]
            return self.linear(f"{name}.w2", functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit))

        scores = functional.softplus(self.linear(at + "gate", x)).sqrt()
        shares = scores * best(scores + self.w[at + "gate.bias"], self.c["num_experts_per_tok"])
        shares = self.c["routed_scaling_factor"] * shares / shares.sum(-1, keepdim=True)
        routed = sum(share[:, None] * expert(f"{at}experts.{index}") for index, share in enumerate(shares.T))
        return routed + expert(at + "shared_experts")

    def engram(self, at, layer, streams, tokens):
        c, longest = self.c, self.c["engram_max_ngram_size"]
        tables = (longest - 1) * c["engram_n_heads"]
        primes = (n for n in itertools.count(c["engram_vocab_size"]) if all(n % d for d in range(2, n)))
        first = c["engram_layer_ids"].index(layer) * tables
        sizes = torch.tensor(list(itertools.islice(primes, first, first + tables)))
        bound = (2**63 - 1) // c["engram_compressed_vocab_size"] // 2
        multipliers = torch.tensor(2 * np.random.default_rng(10007 * layer).integers(bound, size=longest) + 1)
        padded = self.classes[[c["engram_pad_token_id"]] * (longest - 1) + tokens]
        terms = padded.unfold(0, longest, 1).flip(1) * multipliers
        hashes = torch.stack(list(itertools.accumulate(terms.T, torch.bitwise_xor))[1:], 1)
        rows = hashes.repeat_interleave(c["engram_n_heads"], 1) % sizes + sizes.cumsum(0) - sizes
        found = self.linear(at + "wkv", self.w[at + "embed.weight"][rows].flatten(1)).view(len(tokens), 5, -1)
        query = unit(streams, self.eps) * self.w[at + "q_weight"]
        key = unit(found[:, :4], self.eps) * self.w[at + "k_weight"]
        match = (query * key).sum(-1, keepdim=True) * c["hidden_size"] ** -0.5
        return match.abs().clamp(min=1e-6).sqrt().copysign(match).sigmoid() * found[:, 4:]
