"""Who waits for whom, counted in steps."""

import itertools
from collections import deque

import pytest

from latentserve.options import EngineOptions
from latentserve.protocol.request import CoreRequest
from latentserve.protocol.step import Capacity, StepResult
from latentserve.scheduler.scheduler import Scheduler

PAGE, BUDGET, THRESHOLD, LEAST = 64, 8192, 3072, 1024


class Engine:
    """Overlap scheduling, as on a GPU: a step's tokens are read once the next has been planned."""

    def __init__(self, tokens=500_000, slots=256, **options):
        self.scheduler = Scheduler(Capacity(PAGE, tokens // PAGE, slots), BUDGET, True, EngineOptions(**options))
        self.ids, self.in_flight, self.steps = itertools.count(), deque(), 0
        self.first_token, self.ended, self.cached = {}, {}, {}

    def add(self, prompt, new=1, n=1, **fields):
        ids = list(itertools.islice(self.ids, n))
        for id in ids:
            self.scheduler.add(CoreRequest(id, [ids[0]] * prompt, new, group=ids[0], **fields))
        return ids[0] if n == 1 else ids

    def step(self):
        """Returns how many tokens each sequence has in the step."""
        self.steps += 1
        assert self.steps < 5000
        step = self.scheduler.schedule()
        if self.in_flight:
            last = self.in_flight.pop()
            for update in self.scheduler.finish(last, StepResult({work.slot: [1] for work in last.plan.work})):
                self.first_token.setdefault(update.id, self.steps)
                self.cached.setdefault(update.id, update.num_cached_tokens)
                if update.finish_reason:
                    self.ended[update.id] = self.steps
        if step is None:
            return {}
        self.in_flight.append(step)
        return {each.request.id: len(work.token_ids) for each, work in zip(step.sequences, step.plan.work, strict=True)}

    def wait_for(self, id, each_step=lambda: None):
        """Returns the steps until its first token."""
        begun = self.steps
        while id not in self.first_token:
            each_step()
            self.step()
        return self.steps - begun

    def drain(self):
        while len(self.scheduler):
            self.step()


@pytest.mark.parametrize("documents", [1, 4, 12])
@pytest.mark.parametrize("head_start", [0, 2])
def test_a_short_request_goes_beside_long_prompts(documents, head_start):
    engine = Engine(tokens=2_000_000)
    for _ in range(documents):
        engine.add(131_072)
    for _ in range(head_start):
        engine.step()
    assert engine.wait_for(engine.add(3)) <= 3
    assert len(engine.first_token) == 1


def test_a_long_prompt_takes_part_of_a_step_only_while_someone_would_feel_it():
    engine = Engine()
    document = engine.add(100_000)
    assert engine.step() == {document: BUDGET}
    chat = engine.add(500, new=40)
    first, second = engine.step(), engine.step()
    assert first[chat] == 500 and second[chat] == 1
    assert LEAST < first[document] < second[document] < THRESHOLD  # the short prompt counted against it
    sizes = [engine.step()[document] for _ in range(38)]
    assert sizes == sorted(sizes, reverse=True) and sizes[-1] == LEAST  # attention costs more and more
    engine.step()
    assert chat in engine.ended and engine.step() == {document: BUDGET}


@pytest.mark.parametrize(
    ("options", "fields"), [({}, {"interactive": False}), ({"long_prefill_token_threshold": 0}, {})]
)
def test_steps_stay_full_and_in_order_offline_or_without_a_threshold(options, fields):
    engine = Engine(**options)
    chat, first, second = engine.add(100, new=9, **fields), engine.add(20_000, **fields), engine.add(20_000, **fields)
    assert engine.step() == {chat: 100, first: BUDGET - 100}
    assert engine.step() == {chat: 1, first: BUDGET - 1}
    assert engine.step() == {chat: 1, first: 3717, second: BUDGET - 3718}


def test_a_burst_of_short_prompts_fills_its_steps_and_does_not_starve_a_long_one():
    engine = Engine()
    document = engine.add(20_000)
    for _ in range(200):
        engine.add(1024, new=50)
    for _ in range(10):
        sizes = engine.step()
        assert sum(sizes.values()) == BUDGET and sizes[document] >= LEAST


def test_choices_compute_their_long_prompt_once():
    engine = Engine()
    engine.add(10, new=100)
    choices = engine.add(20_000, n=4)
    engine.drain()
    assert [engine.cached[id] for id in choices] == [0, *[20_000 // PAGE * PAGE] * 3]


@pytest.mark.parametrize("slots", [1, 8, 64])
def test_a_short_request_gets_the_next_slot_from_128_choices(slots):
    engine, new = Engine(slots=slots), 10
    choices = engine.add(3, new, n=128)
    assert len(engine.step()) == slots  # nobody else wants them
    assert engine.wait_for(engine.add(3)) <= new + 3
    engine.drain()
    assert engine.ended.keys() >= set(choices)


def test_choices_are_not_starved_by_a_stream_of_single_requests():
    engine = Engine(slots=2)
    choices = engine.add(3, new=5, n=8)
    engine.wait_for(choices[-1], lambda: engine.steps % 2 or engine.add(3, new=5))
    assert engine.scheduler.stats().waiting


def test_a_few_choices_start_together_in_a_long_queue():
    engine = Engine(slots=64)
    requests = [engine.add(3, new=5, n=4) for _ in range(100)]
    engine.drain()
    assert list(engine.first_token) == [id for choices in requests for id in choices]


def test_choices_are_preempted_before_a_bystander():
    engine = Engine(tokens=10 * PAGE)
    engine.add(3, new=300, n=8)
    bystander = engine.add(3, new=200)
    assert all(bystander in engine.step() for _ in range(200))
    assert engine.scheduler.stats().preemptions


def test_a_prompt_that_does_not_fit_is_passed_and_still_starts():
    engine, turnover = Engine(tokens=4096), 20
    holder = engine.add(2000, new=200)
    engine.step()
    large = engine.add(4000)
    assert engine.wait_for(engine.add(3)) <= 3
    shorts = {}
    engine.wait_for(large, lambda: engine.steps % 2 or shorts.setdefault(engine.add(3, turnover), engine.steps))
    assert engine.first_token[large] - engine.ended[holder] <= turnover + 3
    engine.drain()
    assert max(engine.first_token[id] - arrived for id, arrived in shorts.items()) <= turnover + 5
    assert not engine.scheduler.stats().preemptions


def test_no_admission_counts_on_the_pages_of_a_prompt_under_way():
    engine = Engine(tokens=32_768)
    engine.add(10, new=50)
    for _ in range(3):
        engine.add(20_000)
    engine.drain()
    assert not engine.scheduler.stats().preemptions


def test_lower_priority_values_start_first_and_ties_go_by_arrival():
    engine = Engine(slots=1)
    ids = [engine.add(3, new=2, priority=priority) for priority in (5, 0, -1, 0, 5)]
    engine.drain()
    assert list(engine.first_token) == [ids[index] for index in (2, 1, 3, 0, 4)]


def test_the_highest_priority_value_is_preempted_first():
    engine = Engine(tokens=4 * PAGE)
    early = engine.add(3, new=200, priority=1)
    engine.step()
    urgent = engine.add(3, new=200, priority=0)
    assert all(urgent in engine.step() for _ in range(200))
    engine.drain()
    assert engine.scheduler.stats().preemptions == 1 and early in engine.ended
