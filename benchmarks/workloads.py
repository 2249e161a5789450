"""Time latentserve or vLLM, each with its defaults, on the standard workloads and random weights. Prints JSON lines.

    python benchmarks/workloads.py {latentserve,vllm} FOLDER_WITH_CONFIG_JSON [--layers N] [--only decode-1 ...]

It imports only the engine that it times, so each can have an environment of its own. vLLM needs the published config.
"""

import argparse
import importlib
import json
import os
import random
import tempfile
import time
from pathlib import Path

# name: (requests, prompt tokens, new tokens)
THROUGHPUT = {"chat-16": (16, 1024, 256), "chat-64": (64, 1024, 256), "chat-256": (256, 1024, 256)}
# name: (requests, prompt tokens); the figure is the time of one more token for all of them
DECODE = {"decode-1": (1, 128), "decode-8": (8, 1024), "decode-1-at-32k": (1, 32768)}
PREFILL = {"prefill-512": 512, "prefill-32k": 32768}


class RealisticWeights:
    """vLLM's own dummy weights are so small that routing can collapse; these spread tokens evenly."""

    def redraw(self) -> None:
        import torch

        for name, weight in self.model_runner.get_model().named_parameters():
            if "scale" in name or "A_log" in name or "dt_bias" in name:
                continue
            if weight.dim() == 1:
                weight.data.fill_(1.0 if "norm" in name else 0.0)
            elif weight.dtype != torch.float8_e4m3fn:
                into_residual = any(part in name for part in ("o_proj", "down_proj", "w2_weight"))
                std = weight.shape[-1] ** -0.5 * (0.1 if into_residual else 1.0)
                weight.data.normal_(0.0, 1.0 if "embed_tokens" in name else std)


def model_folder(source: Path, layers: int | None) -> str:
    config = json.loads((source / "config.json").read_text())
    config.pop("auto_map", None)
    if layers:
        config["num_hidden_layers"] = layers
        for key in ("kda_layers", "full_attn_layers"):
            if key in config.get("linear_attn_config", {}):
                kept = [n for n in config["linear_attn_config"][key] if n <= layers]
                config["linear_attn_config"][key] = kept
    folder = tempfile.mkdtemp()
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["latentserve", "vllm"])
    parser.add_argument("model", type=Path)
    parser.add_argument("--only", nargs="+", default=[*DECODE, *PREFILL, *THROUGHPUT])
    parser.add_argument("--layers", type=int)
    parser.add_argument("--quantization")
    args = parser.parse_args()
    os.environ["PYTHONPATH"] = f"{Path(__file__).resolve().parent}:{os.environ.get('PYTHONPATH', '')}"
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ["VLLM_HOST_IP"] = "127.0.0.1"
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # greedy runs never use it; it takes minutes to build

    def report(workload: str, **figures: float) -> None:
        rounded = {key: round(value, 3) for key, value in figures.items()}
        print(
            json.dumps({"engine": args.engine, "model": args.model.name, "workload": workload, **rounded}), flush=True
        )

    started = time.perf_counter()
    engine = importlib.import_module(args.engine)
    options = {"worker_extension_cls": "workloads.RealisticWeights"} if args.engine == "vllm" else {}
    if args.quantization:
        options["quantization"] = args.quantization
    llm = engine.LLM(
        model_folder(args.model, args.layers),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=33792,
        max_num_seqs=256,
        **options,
    )
    report("start", seconds=time.perf_counter() - started)
    if args.engine == "vllm":
        llm.collective_rpc("redraw")

    def run(requests: int, prompt: int, new: int) -> float:
        prompts = [{"prompt_token_ids": random.choices(range(1000, 30000), k=prompt)} for _ in range(requests)]
        params = engine.SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
        begun = time.perf_counter()
        results = llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - begun
        assert [len(result.outputs[0].token_ids) for result in results] == [new] * requests
        return seconds

    def best(requests: int, prompt: int, new: int) -> float:
        return min(run(requests, prompt, new) for _ in range(3))

    for name in args.only:
        if name in DECODE:
            report(name, ms_per_step=(best(*DECODE[name], 264) - best(*DECODE[name], 8)) / 256 * 1e3)
        elif name in PREFILL:
            report(name, ms=best(1, PREFILL[name], 1) * 1e3)
        else:
            requests, prompt, new = THROUGHPUT[name]
            report(name, output_tokens_per_s=requests * new / best(requests, prompt, new))


if __name__ == "__main__":
    main()
