"""One sequence's output, as the core's updates arrive."""

from latentserve.errors import RequestError
from latentserve.protocol.request import CoreRequest, TokenLogprobs, Update
from latentserve.sampling_params import SamplingParams
from latentserve.text.tokenizer.detokenizer import Detokenizer


class Choice:
    """The lists only grow, so a reader streams by remembering how far it has read."""

    def __init__(self, request: CoreRequest, params: SamplingParams, detokenizer: Detokenizer | None) -> None:
        self.request = request
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.pieces: list[str] = []
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.num_cached_tokens = 0
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self._params = params
        self._detokenizer = detokenizer

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def advance(self, update: Update) -> None:
        """If this finishes the choice and `update` has no finish reason, the caller aborts the sequence."""
        if update.finish_reason == "error":
            raise RequestError(update.error or "The engine refused this request.")
        if update.num_cached_tokens is not None:
            self.num_cached_tokens = update.num_cached_tokens
        if update.prompt_logprobs is not None:
            self.prompt_logprobs = update.prompt_logprobs
        self.token_ids += update.token_ids
        self.finish_reason = update.finish_reason
        text_ids = self._note_stop_id(update.token_ids) if update.finish_reason == "stop" else update.token_ids
        if self._detokenizer is not None:
            self._add_text(self._detokenizer, text_ids, len(self.token_ids) - len(update.token_ids))
        if update.logprobs:
            self.logprobs += update.logprobs[: len(self.token_ids) - len(self.logprobs)]

    def _note_stop_id(self, new_ids: list[int]) -> list[int]:
        """Returns the ids that belong in the text."""
        if not new_ids or new_ids[-1] not in self.request.sampling.stop_ids:  # a grammar ended it
            return new_ids
        if new_ids[-1] in (self._params.stop_token_ids or ()):
            self.stop_reason = new_ids[-1]
        return new_ids if self._params.include_stop_str_in_output else new_ids[:-1]

    def _add_text(self, detokenizer: Detokenizer, text_ids: list[int], length: int) -> None:
        for token in text_ids:
            length += 1
            self.pieces.append(detokenizer.push(token))
            if detokenizer.stop_reason is not None:
                self.finish_reason, self.stop_reason = "stop", detokenizer.stop_reason
                del self.token_ids[length:]
                break
        if self.finish_reason is not None:
            self.pieces.append(detokenizer.finish())
