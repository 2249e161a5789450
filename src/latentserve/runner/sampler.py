"""Each slot's sampling settings, and the drawing of a step's tokens."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentserve.ops.runtime.dispatch import to_device
from latentserve.ops.sampling.reference import IN_PROMPT, SETTINGS, SamplerState, find_cutoffs, penalise, sample_tokens
from latentserve.protocol.request import Sampling
from latentserve.protocol.step import Admission, Masks, Work

_LARGEST_SETTING = 1e30  # times a logit or its noise, still finite in float32


class Needs(NamedTuple):
    """Which of the sampler's optional stages a slot needs."""

    sampling: Sampling
    penalised: bool
    truncated: bool
    stops_from: int  # the length from which a stop id may be drawn


class Sampler:
    def __init__(self, slots: int, vocab: int, device: torch.device) -> None:
        self.state = SamplerState(
            settings=torch.zeros(slots, len(SETTINGS), device=device),
            seeds=torch.zeros(slots, dtype=torch.int64, device=device),
            counts=torch.empty(slots, vocab, dtype=torch.int32, device=device),
            last_tokens=torch.zeros(slots, dtype=torch.int32, device=device),
        )
        self._device = device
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
            self._slots[each.slot] = Needs(sampling, sampling.has_penalties, truncated, stops_from)
            if sampling.has_penalties:
                output = np.array(each.tokens[each.prompt_length :], np.int64)
                counts = np.bincount(output, minlength=self.state.counts.shape[1])
                counts[each.tokens[: each.prompt_length]] |= IN_PROMPT
                self.state.counts[each.slot] = to_device(counts, self._device)

    def draw(self, logits: Tensor, work: list[Work], slots: Tensor, positions: Tensor, masks: Masks) -> Tensor:
        """One token for each row of logits, which are changed in place."""
        return sample_tokens(logits, slots, positions, self.state, self._adjust(logits, work, slots, positions, masks))

    def _adjust(
        self, logits: Tensor, work: list[Work], slots: Tensor, positions: Tensor, masks: Masks
    ) -> Tensor | None:
        """Returns each row's cutoff, if any has one."""
        needs = [self._slots[each.slot] for each in work]
        self._bias(logits, needs)
        if any(slot.penalised for slot in needs):
            self._penalise(logits, work, slots)
        self._hold_back_stops(logits, work, needs, positions)
        if masks:
            self._constrain(logits, work, masks)
        return find_cutoffs(logits, slots, self.state) if any(slot.truncated for slot in needs) else None

    def _penalise(self, logits: Tensor, work: list[Work], slots: Tensor) -> None:
        penalise(logits, slots, self.state)

    def _bias(self, logits: Tensor, needs: list[Needs]) -> None:
        biases = {
            row * logits.shape[1] + token: bias
            for row, slot in enumerate(needs)
            for token, bias in slot.sampling.logit_bias.items()
        }
        if biases:
            where = to_device(list(biases), self._device, torch.int64)
            logits.view(-1)[where] += to_device(list(biases.values()), self._device, torch.float32)

    def _hold_back_stops(self, logits: Tensor, work: list[Work], needs: list[Needs], positions: Tensor) -> None:
        early = [
            row * logits.shape[1] + token
            for row, (each, slot) in enumerate(zip(work, needs, strict=True))
            if each.start + len(each.token_ids) < slot.stops_from
            for token in slot.sampling.stop_ids
        ]
        if early:
            logits.view(-1).index_fill_(0, to_device(early, self._device, torch.int64), -torch.inf)

    def _constrain(self, logits: Tensor, work: list[Work], masks: Masks) -> None:
        rows = [row for row, each in enumerate(work) if each.slot in masks]
        joined = bytearray().join(masks[slot] for slot in dict.fromkeys(work[row].slot for row in rows))
        packed = np.frombuffer(joined, np.uint8).reshape(len(rows), -1)
        bits = torch.arange(8, dtype=torch.uint8, device=self._device)
        allowed = (to_device(packed, self._device, torch.uint8)[..., None] >> bits & 1).flatten(1).bool()
        index = to_device(rows, self._device, torch.int64)
        # The grammar outranks `min_tokens`: a held-back stop id is drawn if nothing else is allowed.
        finite = logits[index].clamp(min=torch.finfo(logits.dtype).min)
        logits[index] = finite.where(allowed[:, : logits.shape[1]], -torch.inf)
