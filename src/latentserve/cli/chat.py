"""`latentserve chat`."""

import argparse
import asyncio
import re
import sys
import time
from contextlib import suppress
from typing import Any

from latentserve.checkpoint.files import pin_revisions
from latentserve.cli import flags
from latentserve.engine.process import EngineProcess
from latentserve.errors import RequestError
from latentserve.frontend.client import AsyncEngine
from latentserve.frontend.events import Event, Reasoning, Text
from latentserve.frontend.generation import GenerationRequest, reply_events
from latentserve.frontend.inputs import Frontend, ModelText
from latentserve.sampling_params import SamplingParams
from latentserve.text.chat.prompt import ChatRequest

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's output must not drive the terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system-prompt", metavar="TEXT", help="the conversation's first message")
    parser.add_argument("--temperature", type=float, metavar="X", help="0 is greedy (default: the model's, or 1)")
    parser.add_argument("--max-tokens", type=flags.integer, metavar="N", help="the longest reply")
    flags.add_text_arguments(parser)
    flags.add_engine_arguments(parser)


def run(args: argparse.Namespace) -> None:
    options = pin_revisions(flags.engine_options(args, max_num_seqs=1))
    text = ModelText(options, flags.text_options(args))
    text.need_tokenizer("latentserve chat")
    chosen = {name: value for name in ("temperature", "max_tokens") if (value := getattr(args, name)) is not None}
    values: dict[str, Any] = {"max_tokens": None, **text.sampling_defaults, **chosen}
    params = SamplingParams(**values)
    opening = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    with EngineProcess(options) as process, asyncio.Runner() as runner:
        frontend, engine = Frontend(text, process.wait_until_ready(), options), AsyncEngine(process)
        runner.run(engine.connection.connect())
        try:
            _converse(runner, _Conversation(frontend, engine, params, opening))
        finally:
            engine.connection.close()


class _Conversation:
    def __init__(
        self, frontend: Frontend, engine: AsyncEngine, params: SamplingParams, opening: list[dict[str, Any]]
    ) -> None:
        self._frontend, self._engine, self._params, self._opening = frontend, engine, params, opening
        self._turns: list[dict[str, Any]] = []

    def clear(self) -> None:
        self._turns = []

    async def answer(self, question: str) -> None:
        turn = {"role": "user", "content": question}
        conversation = ChatRequest(messages=[*self._opening, *self._turns, turn])
        generation = self._frontend.generation(GenerationRequest(conversation, self._params, stream=True))
        parser, printer, began = generation.choices[0].parser, _Printer(), time.monotonic()
        assert parser is not None
        self._engine.submit(generation)
        try:
            while await generation.wait():
                printer.show(generation.read())
        finally:  # also after Ctrl-C, which keeps the reply so far
            self._engine.abort(generation)
            parser.finish()
            printer.show(reply_events(0, parser.read()))
            print(flush=True)
            if content := parser.message().content:
                self._turns += [turn, {"role": "assistant", "content": content}]
        count = len(generation.choices[0].token_ids)
        print(f"[{count} tokens, {count / (time.monotonic() - began):.1f} tokens/s]", file=sys.stderr)


class _Printer:
    """Reasoning goes to stderr, so that a pipe gets the replies alone."""

    def __init__(self) -> None:
        self._reasoning = False

    def show(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Reasoning):
                self._reasoning = True
                text = _CONTROL_CHARACTERS.sub("", event.text)
                print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True)
            elif isinstance(event, Text):
                if self._reasoning:
                    self._reasoning = False
                    print(file=sys.stderr, flush=True)
                print(_CONTROL_CHARACTERS.sub("", event.text), end="", flush=True)


def _converse(runner: asyncio.Runner, conversation: _Conversation) -> None:
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing and history)
        print("Ctrl-C stops a reply, /clear starts again, and Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return
        if line == "/clear":
            conversation.clear()
        elif line:
            try:
                runner.run(conversation.answer(line))
            except KeyboardInterrupt:
                if not interactive:
                    raise
            except RequestError as error:
                if not interactive:
                    raise
                print(f"{error} /clear starts again.", file=sys.stderr)
