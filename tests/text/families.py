"""Small model folders with each family's markers, and templates that behave as each family's does."""

import json
import tempfile
from functools import cache
from pathlib import Path

import tokenizers

from latentserve.text.chat.prompt import Chat, ChatRequest
from latentserve.text.grammar.matcher import GrammarCompiler
from latentserve.text.tokenizer.markers import ELEMENT_MARKERS, REPLY_MARKERS
from latentserve.text.tokenizer.vocabulary import load_tokenizer

# Pairs that BPE merges. They make words of JSON and of tool calls, and tokens that straddle their boundaries.
MERGES = """
Ġ+" "+: a+r e+Ġ i+n ,+Ġ" c+t i+s l+l o+n u+n Ġ+< ":+Ġ P+ar `+` a+m e+r f+un i+t i+on t+h t+r Ġ+2 Ġ+in ct+ion is+Ġ
er+Ġin fun+ction "+c "+,Ġ" ,+Ġ2 /+Ġ< 1+,Ġ2 3+Ġ >+Ċ >+Ġ" T+h [+1,Ġ2 ]+,Ġ" _+c _+v `+j a+l a+y a+ct a+ll a+th d+ay e+t
e+x e+} e+ath g+Ġ g+_v h+Ã k+eĠ k+Ġ2 l+_c n+u n+am o+o o+keĠ p+ar s+Ġ s+on s+":Ġ s+tr t+oo u+eĠ u+e} v+okeĠ w+eath
y+": {+"c
"""
SPARE_IDS = 5  # the model's vocabulary is larger than the tokenizer's
SPECIAL = ["<|im_start|>", "<|im_end|>", "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"]
UNFLAGGED = ["<｜User｜>", "<｜Assistant｜>"]

CHATML = """{% for m in messages %}
<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}"""


def _template(call, around="{}", tools="", cue="", shows_calls="m.tool_calls"):
    calls = around.format("{% for c in m.tool_calls %}" + call + "{% endfor %}")
    return (
        tools + "{% for m in messages %}<|im_start|>{{ m.role }}"
        "{% if m.role == 'tool' %}({{ m.tool_call_id }}){% endif %}:{{ m.content }}"
        "{% if " + shows_calls + " %}" + calls + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:" + cue + "{% endif %}"
    )


_TOOLS = "{% if tools %}<|im_start|>tools:{{ tools | tojson }}<|im_end|>{% endif %}"
_DEEPSEEK = "<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>"
# By name: the model type and the template.
FAMILIES = {
    "v3": (
        "deepseek_v3",
        _template(
            "{{ '<｜tool▁call▁begin｜>function<｜tool▁sep｜>' + c.function.name + '\n```json\n'"
            " + c.function.arguments + '\n```<｜tool▁call▁end｜>' }}",
            _DEEPSEEK,
            shows_calls="m.content is none",
        ),
    ),
    "v3.1": (
        "deepseek_v3",
        _template(
            "{{ '<｜tool▁call▁begin｜>' + c.function.name + '<｜tool▁sep｜>' + c.function.arguments"
            " + '<｜tool▁call▁end｜>' }}",
            _DEEPSEEK,
            cue="{{ '<think>' if thinking else '</think>' }}",
        ),
    ),
    "v3.2": ("deepseek_v32", None),
    "v4": ("deepseek_v4", None),
    "kimi": (
        "kimi_k2",
        _template(
            "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}"
            "<|tool_call_end|>",
            "<|tool_calls_section_begin|>{}<|tool_calls_section_end|>",
            _TOOLS,
        ),
    ),
    "glm": (
        "glm4_moe_lite",
        _template(
            "<tool_call>{{ c.function.name }}{% for k, v in c.function.arguments.items() %}<arg_key>{{ k }}</arg_key>"
            "<arg_value>{{ v if v is string else v | tojson(ensure_ascii=False) }}</arg_value>{% endfor %}</tool_call>",
            tools=_TOOLS,
            cue="{{ '</think>' if enable_thinking is false else '<think>' }}",
        ),
    ),
    "plain": ("llama", CHATML),
    "v4.1": ("deepseek_v41", None),
    "k3": ("kimi_k3", None),
}
# Where a family's vocabulary has other markers than REPLY_MARKERS.
MARKERS = {
    "plain": ["<tool_call>", "</tool_call>"],
    "v4.1": [*REPLY_MARKERS, "<｜System｜>"],
    "k3": [*ELEMENT_MARKERS, "<|end_of_msg|>"],
}


@cache
def _vocabulary():
    """From JSON, which every version of tokenizers reads; their classes differ."""
    merges = [pair.split("+") for pair in MERGES.split()]
    pieces = [*map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)]), *map("".join, merges)]
    model = {"type": "BPE", "vocab": {piece: index for index, piece in enumerate(pieces)}, "merges": merges}
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    source = {"version": "1.0", "model": model, "pre_tokenizer": step, "decoder": step}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(source))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(UNFLAGGED)
    return tokenizer.to_str()


def write_folder(folder, template=CHATML, markers=REPLY_MARKERS, config=None, **tokenizer_config):
    tokenizer = tokenizers.Tokenizer.from_str(_vocabulary())
    tokenizer.add_special_tokens(list(markers))
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": SPECIAL[2], "eos_token": "<|im_end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | tokenizer_config))
    (folder / "config.json").write_text(json.dumps(config or {"model_type": "llama"}))
    return folder


@cache
def load(family, markers_are_tokens=True):
    """The family's chat format and tokenizer."""
    model_type, template = FAMILIES[family]
    markers = MARKERS.get(family, REPLY_MARKERS) if markers_are_tokens else ()
    with tempfile.TemporaryDirectory() as name:
        folder = write_folder(Path(name), template, markers, {"model_type": model_type})
        tokenizer = load_tokenizer(folder)
        return Chat(folder, tokenizer), tokenizer


@cache
def compiler(family="plain", markers_are_tokens=True):
    tokenizer = load(family, markers_are_tokens)[1]
    return GrammarCompiler(tokenizer, tokenizer.size + SPARE_IDS, [tokenizer.eos_id]), tokenizer


def prepare(family, messages=None, markers_are_tokens=True, **request):
    return load(family, markers_are_tokens)[0].prepare(ChatRequest(messages or [user("Hi")], **request))


def user(content):
    return {"role": "user", "content": content}


def tool(name, properties=None, required=(), **schema):
    parameters = {"type": "object", "properties": properties or {}, "required": list(required)} | schema
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def strict(definition):
    return definition | {"function": definition["function"] | {"strict": True}}


def call(name, arguments, id="call_abc"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
