"""What `latentserve plan` calculates, beside what start-up measures on this GPU.

python -m benchmarks.plan_accuracy [deepseek-v2-lite]
"""

import argparse

import torch

from benchmarks.shapes import SHAPES, write_shape
from latentserve import LLM
from latentserve.models.source import ModelSource
from latentserve.options import EngineOptions
from latentserve.parallel.layout import Layout
from latentserve.runner.startup.memory import GIB
from latentserve.runner.startup.planner import forecast


def compare(name: str, layers: int | None = None) -> None:
    folder, total = write_shape(name, layers), torch.cuda.mem_get_info()[1]
    source = ModelSource(EngineOptions(folder, load_format="dummy"))
    planned = forecast(source, Layout(), total, torch.bfloat16)
    before = torch.cuda.memory_allocated()
    built = source.build(torch.device("cuda"), torch.bfloat16)
    weight_bytes = torch.cuda.memory_allocated() - before
    del built
    with LLM(folder, load_format="dummy", skip_tokenizer_init=True) as llm:
        info, held = llm._core.info, torch.cuda.memory_reserved()
    print(f"{name} on {torch.cuda.get_device_name()} ({total / GIB:.2f} GiB), which holds {held / GIB:.2f} GiB")
    for what, calculated, measured in (
        ("bytes of weights", planned.weight_bytes, weight_bytes),
        ("cache tokens", planned.cache_tokens, info.cache_tokens),
    ):
        print(f"{what}: plan {calculated:,}, measured {measured:,} ({calculated / measured - 1:+.2%})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="deepseek-v2-lite", choices=sorted(SHAPES))
    compare(parser.parse_args().name)
