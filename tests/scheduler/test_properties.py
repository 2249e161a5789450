"""The scheduler and the cache manager, run against a device that stores tokens in place of activations."""

import random
import subprocess
import sys
import time
from collections import deque
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from latentserve.options import EngineOptions
from latentserve.protocol.request import CoreRequest, Sampling
from latentserve.protocol.step import LAST_SAMPLED, Capacity, StepResult
from latentserve.scheduler.scheduler import Scheduler

PAGE, STOP, DECODE_SPAN = 4, 0, 2
POISON = 99  # a token that makes its whole span NaN, the rows before it too


def next_token(context):
    return hash(tuple(context)) % 7


class Device:
    """A row holds its whole prefix, and a slot its whole sequence, so that any stale or foreign one is noticed."""

    def __init__(self, has_slot_state):
        self.has_slot_state, self.rows, self.table, self.slots, self.last = has_slot_state, {}, {}, {}, {}
        self.nan, self.held = set(), {}  # rows, and the tokens of slots whose masks were late

    def run(self, plan):
        assert len({write[:2] for write in plan.orders.page_writes}) == len(plan.orders.page_writes)
        self.table.update({(slot, index): page for slot, index, page in plan.orders.page_writes})
        self.copy(plan.orders.restores)
        result = StepResult()
        for work in plan.work:
            rows = [(self.table[work.slot, p // PAGE], p % PAGE) for p in range(work.start + len(work.token_ids))]
            context = self.rows[rows[work.start - 1]] if work.start else ()
            assert [self.rows[row] for row in rows[: work.start]] == [context[: p + 1] for p in range(work.start)]
            assert not (self.has_slot_state and work.start) or self.slots[work.slot] == context
            for row, token in zip(rows[work.start :], work.token_ids, strict=True):
                self.rows[row] = context = (*context, self.last[work.slot] if token == LAST_SAMPLED else token)
            self.slots[work.slot] = context
            broken = POISON in context or not self.nan.isdisjoint(rows[: work.start])
            (self.nan.update if broken else self.nan.difference_update)(rows[work.start :])
            if broken and work.samples:
                result.non_finite.add(work.slot)
            cuts = [cut for cut in plan.orders.cuts if cut.slot == work.slot]
            assert len(cuts) <= (len(work.token_ids) > DECODE_SPAN)
            assert all(work.start < cut.length < len(context) for cut in cuts)
            self.slots |= {cut.snapshot: context[: cut.length] for cut in cuts}
            if work.samples:
                self.last[work.slot] = next_token(context)
                result.token_ids[work.slot] = [self.last[work.slot]]
        assert len({cut.snapshot for cut in plan.orders.cuts}) == len(plan.orders.cuts)
        self.copy(plan.orders.saves)
        return result

    def hold(self, slots):
        self.held |= {slot: self.last.pop(slot) for slot in slots}

    def sample_held(self, plan):
        return StepResult({work.slot: [self.held.pop(work.slot)] for work in plan.work})

    def copy(self, pairs):
        for source, target in pairs:
            self.slots[target] = self.slots[source]


def expected_output(request):
    if POISON in request.prompt:
        return ["error"]
    output = []
    while len(output) < request.max_tokens and not set(output) & set(request.sampling.stop_ids):
        output.append(next_token(request.prompt + output))
    return output


@mock.patch("latentserve.scheduler.kv.manager.DECODE_SPAN", DECODE_SPAN)
@settings(max_examples=300)
@given(
    seed=st.integers(0, 2**32),
    pages=st.integers(6, 20),
    slots=st.integers(1, 5),
    snapshots=st.none() | st.integers(0, 4),
    budget=st.integers(1, 30),
    flight=st.sampled_from([(1, False), (2, True), (3, False)]),
    caching=st.booleans(),
    threshold=st.none() | st.integers(0, 12),
)
def test_every_request_finishes_with_its_own_tokens(seed, pages, slots, snapshots, budget, flight, caching, threshold):
    rng, (depth, overlap_scheduling), stateful = random.Random(seed), flight, snapshots is not None
    capacity, stages = Capacity(PAGE, pages, slots, snapshots or 0, stateful), 1 if overlap_scheduling else depth
    options = EngineOptions(
        enable_prefix_caching=caching, long_prefill_token_threshold=threshold, pipeline_parallel_size=stages
    )
    scheduler = Scheduler(capacity, budget, overlap_scheduling, options)
    cache, device, in_flight = scheduler.cache, Device(stateful), deque()
    stems = [rng.choices(range(7), k=16) for _ in range(2)]
    groups = [
        {"group": group, "priority": rng.randint(-1, 1), "interactive": rng.random() < 0.8} for group in range(-6, 0)
    ]
    requests = [
        CoreRequest(
            id,
            rng.choice(stems)[: rng.randint(0, 13)] + rng.choices([*range(7), POISON], k=rng.randint(1, 3)),
            rng.randint(1, 8),
            Sampling(stop_ids=rng.choice([(), (STOP,)])),
            **rng.choice(groups),
        )
        for id in range(12)
    ]
    arriving, outputs = deque(requests), {}
    for _ in range(5000):
        while arriving and rng.random() < 0.6:
            outputs[arriving[0].id] = []
            scheduler.add(arriving.popleft())
        if outputs and rng.random() < 0.02:
            scheduler.remove(id := rng.choice(list(outputs)))
            del outputs[id]
        if rng.random() < 0.01:
            cache.reset_prefix_cache()
        if ready := [id for id in scheduler.held if rng.random() < 0.3]:
            late = scheduler.resume(ready)
            in_flight.append((late, device.sample_held(late.plan)))
        if step := scheduler.schedule():
            assert sum(len(work.token_ids) for work in step.plan.work) <= budget
            assert len({work.slot for work in step.plan.work}) == len(step.plan.work)
            in_flight.append((step, device.run(step.plan)))
        keep = depth - 1 if step else max(0, len(in_flight) - 1)
        while len(in_flight) > keep:
            for update in scheduler.finish(*in_flight.popleft()):
                outputs[update.id] += update.token_ids or [update.finish_reason]
        if step and in_flight:  # some of its masks are late
            pairs = zip(step.plan.work, step.sequences, strict=True)
            late_slots = {work.slot for work, each in pairs if work.samples and each.lease and rng.random() < 0.1}
            scheduler.hold(step, late_slots)
            device.hold(late_slots)
        if not (arriving or len(scheduler) or in_flight):
            break
    assert outputs == {id: expected_output(requests[id]) for id in outputs}
    assert (len(scheduler), cache.usage) == (0, 0)
    assert cached_tokens(scheduler, device, [9] * (pages * PAGE - 1)) == 0  # no page is still promised


def cached_tokens(scheduler, device, prompt, salt=None):
    scheduler.add(CoreRequest(0, prompt, 1, cache_salt=salt))
    updates = []
    while step := scheduler.schedule():
        updates += scheduler.finish(step, device.run(step.plan))
    return updates[0].num_cached_tokens


def test_a_hit_needs_the_same_prefix_and_salt_and_leaves_the_last_token():
    engine, prompt = (Scheduler(Capacity(PAGE, 32, 1), 64, False, EngineOptions()), Device(False)), list(range(12))
    assert cached_tokens(*engine, prompt) == 0
    assert cached_tokens(*engine, prompt) == 8
    assert cached_tokens(*engine, [*prompt, 1]) == 12
    assert cached_tokens(*engine, [9, *prompt[1:]]) == 0
    assert cached_tokens(*engine, prompt, salt="None") == 0


def test_a_step_costs_no_more_with_a_long_queue_and_many_cached_pages():
    def seconds(others):
        scheduler, device = Scheduler(Capacity(PAGE, others + 999, 4), 64, False, EngineOptions()), Device(False)
        for id in range(others):
            cached_tokens(scheduler, device, [id] * 5)
        for id in range(others + 4):
            scheduler.add(CoreRequest(id, [id], 400))
        result, begun = StepResult({slot: [1] for slot in range(4)}), time.process_time()
        for _ in range(300):
            scheduler.finish(scheduler.schedule(), result)
        return time.process_time() - begun

    assert seconds(10_000) < 5 * seconds(0) + 0.05


def test_the_scheduler_and_the_protocol_import_no_torch():
    program = "import sys, latentserve.scheduler.scheduler; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
