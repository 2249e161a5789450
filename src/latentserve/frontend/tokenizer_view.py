"""What `LLM.get_tokenizer` returns."""

from collections.abc import Iterable
from typing import Any

from latentserve.frontend.model_text import ModelText


class TokenizerView:
    """The parts of a transformers tokenizer that generation scripts use."""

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
