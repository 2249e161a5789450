"""Prefixes that leave the device come back from the host."""

from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latentserve import SamplingParams
from latentserve.errors import ConfigError
from latentserve.options import EngineOptions
from latentserve.protocol.request import CoreRequest
from latentserve.protocol.step import LAST_SAMPLED, Capacity, StepResult
from latentserve.runner import offload as host_memory
from latentserve.scheduler.scheduler import Scheduler
from tests.support.checkpoints import random_prompts
from tests.support.tiny import assert_same, run, tiny_llm

GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
PAGE = 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("kind", "page", "method"),
    [
        ("latent", 64, None),
        ("sparse", 64, "mtp"),
        ("delta", 64, None),
        ("compressed", 256, "mtp"),
        ("pooled", 64, "mtp"),
        ("depth", 64, None),
    ],
)
def test_an_evicted_prefix_returns(monkeypatch, poisoned_memory, device, kind, page, method):
    monkeypatch.setattr(host_memory, "BUFFER_BYTES", 1)  # a page a buffer, so that the buffers are used in turn
    prompts = random_prompts(*[2 * page + 3] * 3)
    options = {"num_gpu_blocks_override": 3, "kv_offloading_size": 0.01, "max_num_seqs": 2, "device": device}
    options |= {"speculative_config": method and {"method": method}}
    with tiny_llm(kind, **options) as llm:
        core, runner = llm._core, llm._core.executor._started.runner
        core.replicas[0].scheduler.cache._snapshots._ids = core.replicas[0].scheduler.cache._snapshots._ids[:1]
        computed = [run(llm, [prompt], GREEDY)[0] for prompt in prompts]
        fetched = run(llm, prompts, GREEDY)
        assert [result.num_cached_tokens for result in fetched] == [2 * page] * 3
        assert_same(fetched, computed, 2e-5 if device == "cpu" else 0.05)
        assert 0.009 < runner.host.nbytes / 2**30 <= 0.01 and core.stats().cache_usage == 0
        llm.reset_prefix_cache()
        assert run(llm, prompts[:1], GREEDY)[0].num_cached_tokens == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_others_go_on_while_a_prefix_is_fetched(monkeypatch, poisoned_memory, device):
    monkeypatch.setattr(host_memory, "BUFFER_BYTES", 1)
    first, second, other = random_prompts(390, 500, 3)
    with tiny_llm("latent", num_gpu_blocks_override=8, kv_offloading_size=0.01, device=device) as llm:
        computed = run(llm, [first], GREEDY)
        run(llm, [second], GREEDY)
        plans, executor = [], llm._core.executor
        monkeypatch.setattr(executor, "forward", lambda plan, real=executor.forward: plans.append(plan) or real(plan))
        results = run(llm, [other, first], [SamplingParams(max_tokens=12), GREEDY])
    assert_same(results[1:], computed, 2e-5 if device == "cpu" else 0.05)
    assert results[1].num_cached_tokens == 384
    assert [(len(plan.work), len(plan.orders.offload.fetches.pages)) for plan in plans[:6]] == [(1, 1)] * 6


def test_useless_settings_are_refused():
    with pytest.raises(ConfigError, match="too small to hold a prefix"):
        tiny_llm("delta", kv_offloading_size=1e-6)
    with pytest.raises(ConfigError, match="more than the host has"):
        tiny_llm("latent", kv_offloading_size=1e6)
    with pytest.raises(ConfigError, match="Raise snapshot_memory_gb"):
        tiny_llm("delta", kv_offloading_size=0.01, snapshot_memory_gb=0)
    with pytest.raises(ConfigError, match="Set enable_prefix_caching"):
        EngineOptions(kv_offloading_size=1, enable_prefix_caching=False)


