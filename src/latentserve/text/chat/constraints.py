"""From a request to the grammar that its output must follow. `grammar` enforces it."""

from collections.abc import Mapping
from typing import Any

from latentserve.errors import RequestError
from latentserve.sampling_params import StructuredOutputsParams
from latentserve.text.chat.reply import ReplyShape
from latentserve.text.grammar.lark import GrammarWriter, either, quoted, regex
from latentserve.text.grammar.limits import MAX_REGEX_CHARACTERS, check_lark_size, check_limit
from latentserve.text.json_input import check_json, parse_json
from latentserve.text.tokenizer.markers import END_THINK, THINK

_PARAM = "structured_outputs"


def structured_grammar(params: StructuredOutputsParams) -> str:
    """For a completion, which has no reasoning and no calls."""
    writer = GrammarWriter({}, _PARAM)
    return writer.finish(_structured(writer, params))


def reply_grammar(shape: ReplyShape, params: StructuredOutputsParams | None, marker_tokens: Mapping[str, int]) -> str:
    """For a chat reply: any reasoning, then the answer."""
    form, choice = shape.tool_format, shape.tool_choice
    writer = GrammarWriter(marker_tokens, "tools" if choice.tools else _PARAM)
    if params is not None and choice.tools:
        structured_grammar(params)  # so that its faults are not laid on the tools
    answers = []
    if choice.mode != "required":
        answers.append(writer.text_without(form.opener) if params is None else _structured(writer, params))
    if choice.mode != "none":
        if choice.mode == "auto" and params is None:
            opening = writer.text_until(form.opener)
        else:
            opening = f"{writer.optional(form.lead)} {writer.literal(form.opener)}"
        answers.append(f"{opening} {form.grammar(writer, choice.tools.values(), choice.parallel)}")
    reasoning = ""
    if shape.reasoning == "open":
        reasoning = writer.text_until(END_THINK)
    elif shape.reasoning == "optional":
        reasoning = f"({writer.literal(THINK)} {writer.text_until(END_THINK)})?"
    return writer.finish(f"{reasoning} {either(answers)}")


def _structured(writer: GrammarWriter, params: StructuredOutputsParams) -> str:
    params.check()
    kind, value = next((kind, value) for kind, value in vars(params).items() if value not in (None, False))
    param = f"{_PARAM}.{kind}"
    check_json(value, param)
    if kind == "json_object":
        return writer.json({"type": "object"})
    if kind == "json":
        return writer.json(_schema(value, param))
    if kind == "choice":
        return writer.lark(f"start: CHOICE\nCHOICE: {either(map(quoted, value))}")
    if kind == "regex":
        check_limit(len(value), MAX_REGEX_CHARACTERS, "its length", param)
        return writer.lark(f"start: {regex(value) if value else quoted(value)}")
    check_lark_size(value, param)
    return writer.lark(_as_lark(value, param))


def _schema(value: Any, param: str) -> dict[str, Any]:
    schema = parse_json(value, param) if isinstance(value, str) else value
    if not isinstance(schema, dict):
        raise RequestError(f"'{param}' must be a JSON schema: an object, or a string that holds one.", param)
    return schema


def _as_lark(source: str, param: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

    if is_lark_syntax(source.replace("::=", "=")) or "::=" not in source:
        return source
    try:
        return gbnf_to_lark(source)
    except Exception as error:  # the converter raises bare exceptions too
        raise RequestError(f"'{param}' is not valid GBNF: {str(error)[:300]}.", param) from None
