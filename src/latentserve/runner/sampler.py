"""Each slot's sampling settings, and the sampling of a step's tokens.

With speculation, a token is sampled after each draft, as if the drafts up to there had been accepted. The noise depends
on seed, position and token alone, so that token is the one that plain decoding would give, and keeping the drafts that
equal it is exact rejection sampling.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentserve.ops.runtime.dispatch import to_device
from latentserve.ops.sampling.reference import IN_PROMPT, SETTINGS, SamplerState, find_cutoffs, penalise, sample_tokens
from latentserve.protocol.request import Sampling
from latentserve.protocol.step import Admission, Masks, Work
from latentserve.runner.inputs import SampleRows

_LARGEST_SETTING = 1e30  # times a logit or its noise, still finite in float32


class Needs(NamedTuple):
    """Which of the sampler's optional stages a slot needs."""

    sampling: Sampling
    penalised: bool
    truncated: bool
    stops_from: int  # the length from which a stop id may be sampled
    # Arrays, because a full batch can hold a million of these.
    stop_ids: np.ndarray
    biased_ids: np.ndarray
    biases: np.ndarray


class Sampler:
    def __init__(self, slots: int, vocab: int, device: torch.device, max_drafts: int) -> None:
        self.state = SamplerState(
            settings=torch.zeros(slots, len(SETTINGS), device=device),
            seeds=torch.zeros(slots, dtype=torch.int64, device=device),
            counts=torch.empty(slots, vocab, dtype=torch.int32, device=device),
            last_tokens=torch.zeros(slots, dtype=torch.int32, device=device),
        )
        self._device, self._max_drafts = device, max_drafts
        self._slots: dict[int, Needs] = {}

    def sampling(self, slot: int) -> Sampling:
        return self._slots[slot].sampling

    def admit(self, admissions: list[Admission]) -> None:
        slots = to_device([each.slot for each in admissions], self._device, torch.int64)
        settings = [[min(getattr(each.sampling, name), _LARGEST_SETTING) for name in SETTINGS] for each in admissions]
        self.state.settings[slots] = to_device(settings, self._device, torch.float32)
        self.state.seeds[slots] = to_device([each.sampling.seed for each in admissions], self._device, torch.int64)
        for each in admissions:
            sampling = each.sampling
            truncated = sampling.temperature > 0 and bool(sampling.top_k or sampling.top_p < 1 or sampling.min_p)
            stops_from = each.prompt_length + sampling.min_tokens
            stops, bias = np.array(sampling.stop_ids if sampling.min_tokens else (), np.int64), sampling.logit_bias
            ids, values = np.fromiter(bias, np.int64, len(bias)), np.fromiter(bias.values(), np.float32, len(bias))
            self._slots[each.slot] = Needs(sampling, sampling.has_penalties, truncated, stops_from, stops, ids, values)
            if sampling.has_penalties:
                output = np.array(each.tokens[each.prompt_length :], np.int64)
                counts = np.bincount(output, minlength=self.state.counts.shape[1])
                counts[each.tokens[: each.prompt_length]] |= IN_PROMPT
                self.state.counts[each.slot] = to_device(counts, self._device)

    def sample(self, logits: Tensor, rows: SampleRows, masks: Masks) -> Tensor:
        """As `sample_tokens` returns. The logits are changed in place. With speculation, `accept` records the tokens.

        A token is banned by adding -inf, never by overwriting, so that no stage hides a NaN or +inf.
        """
        needs = [self._slots[each.slot] for each in rows.work]
        self._bias(logits, needs)
        if any(slot.penalised for slot in needs):
            self._penalise(logits, rows)
        self._hold_back_stops(logits, rows, needs)
        if masks:
            self._constrain(logits, rows.work, masks)
        cutoffs = find_cutoffs(logits, rows.slots, self.state) if any(slot.truncated for slot in needs) else None
        return sample_tokens(logits, rows.slots, rows.positions, self.state, cutoffs, record=not self._max_drafts)

    def _penalise(self, logits: Tensor, rows: SampleRows) -> None:
        if rows.token_ids is None:
            return penalise(logits, rows.slots, self.state)
        # Each row becomes a slot of its own, whose counts include the drafts up to that row.
        pairs = [
            (row, draft)
            for _, first, count, _ in rows.runs
            for row in range(first, first + count)
            for draft in range(first + 1, row + 1)
        ]
        counts = self.state.counts[rows.slots]
        if pairs:
            owners, drafts = to_device(pairs, self._device, torch.int64).unbind(1)
            where = owners * counts.shape[1] + rows.token_ids[drafts]
            counts.view(-1).index_add_(0, where, counts.new_ones(len(pairs)))
        own = torch.arange(len(logits), dtype=rows.slots.dtype, device=self._device)
        return penalise(logits, own, self.state._replace(settings=self.state.settings[rows.slots], counts=counts))

    def _bias(self, logits: Tensor, needs: list[Needs]) -> None:
        if rows := [(row, slot) for row, slot in enumerate(needs) if slot.sampling.logit_bias]:
            where = np.concatenate([row * logits.shape[1] + slot.biased_ids for row, slot in rows])
            biases = np.concatenate([slot.biases for _, slot in rows])
            values = to_device(biases, self._device, torch.float32)
            logits.view(-1)[to_device(where, self._device, torch.int64)] += values

    def _hold_back_stops(self, logits: Tensor, rows: SampleRows, needs: list[Needs]) -> None:
        """`min_tokens`. With speculation only the device knows the positions: the host's may be `max_drafts` high."""
        early = [
            (row, slot)
            for row, (each, slot) in enumerate(zip(rows.work, needs, strict=True))
            if len(slot.stop_ids)
            and each.start + len(each.token_ids) - each.drafts - self._max_drafts < slot.stops_from
        ]
        if not early:
            return
        cells = np.concatenate([row * logits.shape[1] + slot.stop_ids for row, slot in early])
        where, flat = to_device(cells, self._device, torch.int64), logits.view(-1)
        if self._max_drafts:
            stops_from = to_device([slot.stops_from for slot in needs], self._device, torch.int64)
            too_early = (rows.positions + 1 < stops_from)[where // logits.shape[1]]
            flat[where] += torch.where(too_early, -torch.inf, 0.0)
        else:
            flat[where] -= torch.inf

    def _constrain(self, logits: Tensor, work: list[Work], masks: Masks) -> None:
        rows = [row for row, each in enumerate(work) if each.slot in masks]
        joined = bytearray().join(masks[slot] for slot in dict.fromkeys(work[row].slot for row in rows))
        packed = np.frombuffer(joined, np.uint8).reshape(len(rows), -1)
        bits = torch.arange(8, dtype=torch.uint8, device=self._device)
        allowed = (to_device(packed, self._device, torch.uint8)[..., None] >> bits & 1).flatten(1).bool()
        index = to_device(rows, self._device, torch.int64)
        # The grammar outranks `min_tokens`: a held-back stop id is sampled if nothing else is allowed.
        finite = logits[index].clamp(min=torch.finfo(logits.dtype).min)
        logits[index] = finite.where(allowed[:, : logits.shape[1]], finite - torch.inf)
