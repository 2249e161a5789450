"""Ling's tool calls: GLM's tags, with line breaks that its instructions and its history place differently."""

import json
import random

import pytest

from latentserve.text.chat.prompt import Chat, ChatRequest
from latentserve.text.grammar.matcher import GrammarCompiler
from latentserve.text.tokenizer.vocabulary import load_tokenizer
from tests.text.calls import check_random_calls, say
from tests.text.families import FAMILIES, tool, user, write_folder

TOOLS = [tool("read", {"path": {"type": "string"}, "limit": {"type": "integer"}}), tool("stop")]
PATH = "<tool_call>read\n<arg_key>path</arg_key>\n<arg_value>1\n</arg_value>"
LIMIT = "<arg_key>limit</arg_key>\n<arg_value>2</arg_value>\n</tool_call>"
READ = ("read", {"path": "1\n", "limit": 2})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("ling"), FAMILIES["glm"][1] + "{# <role>OBSERVATION</role> #}")
    tokenizer = load_tokenizer(folder)
    return Chat(folder, tokenizer), GrammarCompiler(tokenizer, tokenizer.size, [tokenizer.eos_id]), tokenizer


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (PATH + LIMIT, [READ]),
        (PATH + "\n" + LIMIT, [READ]),
        ("<tool_call>stop\n\n</tool_call>\n" + PATH + LIMIT, [("stop", {}), READ]),
        ("<tool_call>stop\n</tool_call>", [("stop", {})]),
    ],
)
def test_calls_are_admitted_and_read_in_either_spacing(model, choice, text, calls):
    chat, *rest = model
    reply, refused = say(chat.prepare(ChatRequest([user("Hi")], TOOLS, choice)), *rest, ["So.</think>" + text])
    assert not refused and (reply.reasoning, reply.content) == ("So.", "")
    assert [(made.name, json.loads(made.arguments)) for made in reply.calls] == calls


@pytest.mark.parametrize("seed", range(5))
def test_random_calls_come_back_unchanged(model, seed):
    check_random_calls(*model, random.Random(seed))
