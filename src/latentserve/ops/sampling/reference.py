"""From logits to tokens. Settings are kept by slot, on the device; `slots` names the slot of each row of logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.ops.runtime.dispatch import operation

SETTINGS = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
IN_PROMPT = 1 << 30  # a flag in the token counts, whose other bits count a token's appearances in the output
# SplitMix64's constants, as signed numbers.
GOLDEN, MIX_A, MIX_B = 0x9E3779B97F4A7C15 - 2**64, 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64
LOWEST_TEMPERATURE = 1e-20


class SamplerState(NamedTuple):
    settings: Tensor  # [slots, len(SETTINGS)] float32
    seeds: Tensor  # [slots] int64
    counts: Tensor  # [slots, vocabulary] int32; meaningful only where a penalty is set
    last_tokens: Tensor  # [slots] int32


@operation(kernel="latentserve.ops.sampling.kernels:penalise")
def penalise(logits: Tensor, slots: Tensor, state: SamplerState) -> None:
    """Apply the three penalties in place."""
    presence, frequency, repetition = state.settings[slots, 4:, None].unbind(1)
    counts = state.counts[slots]
    drawn = counts % IN_PROMPT
    logits.copy_(torch.where(counts == 0, logits, torch.where(logits > 0, logits / repetition, logits * repetition)))
    logits -= frequency * drawn + presence * (drawn > 0)


@operation(kernel="latentserve.ops.sampling.cutoffs:find_cutoffs")
def find_cutoffs(logits: Tensor, slots: Tensor, state: SamplerState) -> Tensor:
    """Each row's lowest logit that min-p, then top-k, then top-p keep. Ties with it are kept."""
    temperature, top_k, top_p, min_p = state.settings[slots, :4, None].unbind(1)
    ranked = logits.sort(descending=True).values
    odds = ((ranked - ranked[:, :1]) / temperature.clamp(min=LOWEST_TEMPERATURE)).exp()
    kept = (odds >= min_p) & (ranked >= ranked.gather(1, (top_k.long() - 1) % ranked.shape[1]))
    mass = (odds * kept).double().cumsum(1)
    kept &= (mass - odds < top_p * mass[:, -1:]) | (top_p >= 1)
    return ranked.gather(1, (kept.sum(1, keepdim=True) - 1).clamp(min=0))[:, 0]


@operation(kernel="latentserve.ops.sampling.kernels:sample_tokens")
def sample_tokens(
    logits: Tensor, slots: Tensor, positions: Tensor, state: SamplerState, cutoffs: Tensor | None, record: bool = True
) -> Tensor:
    """One token a row, by the Gumbel-max trick. With `record` it is counted, and noted as its slot's last.

    Returns [2, rows] int32: the tokens, and a 1 for each row that holds NaN or +inf, or only -inf. Such a row's token
    means nothing, but is in the vocabulary, so the steps in flight can go on with it.
    """
    temperature = state.settings[slots, :1]
    logits = logits.masked_fill(logits.isnan(), torch.inf)
    scores = logits if cutoffs is None else logits.masked_fill(logits < cutoffs[:, None], -torch.inf)
    if temperature.any():
        scores = scores + temperature * _gumbel(state.seeds[slots], positions, logits.shape[1])
    best, winners = scores.max(1)
    tokens = winners.int()
    if record:
        state.last_tokens[slots] = tokens
        state.counts[slots, tokens] += 1
    return torch.stack([tokens, best.isinf().int()])


def _gumbel(seeds: Tensor, positions: Tensor, vocab: int) -> Tensor:
    """Noise that depends on seed, position and token alone, so that neither batching nor the device changes it."""
    streams = _mix(_mix(seeds) + (positions.long() + 1) * GOLDEN)
    bits = _mix(streams[:, None] + torch.arange(1, vocab + 1, device=seeds.device) * GOLDEN)
    # Small uniforms make the winners, so they keep 40 bits: with fewer, unlikely tokens would win too rarely or often.
    uniform = ((_shift(bits, 24).float() + 0.5) * 2.0**-40).clamp(max=1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shift(x, 30)) * MIX_A
    x = (x ^ _shift(x, 27)) * MIX_B
    return x ^ _shift(x, 31)


def _shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << (64 - bits)) - 1)
