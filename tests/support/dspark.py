"""DSpark as a plain, uncached pass over one sequence, from the published tensors. It shares no code with the engine."""

import torch
from torch.nn import functional


class DSparkOracle:
    def __init__(self, config, tensors):
        self.config, self.tensors, self.is_v41 = config, tensors, config["model_type"] != "deepseek_v4"

    def logits(self, taps, tokens, block):
        """[len(tokens), vocabulary]: for the token after each of `tokens`, the first of which follows the tapped ones.

        taps: [context, target layers * hidden], the means of the streams.
        """
        c = self.config
        context = self._norm("mtp.0.main_norm", self._linear("mtp.0.main_proj", taps[-c["sliding_window"] :]))
        positions = torch.arange(len(taps) - len(context), len(taps) + block)
        embedded = self.tensors["embed.weight"][[tokens[0]] + [c["dspark_noise_token_id"]] * (block - 1)]
        streams, read = embedded[:, None].expand(-1, 4, -1), torch.eye(4)[[0] * block]
        for stage in range(len(c["compress_ratios"]) - c["num_hidden_layers"]):
            for name in ("attn", "ffn"):
                own_read, write, mix = self._stream_weights(f"mtp.{stage}.hc_{name}", streams)
                x = self._norm(f"mtp.{stage}.{name}_norm", _collapse(streams, read if self.is_v41 else own_read))
                at = f"mtp.{stage}.{name}"
                out = self._attend(at, x, context, positions) if name == "attn" else self._experts(at, x)
                streams, read = mix.mT @ streams + write[:, :, None] * out[:, None], own_read
        last, markov = f"mtp.{stage}", ("embed", "head") if self.is_v41 else ("markov_w1", "markov_w2")
        if not self.is_v41:
            read = self._stream_logits(f"{last}.hc_head", streams, [4]).sigmoid() + c["hc_eps"]
        logits = self._linear("head", self._norm(f"{last}.norm", _collapse(streams, read)))[: len(tokens)]
        codes = self.tensors[f"{last}.markov_head.{markov[0]}.weight"][tokens]
        return logits + self._linear(f"{last}.markov_head.{markov[1]}", codes)

    def _linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T

    def _unit(self, x):
        return x / (x.square().mean(-1, keepdim=True) + self.config["rms_norm_eps"]).sqrt()

    def _norm(self, name, x):
        return self._unit(x) * self.tensors[f"{name}.weight"]

    def _stream_logits(self, name, streams, widths):
        scale = self.tensors[f"{name}_scale"].repeat_interleave(torch.tensor(widths))
        return self._unit(streams.flatten(1)) @ self.tensors[f"{name}_fn"].T * scale + self.tensors[f"{name}_base"]

    def _stream_weights(self, name, streams):
        eps = self.config["hc_eps"]
        read, write, mix = self._stream_logits(name, streams, [4, 4, 16]).split([4, 4, 16], 1)
        mix = mix.view(-1, 4, 4).softmax(2) + eps
        for axis in [1] + [2, 1] * (self.config["hc_sinkhorn_iters"] - 1):
            mix = mix / (mix.sum(axis, keepdim=True) + eps)
        return read.sigmoid() + eps, 2 * write.sigmoid(), mix

    def _rotate(self, x, positions):
        width = self.config["qk_rope_head_dim"]
        angles = positions.view(-1, *[1] * (x.ndim - 1)) * self.config["rope_theta"] ** -(
            torch.arange(0, width, 2) / width
        )
        pairs = torch.complex(x[..., -width::2], x[..., -width + 1 :: 2]) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([x[..., :-width], torch.view_as_real(pairs).flatten(-2)], -1)

    def _attend(self, at, x, context, positions):
        """No mask: every token of the block sees the whole context and the whole block."""
        c, own = self.config, positions[len(context) :]
        q = self._linear(f"{at}.wq_b", self._norm(f"{at}.q_norm", self._linear(f"{at}.wq_a", x)))
        q = q.view(len(x), -1, c["head_dim"])
        rows = self._rotate(self._norm(f"{at}.kv_norm", self._linear(f"{at}.wkv", torch.cat([context, x]))), positions)
        scores = self._rotate(q if self.is_v41 else self._unit(q), own) @ rows.T * c["head_dim"] ** -0.5
        sinks = self.tensors[f"{at}.attn_sink"].expand(len(x), -1)[..., None]
        out = self._rotate(torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ rows, -own)
        down = self.tensors[f"{at}.wo_a.weight"].view(c["o_groups"], c["o_lora_rank"], -1)
        low_rank = torch.einsum("tgd,grd->tgr", out.view(len(x), c["o_groups"], -1), down)
        return self._linear(f"{at}.wo_b", low_rank.flatten(1))

    def _experts(self, at, x):
        c, limit = self.config, self.config["swiglu_limit"]

        def expert(name):
            gate, up = self._linear(f"{at}.{name}.w1", x), self._linear(f"{at}.{name}.w3", x)
            return self._linear(f"{at}.{name}.w2", functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit))

        scores = functional.softplus(self._linear(f"{at}.gate", x)).sqrt()
        count = c.get("dspark_num_experts_per_tok", c["num_experts_per_tok"])
        chosen = (scores + self.tensors[f"{at}.gate.bias"]).topk(count).indices
        shares = scores * torch.zeros_like(scores).scatter(1, chosen, 1.0)
        shares = c["routed_scaling_factor"] * shares / shares.sum(1, keepdim=True)
        routed = sum(share[:, None] * expert(f"experts.{index}") for index, share in enumerate(shares.T))
        return routed + expert("shared_experts")


def _collapse(streams, read):
    return torch.einsum("tn,tnd->td", read, streams)
