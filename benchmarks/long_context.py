"""A 131,072-token prompt, and a decode step at that context and at 4096, for the models with sparse attention.

python -m benchmarks.long_context [deepseek-v3.2] [deepseek-v4-flash]

The first layers of each model run at their real width and in their published formats, with dummy weights. A decode
step's floor is the bytes that it must read over the card's bandwidth. A prompt's floor is its arithmetic over the
card's matrix rates: FP8 for quantised weights and the indexer, bfloat16 for the rest. The card is measured first.
"""

import argparse
import json
import random
import time
from dataclasses import dataclass
from typing import NamedTuple

import torch
from triton.testing import do_bench

from benchmarks.shapes import Config, shape, write_shape
from latentserve import LLM, SamplingParams
from latentserve.runner.startup.ceilings import measure_ceilings

LAYERS = {"deepseek-v3.2": 6, "deepseek-v4-flash": 12}
SHORT, LONG = 4096, 131072
STEPS = 200


class Ceilings(NamedTuple):
    bytes_per_s: float
    bf16_flops: float
    fp8_flops: float


class Reads(NamedTuple):
    """What one layer's token reads of the cache: a row for every `ratio` tokens, up to `most` rows."""

    ratio: int
    most: int
    row_bytes: int
    row_flops: int
    fp8: bool = False

    def rows(self, context: int) -> int:
        return min(context // self.ratio, self.most)


@dataclass
class Cost:
    """Of one token. Weights are counted by their elements; scales and norms are left out."""

    head: int
    reads: list[Reads]
    bf16: int = 0
    fp8: int = 0
    fp4: int = 0

    def decode_seconds(self, context: int, card: Ceilings) -> float:
        weights = 2 * (self.head + self.bf16) + self.fp8 + self.fp4 / 2
        return (weights + sum(each.rows(context) * each.row_bytes for each in self.reads)) / card.bytes_per_s

    def prompt_seconds(self, tokens: int, card: Ceilings) -> float:
        seconds = 2 * tokens * (self.bf16 / card.bf16_flops + (self.fp8 + self.fp4) / card.fp8_flops)
        for each in self.reads:
            rows = sum(map(each.rows, range(1, tokens + 1)))
            seconds += rows * each.row_flops / (card.fp8_flops if each.fp8 else card.bf16_flops)
        return seconds


def cost_of(config: Config) -> Cost:
    cost = Cost(config["vocab_size"] * config["hidden_size"], [])
    add_layer = add_v4_layer if config["model_type"] == "deepseek_v4" else add_v32_layer
    for index in range(config["num_hidden_layers"]):
        add_layer(cost, config, index)
    return cost


def add_indexer(cost: Cost, config: Config, ratio: int) -> None:
    heads, width = config["index_n_heads"], config["index_head_dim"]
    cost.fp8 += heads * width * config["q_lora_rank"]
    cost.bf16 += heads * config["hidden_size"]
    cost.reads.append(Reads(ratio, LONG, width + 4, 2 * heads * width, fp8=True))


def add_v32_layer(cost: Cost, config: Config, index: int) -> None:
    hidden, heads, q_rank = config["hidden_size"], config["num_attention_heads"], config["q_lora_rank"]
    rank, nope, rotary, value = (
        config[key] for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    )
    cost.fp8 += hidden * (q_rank + rank + rotary + config["index_head_dim"] + heads * value)
    cost.fp8 += heads * (q_rank * (nope + rotary) + rank * (nope + value))
    cost.reads.append(Reads(1, config["index_topk"], 2 * (rank + rotary), 2 * heads * (2 * rank + rotary)))
    add_indexer(cost, config, 1)
    if index < config["first_k_dense_replace"]:
        cost.fp8 += 3 * hidden * config["intermediate_size"]
    else:
        experts = config["num_experts_per_tok"] + config["n_shared_experts"]
        cost.fp8 += 3 * hidden * config["moe_intermediate_size"] * experts
        cost.bf16 += hidden * config["n_routed_experts"]


def add_v4_layer(cost: Cost, config: Config, index: int) -> None:
    hidden, heads, width = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    q_rank, out_rank, streams = config["q_lora_rank"], config["o_lora_rank"], config["hc_mult"]
    expert, ratio = 3 * hidden * config["moe_intermediate_size"], config["compress_ratios"][index]
    cost.fp8 += hidden * (q_rank + width + config["o_groups"] * out_rank) + heads * width * (q_rank + out_rank)
    cost.fp8 += expert * config["n_shared_experts"]
    cost.fp4 += expert * config["num_experts_per_tok"]
    cost.bf16 += hidden * (config["n_routed_experts"] + 2 * streams * streams * (streams + 2))
    window = Reads(1, config["sliding_window"], 2 * width, 4 * heads * width)
    cost.reads.append(window)
    if ratio == 4:
        cost.bf16 += 4 * hidden * (width + config["index_head_dim"])
        cost.reads.append(window._replace(ratio=ratio, most=config["index_topk"]))
        add_indexer(cost, config, ratio)
    elif ratio:
        cost.bf16 += 2 * hidden * width
        cost.reads.append(window._replace(ratio=ratio, most=LONG))


def measure_card() -> Ceilings:
    size = 8192
    fp8, one = torch.randn(size, size, device="cuda").to(torch.float8_e4m3fn), torch.ones((), device="cuda")
    milliseconds = do_bench(lambda: torch._scaled_mm(fp8, fp8.T, one, one, out_dtype=torch.bfloat16), warmup=5, rep=20)
    return Ceilings(*measure_ceilings(torch.device("cuda"), torch.bfloat16), 2 * size**3 / milliseconds * 1e3)


def seconds_for(llm: LLM, prompt: list[int], new: int) -> float:
    params = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    (result,) = llm.generate([{"prompt_token_ids": prompt}], params, use_tqdm=False)
    assert len(result.outputs[0].token_ids) == new
    return time.perf_counter() - start


def step_seconds(llm: LLM, prompt: list[int]) -> float:
    """The prompt is in the prefix cache, and what remains of its cost cancels out."""
    few, many = (min(seconds_for(llm, prompt, new) for _ in range(2)) for new in (8, 8 + STEPS))
    return (many - few) / STEPS


def start(name: str) -> LLM:
    folder = write_shape(name, LAYERS[name])
    return LLM(folder, load_format="dummy", skip_tokenizer_init=True, max_model_len=LONG + 1024, max_num_seqs=4)


def measure(llm: LLM, name: str, card: Ceilings) -> None:
    cost, steps = cost_of(shape(name, LAYERS[name])), []

    def report(workload: str, seconds: float, floor: float) -> None:
        figures = {"ms": round(seconds * 1e3, 3), "floor_ms": round(floor * 1e3, 3), "share": round(floor / seconds, 2)}
        print(json.dumps({"model": name, "layers": LAYERS[name], "workload": workload} | figures), flush=True)

    seconds_for(llm, [0] * 512, 8)  # libraries set themselves up on first use
    for context in (SHORT, LONG):
        prompt = random.Random(context).choices(range(1000, 100_000), k=context)
        report(f"prompt-{context}", seconds_for(llm, prompt, 1), cost.prompt_seconds(context, card))
        steps.append(step_seconds(llm, prompt))
        report(f"decode-at-{context}", steps[-1], cost.decode_seconds(context, card))
    print(json.dumps({"model": name, "long_step_over_short": round(steps[1] / steps[0], 3)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(LAYERS))
    models = parser.parse_args().models
    if unknown := set(models) - set(LAYERS):
        parser.error(f"no such model: {', '.join(unknown)}. Use {' or '.join(LAYERS)}.")
    card = measure_card()
    print(json.dumps({"card": torch.cuda.get_device_name()} | {k: f"{v:.3e}" for k, v in card._asdict().items()}))
    for name in models:
        with start(name) as llm:
            measure(llm, name, card)


if __name__ == "__main__":
    main()
