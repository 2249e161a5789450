"""Grammar work stays off the step loop, and when a mask comes changes no token."""

import json
import random
import threading
from collections import defaultdict
from pathlib import Path

import pytest
from llguidance import LLParserLimits

from latentserve import LLM, SamplingParams, StructuredOutputsParams
from latentserve.engine import grammars, masks
from latentserve.frontend.generation import GenerationRequest
from latentserve.protocol.step import LATE
from latentserve.text.grammar import matcher as matcher_module
from latentserve.text.grammar.matcher import GrammarCompiler, Matcher
from tests.speculation.scripts import Scripts, speculative
from tests.support.ranks import PIPELINE, TENSOR, ranks_as_threads
from tests.support.tiny import assert_same, tiny_folder
from tests.text.families import write_folder

OPTIONS = {"load_format": "dummy", "device": "cpu", "max_model_len": 256, "max_num_seqs": 8}
OPTIONS |= {"num_gpu_blocks_override": 16, "snapshot_memory_gb": 0.002}


def folder_for(kind, path):
    config = json.loads(Path(tiny_folder(kind), "config.json").read_text())
    return write_folder(path, config=config | {"vocab_size": 512})


def matching(regex, **fields):
    return SamplingParams(**{"max_tokens": 24} | fields, structured_outputs=StructuredOutputsParams(regex=regex))


@pytest.mark.parametrize(
    ("kind", "method", "options"),
    [
        ("latent", None, {"async_scheduling": True, "num_gpu_blocks_override": 5}),
        ("latent", "mtp", {"async_scheduling": True}),
        ("delta", "ngram", {"async_scheduling": True}),
        ("delta", None, {}),
        ("latent", None, TENSOR | PIPELINE),
        pytest.param("latent", "mtp", {"device": "cuda"}, marks=pytest.mark.gpu),
    ],
)
def test_late_masks_change_no_token(tmp_path, monkeypatch, kind, method, options):
    folder, prompts = folder_for(kind, tmp_path), [[100 + seed] * 55 for seed in range(5)]
    params = [
        matching("[a-c]{20}", seed=0, logprobs=2, frequency_penalty=1.5, repetition_penalty=1.3),
        matching("[a-c]{3}-[0-9]{4}(x|yz){3}", seed=1, top_p=0.8, logprobs=0, prompt_logprobs=0),
        matching("a+", seed=2, min_tokens=9),
        matching("[a-z]+", seed=3, temperature=0, ignore_eos=True),
        SamplingParams(seed=4, max_tokens=24, ignore_eos=True),
    ]
    with ranks_as_threads(), LLM(folder, **OPTIONS | options) as llm:
        plain = llm.generate(prompts, params, use_tqdm=False)
    scripts, rng, collect, late = Scripts(monkeypatch), random.Random(0), masks.MaskWorkers.collect, []
    for seed, result in enumerate(plain):
        scripts.add(seed, result, 3, vocab=512)

    def unreliable(*arguments):
        found = {slot: LATE if rng.random() < 0.6 else mask for slot, mask in collect(*arguments).items()}
        late.extend(mask for mask in found.values() if mask == LATE)
        return found

    monkeypatch.setattr(masks.MaskWorkers, "collect", unreliable)
    options = OPTIONS | options | {"speculative_config": method and speculative(method, 3)}
    with ranks_as_threads(), LLM(folder, **options) as llm:
        results = llm.generate(prompts, params, use_tqdm=False)
        assert len(late) > 10 and llm._core.stats().cache_usage == 0
        assert llm._core.stats().preemptions or options["num_gpu_blocks_override"] > 5
    assert len(results[1].prompt_logprobs) == 55 and set(results[0].outputs[0].text) <= set("abc")
    if options["device"] == "cpu":  # in bfloat16 another batch can flip a token
        assert_same(results, plain, 1e-4)
    assert len(results[0].outputs[0].text) == 20


@pytest.mark.parametrize("method", [None, "ngram"])
def test_a_grammar_ends_although_the_model_has_no_stop_id(tmp_path, method):
    config = json.loads(Path(tiny_folder("latent"), "config.json").read_text())
    folder = write_folder(tmp_path, config=config | {"vocab_size": 512, "eos_token_id": None}, eos_token=None)
    with LLM(folder, **OPTIONS, async_scheduling=True, speculative_config=method and speculative(method, 3)) as llm:
        [whole] = llm.generate("abababab", matching("(ab){3}", temperature=0, logprobs=0), use_tqdm=False)
        needed = len(whole.outputs[0].token_ids)
        tight = matching("(ab){3}", temperature=0, logprobs=0, max_tokens=needed + 1)
        [last] = llm.generate("abababab", tight, use_tqdm=False)
    for output in (whole.outputs[0], last.outputs[0]):
        assert (output.text, output.finish_reason, len(output.logprobs)) == ("ababab", "stop", needed)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with LLM(folder_for("grouped", tmp_path_factory.mktemp("model")), async_scheduling=True, **OPTIONS) as loaded:
        yield loaded


