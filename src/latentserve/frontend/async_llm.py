"""Streaming generation for asyncio programs, with the engine core in a process of its own."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

from latentserve.engine.process import EngineProcess
from latentserve.errors import EngineError, RequestError
from latentserve.frontend.client import AsyncEngine
from latentserve.frontend.generation import Generation, GenerationRequest
from latentserve.frontend.inputs import Frontend, ModelText
from latentserve.frontend.keywords import check_unused, sort_keywords
from latentserve.frontend.outputs import OutputStream, RequestOutput
from latentserve.frontend.prompts import PromptSource, read_prompt
from latentserve.frontend.request_log import RequestLog
from latentserve.frontend.tokenizer_view import TokenizerView
from latentserve.options import DEFAULT_MODEL
from latentserve.sampling_params import RequestOutputKind, SamplingParams


@dataclass(eq=False)
class _Call:
    """A call of `generate`, which can be aborted while its prompt is still being tokenised."""

    generation: Generation | None = None
    aborted: bool = False


class AsyncLLM:
    """A loaded model whose requests are batched together. It takes the options of `LLM`."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        engine_options, text_options = sort_keywords({"model": model, **options})
        with ExitStack() as stack:
            process = stack.enter_context(EngineProcess(engine_options))
            text = ModelText(process.options, text_options)
            self._frontend = Frontend(text, process.wait_until_ready(), engine_options)
            self._end_process = weakref.finalize(self, stack.pop_all().close)
        self._end_process.atexit = False  # threads have ended by then, and the process ends with its parent anyway
        self._engine = AsyncEngine(process, *([RequestLog()] if options.get("enable_log_requests") else []))
        self._calls: dict[str, set[_Call]] = {}  # by request id, which several may share
        self._loop: asyncio.AbstractEventLoop | None = None

    @classmethod
    def from_engine_args(cls, engine_args: Any, start_engine_loop: bool = True, usage_context: Any = None) -> Self:
        """The engine always runs, and reports its use to nobody, so the last two make no difference."""
        return cls(**vars(engine_args))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """Ends the engine process. Requests that still run raise a RuntimeError."""
        self._engine.connection.close()
        self._end_process()

    async def generate(
        self,
        prompt: PromptSource,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        priority: int = 0,
        **unused: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Results in the form of `sampling_params.output_kind`. Cancelling or closing this aborts the request."""
        check_unused(unused)
        if not isinstance(sampling_params, SamplingParams):
            raise RequestError("sampling_params must be a SamplingParams.", "sampling_params")
        await self.check_health()
        params, call = sampling_params.clone(), _Call()  # callers change theirs for the next request
        self._calls.setdefault(request_id, set()).add(call)
        try:
            generation = call.generation = await asyncio.to_thread(self._prepare, prompt, params, priority)
            generation.id, outputs = request_id, OutputStream(request_id, generation)
            if not call.aborted:
                self._engine.submit(generation)
            while not outputs.finished:
                try:
                    if not call.aborted:
                        await generation.wait()
                except RequestError:
                    if not call.aborted:
                        raise
                yield outputs.read(call.aborted)
        finally:
            self._abort(call)
            self._calls[request_id].remove(call)
            if not self._calls[request_id]:
                del self._calls[request_id]

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each ends with a last result whose finish reason is "abort". An id that is not running is passed over."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            for call in self._calls.get(name, ()):
                self._abort(call)

    async def reset_prefix_cache(self) -> bool:
        await self.check_health()
        await self._engine.connection.call("reset_prefix_cache")
        return True

    async def check_health(self) -> None:
        """Raises a RuntimeError if the engine has failed or been shut down."""
        if (loop := asyncio.get_running_loop()) is not self._loop:
            if self._calls:
                raise EngineError("This AsyncLLM has requests in another event loop. Use it from one loop at a time.")
            self._loop = loop
            await self._engine.connection.connect()
        self._engine.connection.check()

    def get_tokenizer(self) -> TokenizerView:
        return TokenizerView(self._frontend.text)

    @property
    def errored(self) -> bool:
        return self._engine.connection.failure is not None

    @property
    def is_running(self) -> bool:
        return self._end_process.alive and not self.errored

    def _prepare(self, prompt: PromptSource, params: SamplingParams, priority: int) -> Generation:
        streams = params.output_kind is not RequestOutputKind.FINAL_ONLY
        request = GenerationRequest([read_prompt(self._frontend, prompt)], params, streams, priority=priority)
        return self._frontend.generation(request)

    def _abort(self, call: _Call) -> None:
        call.aborted = True
        if call.generation is not None:
            self._engine.abort(call.generation)


AsyncLLMEngine = AsyncLLM  # the name that vLLM exports
