"""Where V4.1's prompt differs from V4's."""

import pytest

from latentserve.errors import RequestError
from latentserve.server.openai.bodies import ChatBody
from tests.text.families import call, load, prepare, user

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
SYSTEM = {"role": "system", "content": "S"}
EFFORT = "<｜System｜>Reasoning Effort: {} (range 1-100, the higher the value, the more thorough the reasoning)\n\n"


def test_system_text_has_a_marker_which_the_effort_shares():
    talk, rest = [SYSTEM, user(["a", "b"]), SYSTEM], "<｜User｜>a\n\nb<｜System｜>S<｜Assistant｜>"
    assert prepare("v4.1", talk, reasoning_effort="none").text == f"{BOS}<｜System｜>S{rest}</think>"
    assert prepare("v4.1", talk[1:], reasoning_effort="none").text == f"{BOS}{rest}</think>"
    assert prepare("v4.1", talk).text == f"{BOS}{EFFORT.format(75)}S{rest}<think>"
    assert prepare("v4.1", talk[1:]).text == f"{BOS}{EFFORT.format(75)}{rest}<think>"


@pytest.mark.parametrize(("effort", "number"), [("low", 50), ("medium", 75), ("xhigh", 75), ("max", 100), (1, 1)])
def test_the_effort_is_a_number(effort, number):
    for request in ({"reasoning_effort": effort}, {"chat_template_kwargs": {"reasoning_effort": effort}}):
        assert prepare("v4.1", **request).text.startswith(BOS + EFFORT.format(number))


@pytest.mark.parametrize(("family", "effort"), [("v4.1", 0), ("v4.1", 101), ("v4.1", True), ("v4", 30), ("k3", 30)])
def test_other_efforts_are_refused(family, effort):
    with pytest.raises(RequestError, match="reasoning_effort"):
        prepare(family, reasoning_effort=effort)


def test_results_keep_the_turns_reasoning_and_a_question_or_a_system_message_drops_it():
    asked = {"role": "assistant", "reasoning": "Hm.", "tool_calls": [call("f", {})]}
    talk = [user("U"), asked, {"role": "tool", "content": "ok"}]
    assert "<think>Hm.</think>" in prepare("v4.1", talk).text
    assert all("Hm." not in prepare("v4.1", [*talk, last]).text for last in (user("V"), SYSTEM))


def test_typed_tags_are_text_but_in_a_reply_that_is_continued():
    think = load("v4.1")[1].added["<think>"]
    assert prepare("v4.1", [SYSTEM | {"content": "Use <think>."}, user("U")]).token_ids.count(think) == 1
    talk = [user("U"), {"role": "assistant", "content": "<think>Hm"}]
    prompt = prepare("v4.1", talk, add_generation_prompt=False, continue_final_message=True)
    assert prompt.text.endswith("<｜Assistant｜><think>Hm") and prompt.token_ids.count(think) == 1


def test_the_api_takes_a_number_as_the_effort_but_not_true():
    assert ChatBody(messages=[], reasoning_effort=30).conversation([]).reasoning_effort == 30
    with pytest.raises(ValueError, match="reasoning_effort"):
        ChatBody(messages=[], reasoning_effort=True)
