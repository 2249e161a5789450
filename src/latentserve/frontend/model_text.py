"""A model's tokenizer, chat format and generation defaults."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from latentserve.checkpoint.files import find_folder
from latentserve.errors import ConfigError, RequestError
from latentserve.options import EngineOptions
from latentserve.sampling_params import SamplingParams
from latentserve.text.generation_config import sampling_defaults, stop_ids
from latentserve.text.tokenizer.vocabulary import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    from latentserve.text.chat.prompt import Chat


@dataclass(frozen=True)
class TextOptions:
    """Names are vLLM's."""

    chat_template: str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    generation_config: str = "auto"  # "vllm" leaves out the model's sampling defaults

    def __post_init__(self) -> None:
        if self.generation_config not in ("auto", "vllm"):
            raise ConfigError(f"generation_config must be auto or vllm, not {self.generation_config!r}.")


class ModelText:
    """Loaded before the weights, so that a missing file is reported in seconds."""

    def __init__(self, options: EngineOptions, text_options: TextOptions) -> None:
        self._folder = find_folder(options)
        self._overrides = options.hf_overrides
        self._options = text_options
        self.tokenizer = None if options.skip_tokenizer_init else load_tokenizer(self._folder)
        self.stop_ids = stop_ids(self._folder, self.tokenizer, self._overrides)
        self.sampling_defaults: dict[str, Any] = {}
        if text_options.generation_config == "auto":
            self.sampling_defaults = sampling_defaults(self._folder)
        try:
            SamplingParams(**self.sampling_defaults)
        except RequestError as error:  # or every request would be blamed for it
            raise ConfigError(
                f"In generation_config.json, {error} Correct it, or set generation_config to vllm."
            ) from None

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
            chat_template=self._options.chat_template,
            tool_call_parser=self._options.tool_call_parser,
            reasoning_parser=self._options.reasoning_parser,
            overrides=self._overrides,
        )


class TokenizerView:
    """What `LLM.get_tokenizer` returns: the parts of a transformers tokenizer that generation scripts use."""

    def __init__(self, text: ModelText) -> None:
        self._text = text
        self._tokenizer = text.need_tokenizer("get_tokenizer")
        self.eos_token_id = self._tokenizer.eos_id
        self.eos_token = None if self.eos_token_id is None else self.decode([self.eos_token_id])

    def __len__(self) -> int:
        return self._tokenizer.size

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = [token_ids] if isinstance(token_ids, int) else [int(token) for token in token_ids]
        return self._tokenizer.decode(ids, skip_special_tokens)

    def apply_chat_template(
        self,
        conversation: list[dict[str, Any]],
        *,
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **template_arguments: Any,
    ) -> str | list[int]:
        from latentserve.text.chat.prompt import ChatRequest

        request = ChatRequest(
            messages=conversation,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=template_arguments,
        )
        prompt = self._text.chat.prepare(request)
        return prompt.token_ids if tokenize else prompt.text
