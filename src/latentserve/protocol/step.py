"""What a runner is told to do in one step, and what it answers. Plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple

from latentserve.protocol.request import Sampling, TokenLogprobs

# Up to this many new tokens, a sequence takes the decode kernels, which need no sizes from the host.
DECODE_SPAN = 16
# Stands for the token that the previous step sampled in this slot, which the host has not yet read. `LAST_SAMPLED - n`
# stands for the n-th draft that the step proposed after it.
LAST_SAMPLED = -1
MOST_VERIFIED = 256  # drafts never take a step past this many rows of logits

# Grammar masks, by slot: a bit for each token (the lowest bit of a byte first), set where it is allowed. With drafts,
# the masks of the slot's rows follow one another.
Masks = dict[int, bytes]
LATE = b""  # in place of a mask: what the step samples in this slot is void, and its logits are kept for `sample_held`


@dataclass(frozen=True)
class Capacity:
    """The size of the KV cache. Snapshots are stored like slots, and numbered after them."""

    page_size: int
    pages: int
    slots: int
    snapshots: int = 0
    has_slot_state: bool = False  # if so, a prefix can be reused only up to a snapshot
    host_pages: int = 0
    host_snapshots: int = 0
    staged_pages: int = 0  # how many one staging buffer takes to or from the host


class Cut(NamedTuple):
    """A snapshot that is taken within a prefill span, so that the step need not end there.

    It begins as a copy of the slot before the step. Each layer brings its own part of it up to `length` tokens.
    """

    slot: int
    length: int
    snapshot: int  # addressed like a slot


@dataclass(slots=True)
class Moves:
    """Pairs of a place on the device and a place in host memory."""

    pages: list[tuple[int, int]] = field(default_factory=list)
    snapshots: list[tuple[int, int]] = field(default_factory=list)


@dataclass(slots=True)
class Offload:
    stashes: Moves = field(default_factory=Moves)  # to the host, read before anything else in the step
    fetches: Moves = field(default_factory=Moves)  # from the host, complete before the step's saves
    needed_now: bool = False  # if so, the fetches are complete before the step's restores


@dataclass(slots=True)
class CacheOrders:
    """What the device must do to its cache around one step."""

    page_writes: list[tuple[int, int, int]] = field(default_factory=list)  # slot, index, page; no entry twice
    restores: list[tuple[int, int]] = field(default_factory=list)  # snapshot to slot, before the step
    cuts: list[Cut] = field(default_factory=list)  # slot to snapshot, during it; nothing else writes that one before
    saves: list[tuple[int, int]] = field(default_factory=list)  # slot to snapshot, after it
    offload: Offload | None = None


@dataclass(slots=True)
class Admission:
    """A sequence takes over a slot."""

    slot: int
    sampling: Sampling
    prompt_length: int
    tokens: list[int]  # all so far, for the penalties; empty if it has none


@dataclass(slots=True)
class Work:
    """One sequence's tokens in a step."""

    slot: int
    start: int  # if the previous step is still verifying drafts, as if it accepted them all
    token_ids: list[int]
    samples: bool  # whether a new token follows the last of them
    targets: list[int] | None = None  # prompt tokens whose logprobs are wanted, from position start + 1
    drafts: int = 0  # how many of the last tokens are drafts
    proposals: int = 0  # how many drafts the drafter is to make for the next step
    following: int = 0  # the next token, if none is sampled; only a drafter needs it


@dataclass(slots=True)
class Plan:
    """One step of one replica."""

    work: list[Work]
    admissions: list[Admission] = field(default_factory=list)
    orders: CacheOrders = field(default_factory=CacheOrders)
    # Replicas that exchange tokens run their collectives together, so all replay the same decode graph, or none.
    peer_tokens: list[int] = field(default_factory=list)  # how many each of them has in this step
    peer_has_prefill: bool = False  # whether any of them has a prefill span, which no decode graph can run

    @property
    def tokens(self) -> int:
        return sum([len(each.token_ids) for each in self.work])

    @property
    def has_prefill(self) -> bool:
        return any(len(each.token_ids) > DECODE_SPAN for each in self.work)


@dataclass(slots=True)
class StepResult:
    """Each dictionary is keyed by slot."""

    token_ids: dict[int, list[int]] = field(default_factory=dict)
    logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    drafts: dict[int, list[int]] = field(default_factory=dict)
    non_finite: set[int] = field(default_factory=set)  # slots with such logits, whose other entries mean nothing
