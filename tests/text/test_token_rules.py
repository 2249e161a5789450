import numpy as np
import pytest
from llguidance import LLParserLimits

from latentserve.frontend.generation import Prompt
from latentserve.frontend.restrictions import restrictions
from latentserve.sampling_params import SamplingParams, StructuredOutputsParams
from latentserve.text.chat.constraints import structured_grammar
from latentserve.text.grammar import matcher as matcher_module
from latentserve.text.grammar.constraint import Constraint
from latentserve.text.grammar.matcher import GrammarCompiler
from tests.text.calls import allowed
from tests.text.families import compiler, prepare, tool


def options(matcher, size):
    return np.flatnonzero(allowed(matcher, size)).tolist()


def with_budget(prompt, tokenizer, budget):
    return restrictions(Prompt(prompt.token_ids, chat=prompt), SamplingParams(thinking_token_budget=budget), tokenizer)


def thinking_on_and_on(prompt, budget, grammars, tokenizer, wish):
    """What a model writes that follows its wish wherever it has a choice."""
    matcher, written = grammars.compile(with_budget(prompt, tokenizer, budget)), []
    for token in tokenizer.encode(wish):
        while len(choices := options(matcher, grammars.vocab_size)) == 1:
            written += choices
            assert matcher.accept(choices[0])
        twin = matcher.copy()
        assert token in choices and matcher.accept(token)
        matcher.rollback(1)
        assert options(matcher, grammars.vocab_size) == options(twin, grammars.vocab_size) == choices
        assert matcher.accept(token)
        written.append(token)
    return tokenizer.decode(written)


@pytest.mark.parametrize("as_tokens", [True, False])
@pytest.mark.parametrize("tools", [None, [tool("f")]])
@pytest.mark.parametrize(
    ("budget", "wish", "written"),
    [(0, "#$", "</think>#$"), (3, "#$%&#$", "#$%</think>&#$"), (2, "#天$", "#天</think>$")],
)
def test_reasoning_is_closed_at_its_budget(as_tokens, tools, budget, wish, written):
    prompt = prepare("glm", None, as_tokens, tools=tools)
    assert thinking_on_and_on(prompt, budget, *compiler("glm", as_tokens), wish) == written


@pytest.mark.parametrize(
    ("family", "wish", "written"),
    [
        ("glm", "#</think>$%&#", None),
        ("glm", "#<tool_call>f</tool_call>$%&#", None),
        ("v3", "#$%&#", None),
        ("v3", "<think>#$%&#", "<think>#$%</think>&#"),
    ],
)
def test_a_budget_counts_only_reasoning(family, wish, written):
    prompt = prepare(family, tools=[tool("f")])
    assert thinking_on_and_on(prompt, 3, *compiler(family), wish) == (written or wish)
    assert with_budget(prepare("glm", reasoning_effort="none"), compiler("glm")[1], 3) is None


def test_allowed_token_ids_and_bad_words():
    constraint = Constraint(
        allowed_token_ids=(1, 2, 3, 40), bad_words=((3,), (1, 2), (2, 2, 40), (40, 1), (40, 2), (40, 40))
    )
    matcher = GrammarCompiler(None, 41, [0]).compile(constraint.encode())
    for token, expected in [(1, [1, 2, 40]), (1, [1, 40]), (2, [1, 40]), (2, [1, 2, 40]), (40, [1, 2])]:
        assert options(matcher, 41) == expected and matcher.accept(token) and not matcher.finished
    assert matcher.error is None and options(matcher, 41) and "No token is left" in matcher.error
    matcher.rollback(1)  # a draft that leads nowhere harms nobody
    assert matcher.error is None


def test_copies_of_a_users_own_rules_share_nothing(monkeypatch):
    """So that a slow mask holds no lock that the step loop needs. A shared lexer would show by its error."""
    monkeypatch.setattr(matcher_module, "parser_limits", lambda: LLParserLimits(max_lexer_states=60))
    grammars, tokenizer = compiler()
    params, (letter,) = StructuredOutputsParams(grammar="start: /x{1,200}/"), tokenizer.encode("x")
    compiled = grammars.compile(structured_grammar(params, {}).encode())
    long, short = compiled.copy(), compiled.copy()
    assert not all(options(long, grammars.vocab_size) and long.accept(letter) for _ in range(100))
    assert options(short, grammars.vocab_size) == [letter] and short.accept(letter) and not short.error
