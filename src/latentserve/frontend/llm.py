"""Offline generation, with the engine core in this process."""

import itertools
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from tqdm import tqdm

from latentserve.checkpoint.files import pin_revisions
from latentserve.engine.interpreter import rare_collections
from latentserve.errors import EngineError, RequestError
from latentserve.frontend.generation import Generation, GenerationRequest
from latentserve.frontend.inputs import Frontend, ModelText
from latentserve.frontend.keywords import check_unused, sort_keywords
from latentserve.frontend.outputs import OutputStream, RequestOutput
from latentserve.frontend.prompts import PromptSource, read_prompt
from latentserve.frontend.tokenizer_view import TokenizerView
from latentserve.options import DEFAULT_MODEL
from latentserve.sampling_params import SamplingParams

Conversation = list[dict[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model. The keyword arguments are those of `EngineOptions` and `TextOptions`."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        engine_options, text_options = sort_keywords({"model": model, **options})
        engine_options = pin_revisions(engine_options)
        text = ModelText(engine_options, text_options)
        from latentserve.engine.core import start_core  # torch, once the cheap checks have passed

        self._core = start_core(engine_options)
        self._close = weakref.finalize(self, self._core.close)
        self._frontend = Frontend(text, self._core.info, engine_options)
        self._request_ids = itertools.count()
        self._lock = threading.RLock()

    @classmethod
    def from_engine_args(cls, engine_args: Any) -> Self:
        return cls(**vars(engine_args))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the weights and the cache, and ends any worker process."""
        with self._lock:
            self._close()

    def generate(
        self,
        prompts: PromptSource | Sequence[PromptSource],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
        **unused: Any,
    ) -> list[RequestOutput]:
        """One result a prompt, in order. If any prompt or parameter is bad, nothing runs."""
        check_unused(unused)
        alone = isinstance(prompts, str | dict) or not hasattr(prompts, "__iter__")
        sources: list[Any] = [prompts] if alone else list(prompts)
        if sources and isinstance(sources[0], int):
            sources = [sources]
        return self._run(
            [[read_prompt(self._frontend, source)] for source in sources], sampling_params, use_tqdm, priority
        )

    def chat(
        self,
        messages: Conversation | list[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        **unused: Any,
    ) -> list[RequestOutput]:
        """One result a conversation. Each output has the model's raw text, and its reasoning, content and calls."""
        from latentserve.text.chat.prompt import ChatRequest

        check_unused(unused)
        batched = isinstance(messages, list) and messages and isinstance(messages[0], list)
        conversations: list[Any] = messages if batched else [messages]
        shared = ChatRequest(
            messages=None,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
            chat_template=chat_template,
        )
        return self._run([replace(shared, messages=each) for each in conversations], sampling_params, use_tqdm)

    def get_tokenizer(self) -> TokenizerView:
        return TokenizerView(self._frontend.text)

    def get_default_sampling_params(self) -> SamplingParams:
        """With the values of the model's generation_config.json."""
        return SamplingParams(**self._frontend.text.sampling_defaults)

    def reset_prefix_cache(self) -> bool:
        with self._open_engine():
            self._core.reset_prefix_cache()
        return True

    def _params_for(self, count: int, given: Params) -> list[SamplingParams]:
        given = self.get_default_sampling_params() if given is None else given
        params = list(given) if isinstance(given, list | tuple) else [given] * count
        checked = [each for each in params if isinstance(each, SamplingParams)]
        if len(checked) != len(params) or len(params) != count:
            raise RequestError(f"sampling_params must be one SamplingParams, or one for each of the {count} prompts.")
        return checked

    def _run(
        self, sources: list[Any], sampling_params: Params, use_tqdm: bool, priorities: Sequence[int] | None = None
    ) -> list[RequestOutput]:
        priorities = [0] * len(sources) if priorities is None else priorities
        if not isinstance(priorities, list | tuple) or len(priorities) != len(sources):
            raise RequestError(f"priority must be a list with an integer for each of the {len(sources)} prompts.")
        requests = zip(sources, self._params_for(len(sources), sampling_params), priorities, strict=True)
        generations = [
            self._frontend.generation(GenerationRequest(source, params, priority=priority, interactive=False))
            for source, params, priority in requests
        ]
        running = {choice.request.id: (each, i) for each in generations for i, choice in enumerate(each.choices)}
        with (
            self._open_engine(),
            rare_collections(),
            _held_interrupt() as raise_interrupt,
            tqdm(total=len(running), desc="Generating", unit="sequence", disable=not use_tqdm) as progress,
        ):
            try:
                for generation, index in running.values():
                    self._core.add(generation.choices[index].request)
                while running:
                    raise_interrupt()
                    if finished := self._step(running):
                        progress.update(finished)
            finally:
                self._abandon(running)
        return [OutputStream(str(next(self._request_ids)), generation).read() for generation in generations]

    def _step(self, running: dict[int, tuple[Generation, int]]) -> int:
        """Returns how many choices finished."""
        before = len(running)
        try:
            updates = self._core.step()
        except BaseException:
            self._close()  # half a step leaves a cache that cannot be trusted
            raise
        for update in updates:
            if update.id in running:
                generation, index = running[update.id]
                if generation.advance(index, update):
                    del running[update.id]
                    if update.finish_reason is None:
                        self._core.abort(update.id)
        return before - len(running)

    def _abandon(self, running: dict[int, tuple[Generation, int]]) -> None:
        """Leaves the core idle, with no step in flight."""
        if self._close.alive:
            for sequence_id in running:
                self._core.abort(sequence_id)
            while self._core.has_work:
                self._step({})

    @contextmanager
    def _open_engine(self) -> Iterator[None]:
        with self._lock:
            if not self._close.alive:
                raise EngineError("This LLM is closed. Make a new one.")
            yield


@contextmanager
def _held_interrupt() -> Iterator[Callable[[], None]]:
    """Holds Ctrl-C back until the function that this yields is called, between steps. A second one strikes at once."""
    pressed = False

    def on_interrupt(*_: object) -> None:
        nonlocal pressed
        raise_interrupt()
        pressed = True

    def raise_interrupt() -> None:
        if pressed:
            raise KeyboardInterrupt

    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield raise_interrupt
        return
    signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield raise_interrupt
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    raise_interrupt()
