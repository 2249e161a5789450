"""Time delta attention's kernels at Kimi Linear's shape: python -m benchmarks.delta_attention

Each figure covers everything between the layer's projections: convolutions, gates, the delta rule and the gated norm.
"""

import itertools
from collections.abc import Callable

import torch

from benchmarks.timing import Case, report
from latentserve.ops.kda.reference import TAPS, KDACache, KDAInputs, KDAWeights, kda_chunk, kda_recurrent
from latentserve.ops.norm.reference import Norm
from latentserve.ops.runtime.dispatch import use_kernels
from latentserve.protocol.step import DECODE_SPAN, Work
from latentserve.runner.inputs import StepInputs, unpack

HEADS, WIDTH = 32, 128
CASES = [(128, 1), (1, 8192), (1, 1), (8, 1), (8, 1024), (1, 512)]  # sequences, new tokens of each
CACHED = 64
STATE_BYTES = 256 << 20  # calls take turns over at least this much state, to keep it out of L2


def make_call(sequences: int, length: int, device: str = "cuda") -> Callable[[], None]:
    def draw(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    def zeros(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=device)

    tokens, channels = sequences * length, HEADS * WIDTH
    step = StepInputs([Work(slot, CACHED, [0] * length, False) for slot in range(sequences)])
    packed = torch.from_numpy(step.pack(step.shape)).to(device)
    with use_kernels(False):
        batch = unpack(packed, step.shape, step.outline, zeros(sequences), zeros(sequences, 256), 64)
    inputs = KDAInputs(draw(tokens, 3, HEADS, WIDTH), *draw(tokens, 2, HEADS, WIDTH).unbind(1), draw(tokens, HEADS))
    small = [draw(*shape, dtype=torch.float32) for shape in [*[(channels, TAPS)] * 3, (HEADS,), (channels,)]]
    weights, out = KDAWeights(*small, Norm(draw(WIDTH), 1e-5)), draw(tokens, HEADS, WIDTH)
    copies = max(2, STATE_BYTES // (sequences * channels * WIDTH * 4)) if length <= DECODE_SPAN else 1
    states = draw(copies, sequences, HEADS, WIDTH, WIDTH, dtype=torch.float32)
    rings = draw(copies, sequences, TAPS - 1, 3, HEADS, WIDTH)
    unused = draw(sequences, 0, 3, HEADS, WIDTH, dtype=torch.float32), zeros(sequences, HEADS)
    caches = itertools.cycle(KDACache(state, ring, *unused) for state, ring in zip(states, rings, strict=True))
    operation = kda_recurrent if length <= DECODE_SPAN else kda_chunk
    return lambda: operation.kernel(inputs, weights, next(caches), batch, out)


if __name__ == "__main__":
    report(Case(f"KDA, {sequences} x {length} tokens", [make_call(sequences, length)]) for sequences, length in CASES)
