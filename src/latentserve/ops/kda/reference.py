"""Kimi Delta Attention, between its input and output projections.

Queries, keys and values pass a short causal convolution and SiLU; queries and keys are then scaled to length one.
Each head keeps a float32 matrix S, [head_dim of keys, of values], and each token does

    S = decay[:, None] * S;   S = S + outer(k, beta * (v - k @ S));   out = q @ S / sqrt(head_dim)

The output is RMS-normalised by head, and gated. With x = gate + decay_bias, log(decay) is -exp(log_rate) * softplus(x),
or, where the operations are given a negative `floor`, floor * sigmoid(exp(log_rate) * x).

Rollback goes by position. The last tokens of a decode span may be drafts, so the stored S stops before them and their
updates wait in a ring. The slot's next span folds in those that lie before its own start.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.ops.batch import Batch, Span
from latentserve.ops.norm.reference import Norm, rms_norm
from latentserve.ops.runtime.dispatch import operation, to_device

TAPS = 4  # of the convolutions
LENGTH_EPS = 1e-6  # added to the squared length of queries and keys


class KDAInputs(NamedTuple):
    """Projections of the whole batch, before any activation. Each is contiguous within a token."""

    qkv: Tensor  # [tokens, 3, heads, head_dim]
    decay_gate: Tensor  # [tokens, heads, head_dim]
    out_gate: Tensor  # the same
    beta: Tensor  # [tokens, heads]


class KDAWeights(NamedTuple):
    q_taps: Tensor  # [heads * head_dim, TAPS] float32, oldest token first
    k_taps: Tensor
    v_taps: Tensor
    log_rate: Tensor  # [heads] float32
    decay_bias: Tensor  # [heads * head_dim] float32
    norm: Norm


class KDACache(NamedTuple):
    state: Tensor  # [slots, heads, head_dim, head_dim] float32
    recent: Tensor  # [slots, TAPS - 1 + drafts, 3, heads, head_dim]: a ring of qkv
    updates: Tensor  # [slots, drafts, 3, heads, head_dim] float32: a ring of decay, key and beta * (v - k @ S)
    settled: Tensor  # [slots, heads] int32: the tokens that `state` covers. Unused without drafts.

    @property
    def drafts(self) -> int:
        return self.updates.shape[1]


@operation(kernel="latentserve.ops.kda.recurrent:kda_recurrent")
def kda_recurrent(
    inputs: KDAInputs, weights: KDAWeights, cache: KDACache, batch: Batch, out: Tensor, floor: float | None = None
) -> None:
    """Fill the decode spans' rows of out, [tokens, heads, head_dim], which is contiguous. Padding gives zeros."""
    out[: batch.num_decode_tokens] = 0
    for span in batch.host_spans()[: batch.num_decode_spans]:
        out[span.rows] = _run_span(inputs, weights, cache, span, max(span.start + 1, span.end - cache.drafts), floor)


@operation(kernel="latentserve.ops.kda.chunk:kda_chunk")
def kda_chunk(
    inputs: KDAInputs, weights: KDAWeights, cache: KDACache, batch: Batch, out: Tensor, floor: float | None = None
) -> None:
    """Fill the prefill spans' rows of out. They hold no drafts, and may be of any length."""
    for span in batch.prefill_spans:
        out[span.rows] = _run_span(inputs, weights, cache, span, span.end, floor)


def kda_chunk_with_cuts(
    inputs: KDAInputs, weights: KDAWeights, cache: KDACache, batch: Batch, out: Tensor, floor: float | None = None
) -> None:
    """The prefill spans up to their cuts; a copy of those slots to their snapshots; and then the rest."""
    before, slots, snapshots, after = batch.once(kda_chunk_with_cuts, lambda: _split_at_cuts(batch))
    kda_chunk(inputs, weights, cache, before, out, floor)
    for tensor in cache if cache.drafts else (cache.state, cache.recent):
        tensor.index_copy_(0, snapshots, tensor.index_select(0, slots))
    kda_chunk(inputs, weights, cache, after, out, floor)


def _split_at_cuts(batch: Batch) -> tuple[Batch, Tensor, Tensor, Batch]:
    def only(spans: list[Span]) -> Batch:
        table = to_device(spans, batch.spans.device)
        return replace(batch, spans=table, prefill_spans=spans, num_decode_spans=0, cuts=(), _memo={})

    parts = batch.cut_spans()
    shortened = {before.slot: before for before, _, _ in parts}
    ids = [list(shortened), [snapshot for _, _, snapshot in parts]]
    slots, snapshots = to_device(ids, batch.spans.device, torch.int64)
    firsts = [shortened.get(span.slot, span) for span in batch.prefill_spans]
    return only(firsts), slots, snapshots, only([after for _, after, _ in parts])


def _run_span(
    inputs: KDAInputs, weights: KDAWeights, cache: KDACache, span: Span, settled: int, floor: float | None
) -> Tensor:
    q, k, v = _convolve(inputs.qkv[span.rows], weights, cache.recent[span.slot], span).unbind(1)
    q, k = (x * (x.square().sum(-1, keepdim=True) + LENGTH_EPS).rsqrt() for x in (q, k))
    decay_gate, out_gate = inputs.decay_gate[span.rows].float(), inputs.out_gate[span.rows].float()
    biased, rate = decay_gate + weights.decay_bias.view_as(q[0]), weights.log_rate.exp()[:, None]
    decay = (-rate * functional.softplus(biased) if floor is None else floor * (rate * biased).sigmoid()).exp()
    beta = inputs.beta[span.rows, :, None].float().sigmoid()

    state, read = _state_before(span, cache), torch.empty_like(v)
    for t, position in enumerate(range(span.start, span.end)):
        v_new = beta[t] * (v[t] - _read(state, k[t] * decay[t]))
        _update(state, decay[t], k[t], v_new)
        read[t] = _read(state, q[t])
        if position + 1 == settled:
            cache.state[span.slot] = state
        elif position >= settled:
            cache.updates[span.slot, position % cache.drafts] = torch.stack([decay[t], k[t], v_new])
    if cache.drafts:
        cache.settled[span.slot] = settled
    return rms_norm.reference(read * q.shape[-1] ** -0.5, weights.norm) * out_gate.sigmoid()


def _convolve(qkv: Tensor, weights: KDAWeights, ring: Tensor, span: Span) -> Tensor:
    """Also writes the span's last rows to the ring."""
    nothing = torch.zeros_like(qkv[0])
    before = [ring[p % len(ring)] if p >= 0 else nothing for p in range(span.start - TAPS + 1, span.start)]
    rows = torch.cat([torch.stack(before), qkv]).float()
    for position in range(span.start, span.end)[-len(ring) :]:
        ring[position % len(ring)] = qkv[position - span.start]
    taps = torch.stack([weights.q_taps, weights.k_taps, weights.v_taps]).view(*nothing.shape, TAPS)
    return functional.silu((rows.unfold(0, TAPS, 1) * taps).sum(-1))


def _state_before(span: Span, cache: KDACache) -> Tensor:
    if span.start == 0:
        return torch.zeros_like(cache.state[0])
    state = cache.state[span.slot].clone()
    if cache.drafts:
        for position in range(int(cache.settled[span.slot, 0]), span.start):
            _update(state, *cache.updates[span.slot, position % cache.drafts])
    return state


def _read(state: Tensor, key: Tensor) -> Tensor:
    return torch.bmm(key[:, None], state)[:, 0]


def _update(state: Tensor, decay: Tensor, key: Tensor, v_new: Tensor) -> None:
    state.mul_(decay[..., None]).addcmul_(key[..., None], v_new[:, None])
