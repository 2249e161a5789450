"""Each family's wire format for tool calls, described once for writing, constraining and reading it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from latentserve.text.tokenizer.markers import CLOSE, DSML, ELEMENTS, OPEN, SEP
from latentserve.text.tools.base import JsonFormat, ToolFormat
from latentserve.text.tools.tagged import DsmlFormat, GlmFormat, LingFormat
from latentserve.text.tools.xtml import XtmlFormat


def _dsml(section: str, other: str, space: str = "") -> DsmlFormat:
    return DsmlFormat(
        lead="\n\n",
        section_begin=f"<{DSML}{space}{section}>",
        pad="\n",
        between="\n",
        section_end=f"</{DSML}{space}{section}>",
        other_sections=((f"<{DSML}{other}>", f"</{DSML}{other}>"),),
        call_begin=f"<{DSML}{space}invoke",
        before_name=' name="',
        after_name='">\n',
        call_end=f"</{DSML}{space}invoke>",
        key_begin=f'<{DSML}{space}parameter name="',
        key_end='" string="',
        value_end=f"</{DSML}{space}parameter>",
        after_value="\n",
    )


_DEEPSEEK_MARKERS: dict[str, Any] = {
    "section_begin": "<｜tool▁calls▁begin｜>",
    "section_end": "<｜tool▁calls▁end｜>",
    "call_begin": "<｜tool▁call▁begin｜>",
    "call_end": "<｜tool▁call▁end｜>",
    "inner_markers": ("<｜tool▁sep｜>",),
}
DEEPSEEK_V3 = JsonFormat(
    **_DEEPSEEK_MARKERS,
    between="\n",
    before_name="function<｜tool▁sep｜>",
    after_name="\n```json\n",
    before_end="\n```",
)
DEEPSEEK_V31 = JsonFormat(**_DEEPSEEK_MARKERS, after_name="<｜tool▁sep｜>")
DEEPSEEK_V32 = _dsml("function_calls", "tool_calls")
DEEPSEEK_V4 = _dsml("tool_calls", "function_calls")
DEEPSEEK_V41 = _dsml("calls", "tool_calls", space=" ")
KIMI = JsonFormat(
    section_begin="<|tool_calls_section_begin|>",
    section_end="<|tool_calls_section_end|>",
    call_begin="<|tool_call_begin|>",
    before_name="functions.",
    numbered=True,
    after_name="<|tool_call_argument_begin|>",
    call_end="<|tool_call_end|>",
    inner_markers=("<|tool_call_argument_begin|>",),
)
KIMI_K3 = XtmlFormat(
    channels=ELEMENTS,
    section_begin=f"{OPEN}tools{SEP}",
    section_end=f"{CLOSE}tools{SEP}",
    call_begin=f"{OPEN}call",
    before_name=' tool="',
    after_name='" index="',
    call_end=f"{CLOSE}call{SEP}",
    key_begin=f'{OPEN}argument key="',
    key_end='" type="',
    value_end=f"{CLOSE}argument{SEP}",
)
GLM = GlmFormat(
    call_begin="<tool_call>",
    call_end="</tool_call>",
    key_begin="<arg_key>",
    key_end="</arg_key>",
    value_end="</arg_value>",
    inner_markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
LING = replace(LingFormat(**vars(GLM)), between="\n", after_name="\n", after_value="\n")
# Also for the models that have no format of their own.
HERMES = JsonFormat(
    between="\n",
    call_begin="<tool_call>",
    before_name='\n{"name": "',
    after_name='", "arguments": ',
    before_end="}\n",
    call_end="</tool_call>",
)
# By vLLM's names for its parsers.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
    "deepseek_v32": DEEPSEEK_V32,
    "deepseek_v4": DEEPSEEK_V4,
    "deepseek_v41": DEEPSEEK_V41,
    "glm45": GLM,
    "glm47": GLM,
    "hermes": HERMES,
    "kimi_k2": KIMI,
    "kimi_k3": KIMI_K3,
    "ling3": LING,
}


def detect_tool_format(template: str, vocabulary: Mapping[str, int]) -> ToolFormat:
    """By the markers that the template writes, or else by those that the vocabulary holds."""
    if DEEPSEEK_V3.opener in template and "```json" not in template:
        return DEEPSEEK_V31
    signs = {
        f"{DSML}function_calls": DEEPSEEK_V32,
        f"{DSML}tool_calls": DEEPSEEK_V4,
        f"{DSML} calls": DEEPSEEK_V41,
        OPEN: KIMI_K3,
        DEEPSEEK_V3.opener: DEEPSEEK_V3,
        KIMI.opener: KIMI,
        "<role>OBSERVATION</role>": LING,
        GLM.key_begin: GLM,
        HERMES.opener: HERMES,
    }
    return next((form for source in (template, vocabulary) for sign, form in signs.items() if sign in source), HERMES)
