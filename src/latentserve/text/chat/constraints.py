"""From a request to the constraint that its output must follow. `grammar` enforces it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from latentserve.errors import RequestError
from latentserve.sampling_params import StructuredOutputsParams
from latentserve.text.chat.reply import ReplyShape
from latentserve.text.grammar.constraint import Constraint
from latentserve.text.grammar.json_rules import JsonRules
from latentserve.text.grammar.lark import GrammarWriter, compiles, either, quoted, regex
from latentserve.text.grammar.limits import MAX_REGEX_CHARACTERS, check_lark_size, check_limit
from latentserve.text.grammar.schema import Schema
from latentserve.text.grammar.structural_tag import StructuralTag
from latentserve.text.grammar.values import ANY_OBJECT
from latentserve.text.json_input import check_json, parse_json
from latentserve.text.tokenizer.markers import ELEMENTS, END_THINK, OPEN, SEP, THINK
from latentserve.text.tools.declarations import ToolChoice


def structured_grammar(params: StructuredOutputsParams, marker_tokens: Mapping[str, int]) -> Constraint:
    """For a completion, which has no reasoning and no calls."""
    writer = GrammarWriter(marker_tokens, params.source)
    return writer.finish(_structured(writer, params))


def reply_grammar(
    shape: ReplyShape, params: StructuredOutputsParams | None, marker_tokens: Mapping[str, int]
) -> tuple[Constraint, ToolChoice]:
    """For a chat reply, with the tools as it holds them: those that one grammar cannot take are held in part."""
    if params is not None and shape.tool_choice.tools:
        structured_grammar(params, marker_tokens)  # so that its faults are not laid on the tools
    while looser := shape.tool_choice.loosened():
        with suppress(RequestError):  # a strict tool's fault comes again below
            constraint = _reply(shape, None, marker_tokens)
            if compiles(constraint.grammar or ""):
                return constraint if params is None else _reply(shape, params, marker_tokens), shape.tool_choice
        shape = replace(shape, tool_choice=looser)
    return _reply(shape, params, marker_tokens), shape.tool_choice


def _reply(shape: ReplyShape, params: StructuredOutputsParams | None, marker_tokens: Mapping[str, int]) -> Constraint:
    """Any reasoning, then the answer."""
    form, choice = shape.tool_format, shape.tool_choice
    writer = GrammarWriter(marker_tokens, params.source if params and not choice.tools else "tools")
    if form.channels is ELEMENTS:
        return writer.finish(_elements(writer, shape, params))
    if params is None and choice.mode == "none":
        # Kept from an opener of one token, a model answers in words. Kept from the middle of one, it writes the
        # rest of the markup as content; so there it may write its call, which the parser drops.
        return writer.finish(writer.text()) if form.opener in marker_tokens else Constraint()
    in_text = params is None and choice.mode == "auto"
    calls = form.grammar(writer, choice, in_text, spelled=in_text and not shape.quotes_markup) if choice.tools else ""
    if in_text:  # reasoning is then text like any other
        text = writer.text(form.reserved)
        return writer.finish(f"{text} ({calls} {text})*" if choice.parallel else f"{text} {calls}?")
    answers = [_structured(writer, params)] if params and choice.mode != "required" else []
    answer = writer.rule(" | ".join([*answers, f"{writer.optional(form.lead)} {calls}"] if calls else answers))
    if shape.reasoning == "none":
        return writer.finish(answer)
    ends = [f"{quoted(END_THINK)} {answer}", *filter(None, [calls])]
    reasoned = f"{writer.text([END_THINK, *(form.reserved if calls else ())])} {either(ends)}"
    return writer.finish(reasoned if shape.reasoning == "open" else f"{writer.token(THINK)} {reasoned} | {answer}")


def _elements(writer: GrammarWriter, shape: ReplyShape, params: StructuredOutputsParams | None) -> str:
    """Kimi K3's reply: `think`, `response` and `tools`, in that order. The closing tags at its end may be left out."""
    form, choice, literal = shape.tool_format, shape.tool_choice, writer.literal
    is_free = params is None and choice.mode != "required"
    text, end = writer.text(form.reserved), writer.optional(ELEMENTS.end)
    closed = f"{writer.optional(ELEMENTS.end_answer)} {end}"
    calls = [f"{form.grammar(writer, choice, in_text=is_free, spelled=False)} {end}"] if choice.tools else []
    answers = [f"{text if is_free else ''} {writer.optional(ELEMENTS.end_answer)} {each}" for each in calls]
    if choice.mode != "required":
        answers.append(f"{_structured(writer, params) if params else text} {closed}")
    answer = writer.rule(either(answers))
    if shape.reasoning == "none":
        return answer
    rest = writer.rule(either([f"{literal(ELEMENTS.answer)} {answer}", *calls, *([end] if is_free else [])]))
    reasoned = f"{text} {writer.optional(ELEMENTS.end_think)} {rest}"
    if shape.reasoning == "open":
        return reasoned
    cue = writer.optional(f'{OPEN}message role="assistant"{SEP}')
    return f"{cue} ({literal(ELEMENTS.think)} {reasoned} | {rest})"


def _structured(writer: GrammarWriter, params: StructuredOutputsParams) -> str:
    params.check()
    kind, value = params.constraint
    param = f"{params.source}.{kind}" if params.source == "structured_outputs" else params.source
    check_json(value, param)
    # As OpenAI promises, so that a key for reasoning comes before the key for its result.
    rules = JsonRules(writer, in_order=True, compact=params.disable_any_whitespace)

    def leaf(kind: str, value: Any) -> str:
        if kind == "json":
            return rules.value(Schema(value, params.strict, f"'{param}'", params.source).values)
        if kind == "regex":
            check_limit(len(value), MAX_REGEX_CHARACTERS, "its length", param)
            return writer.lark(f"start: {regex(value) if value else quoted(value)}")
        check_lark_size(value, param)
        return writer.lark(_as_lark(value, param), may_be_slow=True)

    if kind == "json_object":
        return rules.value(ANY_OBJECT)
    if kind == "choice":
        return writer.terminal(either(map(quoted, value)))
    if kind == "structural_tag":
        return StructuralTag(writer, leaf, param).write(_object(value, param, "a structural tag"))
    return leaf(kind, _object(value, param, "a JSON schema") if kind == "json" else value)


def _object(value: Any, param: str, what: str) -> dict[str, Any]:
    parsed = parse_json(value, param) if isinstance(value, str) else value
    if not isinstance(parsed, dict):
        raise RequestError(f"'{param}' must be {what}: an object, or a string that holds one.", param)
    return parsed


def _as_lark(source: str, param: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

    if is_lark_syntax(source.replace("::=", "=")) or "::=" not in source:
        return source
    try:
        return gbnf_to_lark(source)
    except Exception as error:  # the converter raises bare exceptions too
        raise RequestError(f"'{param}' is not valid GBNF: {str(error)[:300]}.", param) from None
