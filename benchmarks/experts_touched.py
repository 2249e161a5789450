"""How many distinct experts a decode-8 step reads in a layer, with dummy weights. Too few would flatter the timings.

python -m benchmarks.experts_touched [deepseek-v2-lite]
"""

import random
import sys

import numpy as np

from benchmarks.shapes import write_shape
from latentserve.engine.core import start_core
from latentserve.options import EngineOptions
from latentserve.protocol.request import CoreRequest

SEQUENCES, PROMPT, STEPS = 8, 1024, 64


def main(name: str = "deepseek-v2-lite", layers: int | None = None) -> None:
    limits = {"max_num_seqs": SEQUENCES, "max_model_len": 2 * PROMPT, "max_num_batched_tokens": SEQUENCES * PROMPT}
    limits["num_gpu_blocks_override"] = SEQUENCES * 2 * PROMPT // 64
    counting = {"enable_expert_metrics": True, "async_scheduling": False, "enable_prefix_caching": False}
    core = start_core(EngineOptions(write_shape(name, layers), load_format="dummy", **limits, **counting))
    for id in range(SEQUENCES):
        core.add(CoreRequest(id, random.choices(range(1000, 30000), k=PROMPT), STEPS + 1))
    totals = []
    while core.has_work:
        core.step()
        totals.append(list(core.stats().expert_tokens.values()))
    core.close()
    steps = np.diff(totals, axis=0)[-STEPS // 2 :]  # [steps, layers, experts], well after the prompts
    experts, chosen = steps.shape[2], steps[0, 0].sum() / SEQUENCES
    even = experts * (1 - (1 - chosen / experts) ** SEQUENCES)
    print(f"{name}: {(steps > 0).sum(2).mean():.1f} of {experts} experts a layer; even routing gives {even:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
