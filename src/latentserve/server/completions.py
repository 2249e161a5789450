"""/v1/completions."""

from collections.abc import Sequence
from typing import Any

from latentserve.errors import RequestError
from latentserve.frontend.inputs import Frontend
from latentserve.frontend.stream import Progress
from latentserve.protocol.request import TokenLogprobs
from latentserve.server.answers import LEAST_LOGPROB, Answer, Json, check_room
from latentserve.server.protocol import CompletionBody
from latentserve.server.settings import MAX_CHOICES

_DEFAULT_MAX_TOKENS = 16


class CompletionAnswer(Answer):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, frontend: Frontend, model: str, body: CompletionBody) -> None:
        max_tokens = body.max_tokens
        if max_tokens is None:
            max_tokens = max(_DEFAULT_MAX_TOKENS, body.min_tokens or 0)
        params = body.sampling_params(
            frontend.text.sampling_defaults,
            max_tokens=1 if body.echo and max_tokens == 0 else max_tokens,
            prompt_logprobs=body.logprobs if body.echo and body.prompt_logprobs is None else body.prompt_logprobs,
        )
        prompts = []
        for source in _sources(body):  # the first that is too long spares the tokenising of the rest
            prompts.append(frontend.prompt(source, body.cache_salt, body.add_special_tokens))
            check_room(frontend, prompts[-1], body.max_tokens, "max_tokens")
        super().__init__(frontend, model, body, prompts, params)
        self._top_count = body.logprobs
        self._offsets = [0] * len(self.choices)
        self._held: list[Progress] = []
        self._echoes: list[str] = []
        if body.echo:
            tokenizer = self._tokenizer
            self._echoes = [each.text or (tokenizer.decode(each.token_ids) if tokenizer else "") for each in prompts]

    def events(self, news: list[Progress]) -> bytes:
        """A choice that echoes its prompt's scores waits for the sibling that computes them."""
        if not self.scores_prompts:
            return super().events(news)
        news = self._held + news
        scored = [bool(choice.token_ids or choice.finish_reason) for choice in self.choices[:: self._body.n]]
        self._held = [progress for progress in news if not scored[progress.index // self._body.n]]
        return super().events([progress for progress in news if scored[progress.index // self._body.n]])

    def _whole_choice(self, progress: Progress) -> Json:
        return {**self._text_choice(progress), "prompt_logprobs": self._prompt_logprobs(progress.index)}

    def _chunk_choices(self, progress: Progress) -> list[Json]:
        return [self._text_choice(progress)]

    def _text_choice(self, progress: Progress) -> Json:
        index, text, token_ids = progress.index, progress.text, progress.token_ids
        logprobs: Sequence[TokenLogprobs | None] = progress.logprobs
        prompt_ids = self.choices[index].request.prompt
        if progress.first and self._echoes:
            text = self._echoes[index // self._body.n] + text
            token_ids, logprobs = prompt_ids + token_ids, [None, *self._prompt_scorer(index).prompt_logprobs, *logprobs]
        table = None if self._top_count is None else self._logprobs(index, token_ids, logprobs)
        choice = self._choice(progress, "text", text, table)
        if progress.first and self._body.return_token_ids:
            choice["prompt_token_ids"] = prompt_ids
        return choice

    def _logprobs(self, index: int, token_ids: list[int], logprobs: Sequence[TokenLogprobs | None]) -> Json:
        names, offsets = [self._token_name(token) for token in token_ids], []
        for name in names:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(name)
        return {
            "tokens": names,
            "text_offset": offsets,
            "token_logprobs": [each and max(each.logprob, LEAST_LOGPROB) for each in logprobs],
            "top_logprobs": [each and self._likeliest(name, each) for name, each in zip(names, logprobs, strict=True)],
        }

    def _likeliest(self, name: str, logprobs: TokenLogprobs) -> dict[str, float]:
        """Parts of characters all print alike. The likeliest of them keeps the key."""
        table: dict[str, float] = {}
        for token, logprob in zip(logprobs.top_ids[: self._top_count], logprobs.top_logprobs, strict=False):
            table.setdefault(self._token_name(token), max(logprob, LEAST_LOGPROB))
        table.setdefault(name, max(logprobs.logprob, LEAST_LOGPROB))
        return table


def _sources(body: CompletionBody) -> list[Any]:
    """Each a text or a list of token ids."""
    prompt = body.prompt
    if not isinstance(prompt, str | list):
        raise RequestError("prompt must be a string, a list of token ids, or a list of either.", "prompt")
    sources: list[Any] = (
        prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
    )
    if len(sources) * body.n > MAX_CHOICES:
        raise RequestError(f"The number of prompts times n is above {MAX_CHOICES}. Send fewer at a time.", "prompt")
    return sources
