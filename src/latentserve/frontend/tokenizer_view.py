"""What `get_tokenizer` returns."""

from collections.abc import Iterable
from functools import cached_property
from numbers import Integral
from typing import Any

from latentserve.errors import RequestError
from latentserve.frontend.inputs import ModelText


class Encoding(dict[str, Any]):
    """As transformers' `BatchEncoding`: its keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class TokenizerView:
    """The parts of a transformers tokenizer that generation scripts use. Results are lists, never tensors."""

    def __init__(self, text: ModelText) -> None:
        self._text = text
        self._tokenizer = tokenizer = text.need_tokenizer("get_tokenizer")
        self.bos_token, self.bos_token_id = self._named("bos_token")
        self.eos_token, self.eos_token_id = self._named("eos_token")
        self.pad_token, self.pad_token_id = self._named("pad_token")
        self.unk_token, self.unk_token_id = self._named("unk_token")
        self.all_special_ids = sorted(tokenizer.special_ids)
        self.all_special_tokens = [tokenizer.piece(token) for token in self.all_special_ids]

    def __len__(self) -> int:
        return self._tokenizer.size

    def __call__(
        self, text: str | Iterable[str], add_special_tokens: bool = True, return_attention_mask: bool = True, **cut: Any
    ) -> Encoding:
        alone = isinstance(text, str)
        rows = [self.encode(each, add_special_tokens, **cut) for each in ([text] if isinstance(text, str) else text)]
        lists = {"input_ids": rows}
        if return_attention_mask:
            lists["attention_mask"] = [[1] * len(row) for row in rows]
        return Encoding({name: each[0] if alone else each for name, each in lists.items()})

    def encode(
        self,
        text: str,
        add_special_tokens: bool = True,
        *,
        truncation: bool | None = None,
        max_length: int | None = None,
        **unsupported: Any,
    ) -> list[int]:
        """As in transformers, `max_length` cuts the end off unless `truncation` is False."""
        _refuse(unsupported)
        if truncation and max_length is None:
            raise RequestError("truncation needs max_length.", "max_length")
        return self._tokenizer.encode(text, add_special_tokens)[: None if truncation is False else max_length]

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False, **unsupported: Any) -> str:
        _refuse(unsupported)
        return self._tokenizer.decode(_ids(token_ids), skip_special_tokens)

    def batch_decode(self, sequences: Iterable[Any], skip_special_tokens: bool = False, **others: Any) -> list[str]:
        return [self.decode(each, skip_special_tokens, **others) for each in sequences]

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        return [self._tokenizer.piece(token) for token in self.encode(text, add_special_tokens)]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """An unknown token has `unk_token_id`, which may be None."""
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        added = self._tokenizer.added
        return added[tokens] if tokens in added else self._vocabulary.get(tokens, self.unk_token_id)

    def convert_ids_to_tokens(self, ids: int | Iterable[int], skip_special_tokens: bool = False) -> Any:
        if isinstance(ids, Integral):
            return self._tokenizer.piece(int(ids))
        skipped = self._tokenizer.special_ids if skip_special_tokens else ()
        return [self._tokenizer.piece(token) for token in _ids(ids) if token not in skipped]

    def get_vocab(self) -> dict[str, int]:
        return dict(self._vocabulary)

    def apply_chat_template(
        self,
        conversation: list[Any],
        *,
        tools: list[dict[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = False,
        **variables: Any,
    ) -> Any:
        """Text or token ids, for one conversation or for each of a list."""
        from latentserve.text.chat.prompt import ChatRequest

        _refuse({name: variables.pop(name, None) for name in ("return_tensors", "padding", "truncation", "max_length")})

        def render(messages: Any) -> str | list[int]:
            request = ChatRequest(
                messages=messages,
                tools=tools,
                chat_template=chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                chat_template_kwargs=variables,
            )
            prompt = self._text.chat.prepare(request)
            return prompt.token_ids if tokenize else prompt.text

        batched = isinstance(conversation, list) and conversation and isinstance(conversation[0], list)
        result = [render(each) for each in conversation] if batched else render(conversation)
        return Encoding(input_ids=result) if return_dict and tokenize else result

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return {piece: token for token in range(len(self)) if (piece := self._tokenizer.piece(token))}

    def _named(self, name: str) -> tuple[str | None, int | None]:
        text = self._tokenizer.named.get(name)
        return text, self._tokenizer.added.get(text or "")


def _ids(given: Any) -> list[int]:
    """From one id or several, which may be numpy's or torch's."""
    plain = given.tolist() if hasattr(given, "tolist") else given
    return [plain] if isinstance(plain, int) else [int(token) for token in plain]


def _refuse(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if value:
            raise RequestError(f"This tokenizer does not support {name}. Leave it out, or use transformers'.", name)
