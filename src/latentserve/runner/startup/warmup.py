"""Warm-up: dummy steps that between them reach every kernel variant, and the peak of memory."""

from collections.abc import Hashable, Iterator
from dataclasses import replace

from torch import Tensor

from latentserve.checkpoint.loader import Part
from latentserve.layers.expert_pool import PooledLayer
from latentserve.layers.selection_shares import without_shares
from latentserve.layers.sparse_attention import FEWEST_MASKED
from latentserve.models.decoder import Decoder
from latentserve.ops.sparse.reference import MOST_SELECTED
from latentserve.parallel.group import Group
from latentserve.parallel.place import Place
from latentserve.protocol.request import Sampling
from latentserve.protocol.step import DECODE_SPAN, MOST_VERIFIED, Admission, CacheOrders, Plan, Work
from latentserve.runner.runner import PROMPT_LOGITS_ROWS, Runner

_EVERY_STAGE = Sampling(
    temperature=1, top_p=0.5, presence_penalty=1, logit_bias={0: 1.0}, logprobs=1, prompt_logprobs=1
)


@without_shares()
def warm_up(runner: Runner, plans: Iterator[Plan]) -> None:
    """The runner's page table must be untouched, so that every page is page 0."""
    for plan in plans:
        if runner.max_drafts:
            _add_drafts(plan, runner)
        runner.forward(plan)
        runner.sample({})


def distinct_blocks(decoder: Decoder, place: Place) -> list[int]:
    """The blocks that are not built like an earlier one. The others would only ask for the same kernels again.

    Ranks could disagree on that, and then on how many collectives there are. So a stage keeps what any rank does.
    """
    firsts: dict[object, int] = {}
    for index, block in enumerate(decoder.blocks):
        firsts.setdefault(_signature(block), index)
    by_rank = place.gather((place.stage.index, *firsts.values()))
    return sorted({index for stage, *indices in by_rank if stage == place.stage.index for index in indices})


def _signature(part: object) -> object:
    """A key for all of a block but the values in its tensors."""
    if isinstance(part, Tensor):
        return part.shape, part.stride(), part.storage_offset(), part.dtype
    if isinstance(part, Part):  # less its name in the checkpoint
        return part[1:]
    if isinstance(part, Group):
        return part.rank, part.size
    if isinstance(part, PooledLayer):
        return part.pool
    if isinstance(part, list | tuple):
        return type(part), *map(_signature, part)
    if type(part).__module__.startswith("latentserve") and hasattr(part, "__dict__"):
        return type(part), _signature(list(vars(part).items()))
    return part if isinstance(part, Hashable) else id(part)


def every_variant(runner: Runner, token_budget: int) -> Iterator[Plan]:
    """A kernel's compile-time settings may change only where a step's token count passes a power of two."""
    slots, length = runner.capacity.slots, runner.max_length
    token_budget = min(token_budget, slots * length)
    admissions = [Admission(slot, Sampling(), 1, []) for slot in range(slots)]
    yield Plan([Work(0, 0, [0], True)], admissions, CacheOrders(restores=[(0, 0)]))
    for size in sorted({min(2**power, token_budget) for power in range(token_budget.bit_length() + 1)}):
        for span in {-(-size // slots), min(size, DECODE_SPAN), min(size, length)}:
            for cached in (False, True):
                yield Plan(_spans(size, span, slots, length if cached else 0))
        if slots < size <= PROMPT_LOGITS_ROWS:  # more rows than sampling takes through the head
            [work] = _spans(min(size, length), size, slots)
            yield Plan([replace(work, targets=work.token_ids)])
    # A little beyond the rows that are always selected, sparse attention masks a long span. For the shorter ones it
    # widens an eight-bit cache, which at `length` may be too large for that.
    for size in {min(each, token_budget) for each in (64, FEWEST_MASKED, token_budget)}:
        yield Plan(_spans(size, min(size, length), slots, min(length, MOST_SELECTED)))
    yield from heaviest(runner, token_budget)


def heaviest(runner: Runner, token_budget: int) -> Iterator[Plan]:
    """The most tokens, and then the most sequences with every stage of the sampler."""
    slots, length = runner.capacity.slots, runner.max_length
    admissions = [Admission(slot, _EVERY_STAGE, 1, [0]) for slot in range(min(slots, token_budget))]
    work = _spans(token_budget, min(token_budget, length), slots)
    work[0].targets = work[0].token_ids[:512]
    yield Plan(work, admissions)
    yield Plan(_spans(len(admissions), 1, slots))
    if runner.max_drafts:
        for power in range(MOST_VERIFIED.bit_length()):
            yield Plan(_spans(min(2**power, token_budget), min(runner.max_drafts + 1, length), slots))


def _add_drafts(plan: Plan, runner: Runner) -> None:
    verifies = plan.tokens <= MOST_VERIFIED
    for work in plan.work:
        if verifies and len(work.token_ids) <= DECODE_SPAN and not work.targets:
            work.drafts = min(len(work.token_ids) - 1, runner.max_drafts)
        work.proposals = min(2, runner.max_drafts, runner.max_length - work.start - len(work.token_ids))


def _spans(tokens: int, span: int, slots: int, end: int = 0) -> list[Work]:
    """Spans of equal length. The first ends at `end`, if that leaves room before it."""
    lengths = [min(span, tokens - done) for done in range(0, tokens, span)][:slots]
    starts = [max(0, end - lengths[0])] + [0] * (len(lengths) - 1)
    return [Work(slot, starts[slot], [0] * length, True) for slot, length in enumerate(lengths)]
