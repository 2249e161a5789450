"""Turns a request into sequences that the core can trust, with the model's tokenizer, chat format and defaults."""

import itertools
import random
from array import array
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from latentserve.checkpoint.files import find_folder, tokenizer_folder
from latentserve.errors import ConfigError, ContextError, RequestError
from latentserve.frontend.generation import Choice, Generation, GenerationRequest, Prompt
from latentserve.frontend.restrictions import reasoning_place, restrictions
from latentserve.options import EngineOptions
from latentserve.protocol.control import EngineInfo
from latentserve.protocol.request import CoreRequest, Sampling
from latentserve.sampling_params import SamplingParams, is_integer
from latentserve.text.generation_config import sampling_defaults, stop_ids
from latentserve.text.infill import infill_prompt
from latentserve.text.json_input import well_formed
from latentserve.text.tokenizer.detokenizer import Detokenizer
from latentserve.text.tokenizer.vocabulary import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    from latentserve.text.chat.prompt import Chat

_SEEDS = 2**63
_LEAST_TEMPERATURE = 1e-5  # below it, logits / temperature can overflow; greedy is its limit anyway
_LEAST_PENALTY = 1e-6  # likewise for logits / repetition_penalty
_MAX_BIAS = 100.0


@dataclass(frozen=True)
class TextOptions:
    """Names are vLLM's."""

    chat_template: str | None = None
    chat_template_content_format: str = "auto"
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    generation_config: str = "auto"  # "vllm" leaves out the model's sampling defaults
    override_generation_config: dict[str, Any] | None = None
    default_chat_template_kwargs: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.chat_template_content_format not in ("auto", "string", "openai"):
            raise ConfigError("chat_template_content_format must be auto, string or openai.")
        if self.generation_config not in ("auto", "vllm"):
            raise ConfigError(f"generation_config must be auto or vllm, not {self.generation_config!r}.")


class ModelText:
    """Loaded before the weights, so that a missing file is reported in seconds."""

    def __init__(self, options: EngineOptions, text_options: TextOptions) -> None:
        self._folder = find_folder(options)
        self._overrides = options.hf_overrides
        self._options = text_options
        self._tokenizer_folder = tokenizer_folder(options, self._folder)
        self.tokenizer = None if options.skip_tokenizer_init else load_tokenizer(self._tokenizer_folder)
        self.stop_ids = stop_ids(self._folder, self.tokenizer, self._overrides)
        override = text_options.override_generation_config
        self.sampling_defaults = sampling_defaults(self._folder, text_options.generation_config == "auto", override)
        self.max_new_tokens: int | None = (override or {}).get("max_new_tokens")  # as in vLLM, it also caps requests

    def need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{purpose} needs the tokenizer, which skip_tokenizer_init left out.")
        return self.tokenizer

    @cached_property
    def chat(self) -> "Chat":
        from latentserve.text.chat.prompt import Chat  # Jinja and llguidance, which plain generation does without

        return Chat(
            self._folder,
            self.need_tokenizer("Chat"),
            template_folder=self._tokenizer_folder,
            part_separator="\n" if self._options.chat_template_content_format == "string" else None,
            chat_template=self._options.chat_template,
            tool_call_parser=self._options.tool_call_parser,
            reasoning_parser=self._options.reasoning_parser,
            overrides=self._overrides,
            default_variables=self._options.default_chat_template_kwargs,
        )


