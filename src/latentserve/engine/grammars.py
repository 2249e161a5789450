"""Compiling grammars, off the step loop: each once, however many choices and requests bring it."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from latentserve.checkpoint.files import tokenizer_folder
from latentserve.errors import LatentserveError
from latentserve.options import EngineOptions
from latentserve.protocol.control import EngineInfo
from latentserve.protocol.request import CoreRequest, Update

if TYPE_CHECKING:
    from latentserve.text.grammar.matcher import GrammarCompiler, Matcher

# The grammars used last are remembered, up to this many, and this much source, which stands for their memory.
REMEMBERED, REMEMBERED_CHARACTERS = 128, 8 << 20


class Grammars:
    def __init__(self, info: EngineInfo, options: EngineOptions) -> None:
        self._info, self._options = info, options
        self._pool = ThreadPoolExecutor(4, thread_name_prefix="grammar")
        self._lock = threading.Lock()
        self._made: GrammarCompiler | None = None
        self._remembered: OrderedDict[str, Future[Matcher]] = OrderedDict()  # the least recently used first
        self._waiting: dict[Future[Matcher], dict[int, CoreRequest]] = {}
        self.compiling: dict[int, Future[Matcher]] = {}

    def warm_up(self) -> None:
        """Index the vocabulary now. Left to the first grammar, it holds the GIL, and so every request, for a second."""
        self._compiler().index_vocabulary()

    def add(self, request: CoreRequest) -> None:
        source, remembered = request.grammar or "", self._remembered
        future = remembered.pop(source, None)
        if (
            future is None
            or future.cancelled()
            or (future.done() and not future.exception() and future.result().spoiled)
        ):
            future = self._pool.submit(lambda: self._compiler().compile(source))
            while remembered and (
                len(remembered) >= REMEMBERED or sum(map(len, remembered)) + len(source) > REMEMBERED_CHARACTERS
            ):
                remembered.popitem(last=False)
        remembered[source] = self.compiling[request.id] = future
        self._waiting.setdefault(future, {})[request.id] = request

    def remove(self, id: int) -> None:
        if future := self.compiling.pop(id, None):
            del self._waiting[future][id]
            if not self._waiting[future]:
                del self._waiting[future]
                future.cancel()

    def collect(self) -> tuple[list[tuple[CoreRequest, "Matcher"]], list[Update]]:
        """The requests whose grammars are ready, each with a matcher to copy, and the errors of those that failed."""
        ready, failed = [], []
        for future in [future for future in self._waiting if future.done()]:
            for id, request in self._waiting.pop(future).items():
                del self.compiling[id]
                if isinstance(error := future.exception(), LatentserveError):
                    failed.append(Update(id, [], finish_reason="error", error=str(error)))
                else:
                    ready.append((request, future.result()))
        return ready, failed

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _compiler(self) -> "GrammarCompiler":
        from latentserve.text.generation_config import stop_ids
        from latentserve.text.grammar.matcher import GrammarCompiler
        from latentserve.text.tokenizer.vocabulary import load_tokenizer

        folder, size = Path(self._info.folder), self._info.vocab_size
        with self._lock:
            if self._made is None:
                bare = self._options.skip_tokenizer_init  # `allowed_token_ids` works even so
                tokenizer = None if bare else load_tokenizer(tokenizer_folder(self._options, folder))
                stops = [id for id in stop_ids(folder, tokenizer, self._options.hf_overrides) if id < size]
                self._made = GrammarCompiler(tokenizer, size, stops)
            return self._made