class Served:
    """Requests as a server sends them."""

    def __init__(self, llm):
        self.llm, self.tokens, self.ends = llm, defaultdict(list), {}

    def add(self, params):
        requests = [
            choice.request for choice in self.llm._frontend.generation(GenerationRequest(["a"], params)).choices
        ]
        for request in requests:
            self.llm._core.add(request)
        return [request.id for request in requests]

    def run_until(self, condition):
        while not condition():
            for update in self.llm._core.step():
                self.tokens[update.id] += update.token_ids
                if update.finish_reason:
                    self.ends[update.id] = update.error or update.finish_reason

    def drain(self):
        self.run_until(lambda: not self.llm._core.has_work)


def slow_down(monkeypatch, delay):
    """`delay` runs before each mask that allows a Z."""
    fill_mask = Matcher.fill_mask

    def slowed(matcher, row):
        fill_mask(matcher, row)
        if matcher.accept(slowed.token):
            matcher.rollback(1)
            delay()

    monkeypatch.setattr(Matcher, "fill_mask", slowed)
    return slowed


def test_a_mask_that_does_not_come_holds_up_only_its_own_request(llm, monkeypatch):
    served, gate = Served(llm), threading.Event()
    slow_down(monkeypatch, lambda: gate.wait(60)).token = llm.get_tokenizer().encode("Z")[-1]
    try:
        slow, (aborted,) = served.add(matching("Z{5}", n=5)), served.add(matching("Z{6}"))
        others = served.add(matching("[a-c]{9}")) + served.add(SamplingParams(max_tokens=9, ignore_eos=True))
        served.run_until(lambda: served.ends.keys() >= set(others) and len(llm._core.replicas[0].scheduler.held) == 6)
        assert served.tokens.keys() == set(others)
        llm._core.abort(aborted)
    finally:
        gate.set()
    served.drain()
    assert [llm.get_tokenizer().decode(served.tokens[id][:-1]) for id in slow] == ["ZZZZZ"] * 5
    assert aborted not in served.tokens and llm._core.stats().cache_usage == 0


def test_a_request_past_its_budget_fails_alone(llm, monkeypatch):
    served, clock = Served(llm), threading.local()

    def burn():
        clock.seconds = getattr(clock, "seconds", 0) + 0.6

    slow_down(monkeypatch, burn).token = llm.get_tokenizer().encode("Z")[-1]
    monkeypatch.setattr(masks.time, "thread_time", lambda: getattr(clock, "seconds", 0))
    (slow,), (bearable,), (other,) = (served.add(matching(regex)) for regex in ("Z{20}", "Z{3}a{9}Z", "[a-c]{9}"))
    served.drain()
    assert "too slow to enforce: a request's masks may take 0.1 s a token, and 2 s more" in served.ends[slow]
    assert len(served.tokens[slow]) == 5 and served.ends[bearable] == served.ends[other] == "stop"


def test_an_exception_in_a_mask_fails_its_request_alone(llm, monkeypatch, caplog):
    served = Served(llm)
    slow_down(monkeypatch, lambda: 1 / 0).token = llm.get_tokenizer().encode("Z")[-1]
    (broken,), (other,) = served.add(matching("aZ")), served.add(matching("[a-c]{9}"))
    served.drain()
    assert "could not be enforced" in served.ends[broken] and served.ends[other] == "stop"
    assert "ZeroDivisionError" in caplog.text


def test_a_grammar_is_compiled_once_and_remembered(llm, monkeypatch):
    compiled, compile = [], GrammarCompiler.compile
    monkeypatch.setattr(GrammarCompiler, "compile", lambda *both: compiled.append(both[1]) or compile(*both))
    monkeypatch.setattr(grammars, "REMEMBERED", 2)
    for regex, total in [("[d-f]{4}", 1), ("g{4}", 2), ("[d-f]{4}", 2), ("h{4}", 3), ("[d-f]{4}", 3), ("g{4}", 4)]:
        results = llm.generate(["a", "b"], matching(regex, n=6), use_tqdm=False)
        assert len(compiled) == total
        assert {len(output.text) for result in results for output in result.outputs} == {4}


def test_a_grammar_whose_lexer_one_request_exhausted_serves_the_next(llm, monkeypatch):
    monkeypatch.setattr(matcher_module, "parser_limits", lambda: LLParserLimits(max_lexer_states=60))
    with pytest.raises(ValueError, match="grammar"):
        llm.generate("a", matching("x{200}", max_tokens=100), use_tqdm=False)
    assert llm.generate("a", matching("x{200}", max_tokens=2), use_tqdm=False)[0].outputs[0].text == "xx"
