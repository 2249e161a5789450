"""The grammars of the running requests: compiled off the step loop, then consulted at every token."""

import threading
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from latentserve.checkpoint.files import tokenizer_folder
from latentserve.errors import LatentserveError
from latentserve.options import EngineOptions
from latentserve.protocol.control import EngineInfo
from latentserve.protocol.request import CoreRequest, Update
from latentserve.protocol.step import Masks
from latentserve.scheduler.scheduler import Step

if TYPE_CHECKING:
    from latentserve.text.grammar.matcher import GrammarCompiler, Matcher


class Grammars:
    def __init__(self, info: EngineInfo, options: EngineOptions) -> None:
        self._info, self._options = info, options
        self._pool = ThreadPoolExecutor(4, thread_name_prefix="grammar")
        self._lock = threading.Lock()
        self._made: GrammarCompiler | None = None
        self.compiling: dict[int, tuple[CoreRequest, Future[Matcher]]] = {}
        self._matchers: dict[int, Matcher] = {}

    def warm_up(self) -> None:
        """Index the vocabulary now. Left to the first grammar, it holds the GIL, and so every request, for a second."""
        self._compiler().index_vocabulary()

    def add(self, request: CoreRequest) -> None:
        self.compiling[request.id] = request, self._pool.submit(lambda: self._compiler().compile(request.grammar or ""))

    def remove(self, id: int) -> None:
        self._matchers.pop(id, None)
        if id in self.compiling:
            self.compiling.pop(id)[1].cancel()

    def collect(self, patience: float) -> tuple[list[CoreRequest], list[Update]]:
        """The requests whose grammars have become ready, and the errors of those that have failed."""
        wait([future for _, future in self.compiling.values()], patience, FIRST_COMPLETED)
        ready, failed = [], []
        for request, future in [entry for entry in self.compiling.values() if entry[1].done()]:
            del self.compiling[request.id]
            try:
                self._matchers[request.id] = future.result()
                ready.append(request)
            except LatentserveError as error:
                failed.append(Update(request.id, [], finish_reason="error", error=str(error)))
        return ready, failed

    def masks(self, step: Step) -> Masks:
        masks = {}
        for work, sequence in zip(step.plan.work, step.sequences, strict=True) if self._matchers else ():
            if work.samples and (matcher := self._matchers.get(sequence.request.id)):
                masks[work.slot] = self._masks_along(matcher, sequence.drafts_in(work))
        return masks

    def advance(self, updates: list[Update]) -> list[int]:
        """Move the grammars past the new tokens. Returns the ids of the requests with a grammar that have ended."""
        ended = []
        for update in updates if self._matchers else ():
            if matcher := self._matchers.get(update.id):
                self._follow(matcher, update)
                if update.finish_reason:
                    del self._matchers[update.id]
                    ended.append(update.id)
        return ended

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _follow(self, matcher: "Matcher", update: Update) -> None:
        """If the grammar cannot follow the new tokens, the update becomes an error."""
        refused = False
        for count, token in enumerate(update.token_ids[:-1] if update.finish_reason else update.token_ids, 1):
            # A finished grammar is reached only if the request ignores the model's stop ids.
            if matcher.finished or (refused := not matcher.accept(token)):
                update.token_ids = update.token_ids[:count]
                update.logprobs = update.logprobs and update.logprobs[:count]
                update.finish_reason = "stop"
                break
        if refused or matcher.error:  # after an error it allows only stop ids, which must not pass for a clean end
            update.finish_reason = "error"
            update.error = matcher.error or "The grammar could not be followed. Simplify it."

    def _masks_along(self, matcher: "Matcher", drafts: list[int]) -> bytes:
        """The mask now, and after each draft. One that the grammar refuses is never sampled, so later rows are moot."""
        masks = np.full((1 + len(drafts), -(-self._info.vocab_size // 32)), -1, np.int32)
        matcher.fill_mask(masks[0])
        taken = 0
        while taken < len(drafts) and matcher.accept(drafts[taken]):
            taken += 1
            matcher.fill_mask(masks[taken])
        matcher.rollback(taken)
        return masks.tobytes()

    def _compiler(self) -> "GrammarCompiler":
        from latentserve.text.generation_config import stop_ids
        from latentserve.text.grammar.matcher import GrammarCompiler
        from latentserve.text.tokenizer.vocabulary import load_tokenizer

        folder, size = Path(self._info.folder), self._info.vocab_size
        with self._lock:
            if self._made is None:
                tokenizer = load_tokenizer(tokenizer_folder(self._options, folder))
                stops = [id for id in stop_ids(folder, tokenizer, self._options.hf_overrides) if id < size]
                self._made = GrammarCompiler(tokenizer, size, stops)
            return self._made