class Device:
    """Each cached row, and each slot's state, is the list of all tokens up to it, so that any stale copy shows."""

    def __init__(self, capacity):
        self.capacity, self.table, self.last = capacity, {}, {}
        self.pages, self.slots = {}, {}
        self.host_pages, self.host_snapshots = {}, {}

    def run(self, step):
        orders, result = step.plan.orders, StepResult()
        self.table |= {(slot, index): page for slot, index, page in orders.page_writes}
        arriving = self._start(orders.offload) if orders.offload else ({}, {})
        if orders.offload and orders.offload.needed_now:
            arriving = self._land(*arriving)
        self._copy(orders.restores)
        for work, sequence in zip(step.plan.work, step.sequences, strict=True):
            self._compute(work, sequence, result)
        self.slots |= {cut.snapshot: self.slots[cut.slot][: cut.length] for cut in orders.cuts}
        self._land(*arriving)
        self._copy(orders.saves)
        return result

    def _start(self, offload):
        self.host_pages |= {place: dict(self.pages[page]) for page, place in offload.stashes.pages}
        self.host_snapshots |= {place: self.slots[snapshot] for snapshot, place in offload.stashes.snapshots}
        assert all(place < self.capacity.host_pages for place in self.host_pages)
        assert all(place < self.capacity.host_snapshots for place in self.host_snapshots)
        pages, snapshots = offload.fetches.pages, offload.fetches.snapshots
        assert offload.needed_now or (len(pages) <= self.capacity.staged_pages and len(snapshots) <= 1)
        return {id: dict(self.host_pages[at]) for id, at in pages}, {
            id: self.host_snapshots[at] for id, at in snapshots
        }

    def _land(self, pages, snapshots):
        self.pages |= pages
        self.slots |= snapshots
        return {}, {}

    def _copy(self, pairs):
        for source, target in pairs:
            self.slots[target] = self.slots[source]

    def _compute(self, work, sequence, result):
        tokens, start = list(work.token_ids), work.start
        if tokens[0] == LAST_SAMPLED:
            tokens[0], start = self.last[work.slot]
        context = truth(sequence.request.prompt, start)
        for position in range(start):
            assert self.pages[self.table[work.slot, position // PAGE]][position % PAGE] == context[: position + 1]
        assert not (start and self.capacity.has_slot_state) or self.slots[work.slot][:start] == context
        for position, token in enumerate(tokens, start):
            context = [*context, token]
            self.pages.setdefault(self.table[work.slot, position // PAGE], {})[position % PAGE] = context
        self.slots[work.slot] = context
        if work.samples:
            first = len(context) - work.drafts
            sampled = [next_token(context[:first])]
            while len(sampled) <= work.drafts and sampled[-1] == context[first + len(sampled) - 1]:
                sampled.append(next_token(context[: first + len(sampled)]))
            result.token_ids[work.slot], self.last[work.slot] = sampled, (sampled[-1], first + len(sampled) - 1)


def next_token(context):
    return hash(tuple(context)) % 3 % 2


def truth(prompt, length):
    tokens = list(prompt)
    while len(tokens) < length:
        tokens.append(next_token(tokens))
    return tokens[:length]


capacities = st.builds(
    Capacity,
    page_size=st.just(PAGE),
    pages=st.integers(7, 12),
    slots=st.integers(1, 3),
    snapshots=st.integers(1, 2),
    has_slot_state=st.booleans(),
    host_pages=st.sampled_from([1, 3, 8, 30]),
    host_snapshots=st.sampled_from([1, 8]),
    staged_pages=st.integers(1, 3),
)
# Which of four prompts, how much of it, how many new tokens, and how many steps pass before the next arrives.
requests = st.lists(
    st.tuples(st.integers(0, 3), st.sampled_from([2, 9, 17, 18]), st.integers(1, 10), st.integers(0, 6)),
    min_size=8,
    max_size=20,
)


@mock.patch("latentserve.scheduler.kv.manager.DECODE_SPAN", 4)
@settings(max_examples=300)
@given(capacities, requests, st.sampled_from([3, 8, 64]), st.booleans(), st.sampled_from([0, 3]))
def test_every_step_finds_its_own_context(capacity, requests, budget, overlap_scheduling, drafts):
    check_outputs(capacity, requests, budget, overlap_scheduling, drafts)


def test_a_snapshot_that_is_replaced_before_it_is_written_does_not_reach_the_host():
    capacity = Capacity(PAGE, 12, 2, 1, True, host_pages=8, host_snapshots=8, staged_pages=1)
    check_outputs(
        capacity, [(0, 9, 1, 9), (1, 9, 1, 0), (2, 9, 1, 9), (1, 9, 1, 0)], 64, overlap_scheduling=False, drafts=0
    )


def check_outputs(capacity, requests, budget, overlap_scheduling, drafts):
    config = {"method": "ngram", "num_speculative_tokens": drafts, "back_off": False} if drafts else None
    scheduler = Scheduler(capacity, budget, overlap_scheduling, EngineOptions(speculative_config=config))
    device, in_flight, outputs, expected = Device(capacity), [], {}, {}

    def step():
        if planned := scheduler.schedule():
            in_flight.append((planned, device.run(planned)))
        if len(in_flight) > (overlap_scheduling and planned is not None):
            for update in scheduler.finish(*in_flight.pop(0)):
                outputs[update.id] += update.token_ids

    for id, (which, length, new, pause) in enumerate(requests):
        prompt = truth([which + 2], length)
        scheduler.add(CoreRequest(id, prompt, new))
        outputs[id], expected[id] = [], truth(prompt, length + new)[length:]
        for _ in range(pause):
            step()
    for _ in range(2000):
        if len(scheduler):
            step()
    assert outputs == expected and scheduler.stats().cache_usage == 0
