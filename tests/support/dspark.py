"""DSpark as a plain, uncached pass over one sequence, from the published tensors. It shares no code with the engine."""

import torch

from tests.support.v41_oracle import V41Oracle, unit


class DSparkOracle(V41Oracle):
    """For V4 too, whose blocks differ in reading the streams at once, and in normalising each query head."""

    def __init__(self, config, tensors):
        chosen = config.get("dspark_num_experts_per_tok", config["num_experts_per_tok"])
        super().__init__(config | {"num_experts_per_tok": chosen}, tensors, [])
        self.is_v4 = config["model_type"] == "deepseek_v4"

    def draft_logits(self, taps, tokens, block):
        """[len(tokens), vocabulary]: for the token after each of `tokens`, the first of which follows the tapped ones.

        taps: [context, target layers * hidden], the means of the streams.
        """
        c = self.c
        context = self.norm("mtp.0.main_norm", self.linear("mtp.0.main_proj", taps[-c["sliding_window"] :]))
        positions = torch.arange(len(taps) - len(context), len(taps) + block)
        embedded = self.w["embed.weight"][[tokens[0]] + [c["dspark_noise_token_id"]] * (block - 1)]
        streams, read = embedded[:, None].expand(-1, 4, -1), torch.eye(4)[[0] * block]
        for stage in range(len(c["compress_ratios"]) - c["num_hidden_layers"]):
            at = f"mtp.{stage}."
            for name in ("attn", "ffn"):
                own_read, write, mix = self.stream_weights(f"{at}hc_{name}_", streams)
                x = self.norm(f"{at}{name}_norm", torch.einsum("tn,tnd->td", own_read if self.is_v4 else read, streams))
                out = self.attend(at + "attn.", x, context, positions) if name == "attn" else self.moe(at + "ffn.", x)
                streams, read = mix.mT @ streams + write[:, :, None] * out[:, None], own_read
        if self.is_v4:
            raw = unit(streams.flatten(1), self.eps) @ self.w[at + "hc_head_fn"].T * self.w[at + "hc_head_scale"]
            read = (raw + self.w[at + "hc_head_base"]).sigmoid() + c["hc_eps"]
        logits = self.linear("head", self.norm(at + "norm", torch.einsum("tn,tnd->td", read, streams)))
        into, out_of = ("markov_w1", "markov_w2") if self.is_v4 else ("embed", "head")
        codes = self.w[f"{at}markov_head.{into}.weight"][tokens]
        return logits[: len(tokens)] + self.linear(f"{at}markov_head.{out_of}", codes)

    def attend(self, at, x, context, positions):
        """No mask: every token of the block sees the whole context and the whole block."""
        c, own = self.c, positions[len(context) :]
        q = self.linear(at + "wq_b", self.norm(at + "q_norm", self.linear(at + "wq_a", x)))
        q = q.view(len(x), -1, c["head_dim"])
        rows = self.norm(at + "kv_norm", self.linear(at + "wkv", torch.cat([context, x])))
        rows = self.rotate(rows, positions, compressed=False)
        scores = self.rotate(unit(q, self.eps) if self.is_v4 else q, own, compressed=False) @ rows.T
        sinks = self.w[at + "attn_sink"].expand(len(x), -1)[..., None]
        shares = torch.cat([scores * c["head_dim"] ** -0.5, sinks], -1).softmax(-1)[..., :-1]
        out = self.rotate(shares @ rows, -own, compressed=False).view(len(x), c["o_groups"], -1)
        down = self.w[at + "wo_a.weight"].view(c["o_groups"], c["o_lora_rank"], -1)
        return self.linear(at + "wo_b", torch.einsum("tgd,grd->tgr", out, down).flatten(1))