class Frontend:
    """Shared by `LLM` and the server. Every method may run on any thread."""

    def __init__(self, text: ModelText, info: EngineInfo, options: EngineOptions) -> None:
        self.text = text
        self.info = info
        self._max_logprobs = min(options.max_logprobs, info.vocab_size)
        self._stop_ids = [token for token in text.stop_ids if 0 <= token < info.vocab_size]
        self._has_priorities = options.scheduling_policy == "priority"
        self._max_untruncated = max(2 * info.max_model_len, 1 << 20)  # tokens of a text that may yet be truncated
        self._ids = itertools.count()
        self._seeds = random.Random(options.seed)

    def generation(self, request: GenerationRequest) -> Generation:
        """Checked and ready to run. Blocks for as long as tokenising takes."""
        priority = self._priority(request.priority)
        request.params.check()
        prompts = []
        for source in request.source if isinstance(request.source, list) else [request.source]:
            prompts.append(self._truncated(self._prompt_for(source, request), request))
            # The first that is too long spares the tokenising of the rest.
            self._room_after(prompts[-1], request.params.max_tokens, request.max_tokens_field)
        choices: list[Choice] = []
        for prompt in prompts:
            choices += self.choices(prompt, request.params, choices[0] if choices else None)
        group = min((choice.request.id for choice in choices), default=None)
        for choice in choices:
            choice.request = replace(choice.request, priority=priority, group=group, interactive=request.interactive)
        return Generation(request, choices, self.text.tokenizer)

    def prompt(
        self, source: Any, cache_salt: str | None = None, add_special_tokens: bool = True, limit: int | None = None
    ) -> Prompt:
        """From text or token ids. A text of far more than `limit` tokens is refused before all of it is tokenised."""
        if not isinstance(source, str):
            return Prompt(self.token_ids(source, "prompt"), None, cache_salt, in_vocabulary=True)
        if not source:
            raise RequestError("The prompt is empty: give it at least one token.", "prompt")
        tokenizer, source = self.text.need_tokenizer("A text prompt"), well_formed(source)
        tokenizer.check_length(source, limit or self._max_untruncated, "prompt")
        return Prompt(tokenizer.encode(source, add_special_tokens), source, cache_salt)

    def token_ids(self, source: Any, name: str) -> list[int]:
        """A checked copy, as plain integers."""
        ids = source.tolist() if hasattr(source, "tolist") else source
        if not isinstance(ids, list | tuple):
            raise RequestError(f"{name} must be a list of token ids, not {type(source).__name__}.", name)
        if set(map(type, ids)) - {int}:
            for token in ids:
                if not is_integer(token):
                    raise RequestError(f"{name} must hold integer token ids, not {token!r:.40}.", name)
            ids = [int(token) for token in ids]
        self._check_vocabulary(ids, name)
        return list(ids)

    def choices(self, prompt: Prompt, params: SamplingParams, like: Choice | None = None) -> list[Choice]:
        """One for each of `params.n`. The output is cut where the context ends.

        `like` is the first choice of an earlier prompt with the same `params`, whose biases and grammar are shared.
        """
        room = self._room_after(prompt)
        if not prompt.in_vocabulary:  # a tokenizer can know more ids than its model
            self._check_vocabulary(prompt.token_ids, "prompt")
        if prompt.cache_salt is not None and not (isinstance(prompt.cache_salt, str) and prompt.cache_salt):
            raise RequestError("cache_salt must be a string that is not empty.", "cache_salt")
        max_tokens = min(int(params.max_tokens or room), room, self.text.max_new_tokens or room)
        sampling = like.request.sampling if like else self._sampling(params)
        grammar = self._grammar(prompt, params, like)
        keep_markers = prompt.chat is not None or params.structured_outputs is not None
        choices = []
        for index in range(params.n):
            seed = self._seeds.getrandbits(63) if params.seed in (None, -1) else int(params.seed or 0) + index
            # The prompt's logprobs are the same for all, and asking for them forgoes the prefix cache.
            own = replace(sampling, seed=seed % _SEEDS, prompt_logprobs=None if index else sampling.prompt_logprobs)
            request = CoreRequest(next(self._ids), prompt.token_ids, max_tokens, own, prompt.cache_salt, grammar)
            choices.append(Choice(request, prompt, params, self._detokenizer(params, keep_markers)))
        return choices

    def _prompt_for(self, source: Any, request: GenerationRequest) -> Prompt:
        params, limit = request.params, self.info.max_model_len
        if params.truncate_prompt_tokens is not None:
            limit = self._max_untruncated
        if isinstance(source, Prompt):
            return source
        if not isinstance(request.source, list):
            conversation = replace(source, structured_outputs=params.structured_outputs, max_length=limit)
            chat = self.text.chat.prepare(conversation)
            return Prompt(chat.token_ids, chat.text, request.cache_salt, chat)
        if request.suffix:
            source = infill_prompt(source, request.suffix, self.text.need_tokenizer("suffix"))
        return self.prompt(source, request.cache_salt, request.add_special_tokens, limit)

    def _truncated(self, prompt: Prompt, request: GenerationRequest) -> Prompt:
        if (kept := request.params.truncate_prompt_tokens) == -1:
            kept = max(self.info.max_model_len - (request.params.max_tokens or 1), 1)
        if kept is None or len(prompt.token_ids) <= kept:
            return prompt
        return replace(prompt, token_ids=prompt.token_ids[-kept:], text=None)

    def _priority(self, priority: int) -> int:
        if not is_integer(priority) or not -(2**63) <= priority < 2**63:
            raise RequestError(f"priority must be a 64-bit integer, not {priority!r:.40}.", "priority")
        if priority and not self._has_priorities:
            raise RequestError("priority needs --scheduling-policy priority. Set that, or leave it out.", "priority")
        return int(priority)

    def _room_after(self, prompt: Prompt, max_tokens: int | None = None, field: str | None = None) -> int:
        """How many tokens can follow the prompt: at least one."""
        length, limit = len(prompt.token_ids), self.info.max_model_len
        if length == 0:
            raise RequestError("The prompt is empty: give it at least one token.", "prompt")
        what = "messages" if prompt.chat else "prompt"
        if length > limit:
            raise ContextError(limit, length, what)
        if length + (output := (max_tokens if field else None) or 1) > limit:
            raise ContextError(limit, length, what, output, field if length < limit else None)
        return limit - length

    def _check_vocabulary(self, ids: Collection[int], name: str) -> None:
        size = self.info.vocab_size
        with suppress(OverflowError):  # a long history's first token waits for this, and `min` and `max` are slower
            if np.asarray(array("I", ids)).max(initial=0) < size:
                return
        token = next(token for token in ids if not 0 <= token < size)
        raise RequestError(f"Token id {token} in {name} is outside the vocabulary: use 0 to {size - 1}.", name)

    def _sampling(self, params: SamplingParams) -> Sampling:
        bias = {int(token): float(min(max(v, -_MAX_BIAS), _MAX_BIAS)) for token, v in (params.logit_bias or {}).items()}
        self._check_vocabulary(bias, "logit_bias")
        own_stop_ids = self.token_ids(list(params.stop_token_ids or ()), "stop_token_ids")
        all_stop_ids = {*own_stop_ids, *(() if params.ignore_eos else self._stop_ids)}
        if params.min_tokens and len(all_stop_ids) == self.info.vocab_size:
            raise RequestError("Every token is a stop token, so min_tokens cannot be met.", "min_tokens")
        return Sampling(
            temperature=float(params.temperature) if params.temperature >= _LEAST_TEMPERATURE else 0.0,
            top_p=float(params.top_p),
            top_k=int(params.top_k) if 0 < params.top_k < self.info.vocab_size else 0,
            min_p=float(params.min_p),
            presence_penalty=float(params.presence_penalty),
            frequency_penalty=float(params.frequency_penalty),
            repetition_penalty=max(float(params.repetition_penalty), _LEAST_PENALTY),
            logit_bias=bias,
            min_tokens=min(int(params.min_tokens), self.info.max_model_len),
            stop_ids=tuple(sorted(all_stop_ids)),
            logprobs=self._logprobs(params.logprobs, "logprobs"),
            prompt_logprobs=self._logprobs(params.prompt_logprobs, "prompt_logprobs"),
        )

    def _logprobs(self, count: int | None, name: str) -> int | None:
        if count is not None and count > self._max_logprobs:
            raise RequestError(
                f"{name} is {count}, above the limit of {self._max_logprobs}. Ask for fewer, or raise max_logprobs.",
                name,
            )
        return None if count is None else int(count)

    def _grammar(self, prompt: Prompt, params: SamplingParams, like: Choice | None) -> str | None:
        tokenizer = self.text.tokenizer
        if like and reasoning_place(prompt, params, tokenizer) == reasoning_place(like.prompt, params, tokenizer):
            return like.request.grammar
        for name in ("structured_outputs", "bad_words", "thinking_token_budget"):
            if getattr(params, name) not in (None, []):
                self.text.need_tokenizer(name)
        self._check_vocabulary(params.allowed_token_ids or (), "allowed_token_ids")
        return restrictions(prompt, params, tokenizer)

    def _detokenizer(self, params: SamplingParams, keep_markers: bool) -> Detokenizer | None:
        if not params.detokenize or (self.text.tokenizer is None and not params.stop_strings):
            return None
        tokenizer = self.text.need_tokenizer("A stop string")
        return Detokenizer(tokenizer, skip_special_tokens=params.skip_special_tokens, keep_markers=keep_markers)
