"""The variables that a request gives the template, with each family's switches for thinking made to agree."""

from typing import Any

from latentserve.errors import RequestError
from latentserve.text.json_input import clean_json

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_RESERVED_VARIABLES = {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"}
_KEEP_REASONING = {"clear_thinking": False, "drop_thinking": False, "preserve_thinking": True}  # GLM, DeepSeek, Kimi


def with_defaults(variables: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A request's switch overrules the server's default for that thing under any of its names."""
    for names in (_KEEP_REASONING.keys(), {"reasoning_effort", "thinking_effort"}):
        if variables.keys() & names:
            defaults = {key: value for key, value in defaults.items() if key not in names}
    return defaults | with_all_switches(variables)


def check_effort(variables: dict[str, Any], takes_numbers: bool) -> None:
    effort = variables.get("reasoning_effort")
    if effort not in (None, *_EFFORTS) and not (takes_numbers and type(effort) is int and 1 <= effort <= 100):
        numbers = ", or a whole number from 1 to 100" if takes_numbers else ""
        raise RequestError(f"'reasoning_effort' must be one of {', '.join(_EFFORTS)}{numbers}.", "reasoning_effort")


def checked_variables(given: Any) -> dict[str, Any]:
    param = "chat_template_kwargs"
    given = clean_json(given or {}, param)
    if not isinstance(given, dict) or given.keys() & _RESERVED_VARIABLES:
        raise RequestError(f"'{param}' must be an object without {', '.join(sorted(_RESERVED_VARIABLES))}.", param)
    return {key: value for key, value in given.items() if value is not None}


def with_all_switches(variables: dict[str, Any]) -> dict[str, Any]:
    """Each family has its own switch for thinking, and for keeping old reasoning. Any one of them sets them all."""
    if (thinks := _thinking_switch(variables)) is not None:
        mode = "thinking" if thinks else "chat"
        variables = {"thinking": thinks, "enable_thinking": thinks, "thinking_mode": mode} | variables
    if any(variables.get(key) is value for key, value in _KEEP_REASONING.items()):
        return _KEEP_REASONING | variables
    return variables


def _thinking_switch(variables: dict[str, Any]) -> bool | None:
    """None leaves it to the model's default."""
    effort, mode = variables.get("reasoning_effort"), variables.get("thinking_mode")
    if mode not in (None, "thinking", "chat"):
        raise RequestError('\'thinking_mode\' must be "thinking" or "chat".', "chat_template_kwargs")
    if mode is not None:
        return mode == "thinking"
    for key in ("thinking", "enable_thinking"):
        if key in variables:
            if variables[key] not in (True, False):
                raise RequestError(f"'{key}' must be true or false.", "chat_template_kwargs")
            return bool(variables[key])
    return None if effort is None else effort != "none"
