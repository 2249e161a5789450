"""Which experts a step needs from host memory, which of them stays on the card, and their copies.

Each expert of a layer has one slot of the card's pool. The pool's first `2 * away` slots are staging, which all layers
share: an expert with such a slot lives in the layer's host block, at the place `slot % away`, and its slot holds it
only during a step that needs it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.ops.runtime.dispatch import operation

# An expert's score counts its uses, and fades over as many choices as would give every expert this many.
MEMORY = 8
MOST_OF_MEMORY = 0.125  # that one step replaces, so that a prompt does not wipe out what decoding has shown
# A swap needs (a - b)^2 > MARGIN * (a + b) of the two scores. Their noise grows alike, so even routing swaps little.
MARGIN = 0.4


class Regions(NamedTuple):
    """An expert has a run of bytes in each of several regions: the values and the scales of its two matrices."""

    widths: tuple[int, ...]  # of one expert's runs
    in_pool: tuple[int, ...]  # where each region starts
    in_host: tuple[int, ...]


class Misses(NamedTuple):
    """What `find_misses` leaves for `copy_misses`."""

    number: Tensor  # [1] int32
    moves: Tensor  # [away, 2] int32: a place in the host block, and the slot to copy it to
    totals: Tensor  # [2] int64: the experts that all steps have needed, and how many of those were on the card


@operation(kernel="latentserve.ops.expert_cache.kernels:find_misses")
def find_misses(ids: Tensor, slots: Tensor, scores: Tensor, misses: Misses) -> None:
    """List the experts of `ids` that are in host memory, each once, and add the step's uses to the scores.

    The best of them may swap slots with the worst expert on the card that the step does not need. ids: contiguous.
    scores: [routed] float32. slots: [routed + shared] int32, and the shared experts never move.
    """
    routed, away = len(scores), len(misses.moves)
    slots = slots[:routed]
    uses = torch.bincount(ids[(ids >= 0) & (ids < routed)], minlength=routed)
    choices, window = max(int(uses.sum()), 1), MEMORY * routed
    counted = min(int(uses.sum()), MOST_OF_MEMORY * window)
    scores.mul_(1 - counted / window).add_(uses * (counted / choices))

    missed, idle = (uses > 0) & (slots < 2 * away), (uses == 0) & (slots >= 2 * away)
    places = slots[missed] % away
    if missed.any() and idle.any():
        best, worst = scores.where(missed, -1).argmax(), scores.where(idle, torch.inf).argmin()
        lead = scores[best] - scores[worst]
        if lead > 0 and lead * lead > MARGIN * (scores[best] + scores[worst]):
            slots[best], slots[worst] = int(slots[worst]), int(slots[best])
    misses.number.fill_(len(places))
    misses.moves[: len(places)] = torch.stack([places, slots[missed]], 1)
    misses.totals.add_(torch.stack([(uses > 0).sum(), (uses > 0).sum() - len(places)]))


@operation(kernel="latentserve.ops.expert_cache.kernels:copy_misses")
def copy_misses(host: Tensor, pool: Tensor, regions: Regions, misses: Misses) -> None:
    """host and pool: flat uint8. A slot that is not staging gives its expert to the place that it takes one from."""
    for place, slot in misses.moves[: int(misses.number)].tolist():
        for width, in_pool, in_host in zip(*regions, strict=True):
            source, target = host[in_host + place * width :][:width], pool[in_pool + slot * width :][:width]
            evicted = target.clone()
            target.copy_(source)
            if slot >= 2 * len(misses.moves):
                source.copy_(evicted)
