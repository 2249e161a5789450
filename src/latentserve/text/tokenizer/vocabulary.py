"""Text to token ids and back, from `tokenizer.json` or Kimi's `tiktoken.model`."""

import base64
import copy
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tiktoken
import tokenizers

from latentserve.checkpoint.files import read_json, read_text
from latentserve.errors import ConfigError, ContextError, RequestError
from latentserve.text.tokenizer.markers import BREAK, DSML, ELEMENT_MARKERS, REPLY_MARKERS, SEAM, MarkerSet

_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_SLICE_CHARACTERS = 1 << 16
_TOKENS_FROM_A_CUT = 64  # more than cutting a text in two can add


class Tokenizer(ABC):
    """Safe to share between threads. Encoding releases the GIL."""

    def __init__(self, size: int, added: dict[str, int], special_ids: set[int], named: dict[str, str]) -> None:
        self.size = size  # the model's vocabulary may be larger
        self.added = added  # tokens that are matched whole, before the text is split
        self.special_ids = frozenset(special_ids)  # what `skip_special_tokens` skips
        self.named = named  # bos_token, eos_token and so on
        self.eos_id = added.get(named.get("eos_token", ""))
        self.markers = {marker: added[marker] for marker in (*REPLY_MARKERS, *ELEMENT_MARKERS) if marker in added}
        self.marker_ids = frozenset(self.markers.values())
        self.element_ids = tuple(added[marker] for marker in ELEMENT_MARKERS if marker in added)
        # The `special` flag is not enough: DeepSeek's <｜User｜> and Kimi's tool markers lack it.
        self.controls = {
            text: token
            for text, token in added.items()
            if token in special_ids or text == DSML or text[:1] + text[-1:] in ("<>", "[]")
        }

    @cached_property
    def control_set(self) -> MarkerSet:
        return MarkerSet(self.controls)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A special token's string becomes that token."""
        check_unicode(text, "prompt")
        ids = self._encode(text)
        return self._wrap(ids) if add_special_tokens else ids

    def encode_chat(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """As `encode`, but the markers that hold a BREAK are spelled out in ordinary tokens. No token spans a SEAM."""
        ids = [token for piece in text.split(SEAM) for token in self._encode_disarmed(piece)]
        return self._wrap(ids) if add_special_tokens else ids

    def _encode_disarmed(self, text: str) -> list[int]:
        ids: list[int] = []
        intact: list[str] = []
        for piece in self.control_set.split(text) if BREAK in text else [text]:
            if BREAK in piece:
                ids += self._encode("".join(intact)) + self._encode_ordinary(piece.replace(BREAK, ""))
                intact = []
            else:
                intact.append(piece)
        return ids + self._encode("".join(intact))

    def check_length(self, text: str, limit: int, param: str) -> None:
        """Refuses a text that is far too long, without the minute and the gigabytes that all its tokens can take.

        A text that passes may still be somewhat over the limit.
        """
        if len(text) <= 4 * max(limit, _SLICE_CHARACTERS):
            return
        check_unicode(text, param)
        count = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            count += len(self._encode(text[start : start + _SLICE_CHARACTERS])) - _TOKENS_FROM_A_CUT
            if count > limit:
                raise ContextError(limit, count, param, or_more=True)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        skipped = self.special_ids if skip_special_tokens else ()
        return self._decode([token for token in ids if 0 <= token < self.size and token not in skipped])

    def token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text. It may be part of a character."""
        return self._bytes(token) if 0 <= token < self.size else b""

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def piece(self, token: int) -> str:
        """The token as a transformers vocabulary spells it: "Ġthe" for " the"."""
        if (text := self.token_text(token)) in self.added:
            return text
        return "".join(_CHARACTER_OF_BYTE[byte] for byte in self.token_bytes(token))

    def _wrap(self, ids: list[int]) -> list[int]:
        return ids

    def _decode(self, ids: list[int]) -> str:
        return b"".join(map(self._bytes, ids)).decode(errors="replace")

    @abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def _encode_ordinary(self, text: str) -> list[int]: ...

    @abstractmethod
    def _bytes(self, token: int) -> bytes: ...


def check_unicode(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code = f"\\u{ord(text[error.start]):04x}"
        raise RequestError(
            f"'{param}' holds the lone surrogate {code}, half of a character. Send valid Unicode.", param
        ) from None


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


_BYTE_OF_CHARACTER = _byte_level_alphabet()
_CHARACTER_OF_BYTE = {byte: character for character, byte in _BYTE_OF_CHARACTER.items()}
# Both versions of the library are in use: a plain install takes 1.x, and transformers requires 0.x.
_V1 = hasattr(tokenizers.Tokenizer, "compile")


def _compile(spec: Any) -> tuple[Any, dict[int, tokenizers.AddedToken]]:
    """What encodes and decodes, without the file's truncation and padding, and its added tokens by id."""
    if _V1:
        spec.truncation = spec.padding = None
        return (compiled := spec.compile()), compiled.added_tokens
    spec.no_truncation()
    spec.no_padding()
    return spec, spec.get_added_tokens_decoder()


def _ids(compiled: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    encode = compiled.encode_batch if _V1 else compiled.encode_batch_fast  # in 0.x, only batches release the GIL
    return encode([text], add_special_tokens=add_special_tokens)[0].ids


class _JsonTokenizer(Tokenizer):
    """BOS comes from the file's post-processor, or from `add_bos_token`, which is all that DeepSeek's files have."""

    def __init__(self, path: Path, config: dict[str, Any]) -> None:
        source = read_text(path)
        try:
            spec = tokenizers.Tokenizer.from_str(source)
            inner, entries = _compile(spec)
        except Exception as error:  # the library has no narrower type
            advice = "Download it again" if _V1 else "Download it again or, if tokenizers 1 saved it, install that"
            raise ConfigError(f"{path} is not a tokenizer file ({error}). {advice}.") from None
        named = _named_tokens(config)
        known = {token.content for token in entries.values()}
        listed = dict(entry for _, entry in sorted(_listed_tokens(config).items()))
        listed |= dict.fromkeys(named.values(), True)
        if spec.add_tokens([tokenizers.AddedToken(text, special=listed[text]) for text in listed if text not in known]):
            inner, entries = _compile(spec)
        added = {entry.content: token for token, entry in entries.items()}
        special_ids = {token for token, entry in entries.items() if entry.special or entry.content in named.values()}
        size = max(inner.get_vocab_size(with_added_tokens=False), max(entries, default=-1) + 1)
        super().__init__(size, added, special_ids, named)
        self._spec, self._inner = spec, inner
        steps = spec.decoder.__getstate__() if spec.decoder else b""
        self._byte_level, self._byte_fallback = b'"ByteLevel"' in steps, b'"ByteFallback"' in steps
        self._known_bytes: dict[int, bytes] = {}
        self._word, wrapped = _ids(inner, "a"), _ids(inner, "a", add_special_tokens=True)
        start = wrapped.index(self._word[0]) if self._word else len(wrapped)
        self._before, self._after = wrapped[:start], wrapped[start + len(self._word) :]
        if config.get("add_bos_token") is True and not self._before and "bos_token" in named:
            self._before = [added[named["bos_token"]]]

    @cached_property
    def _ordinary(self) -> Any:
        """The same vocabulary without its added tokens, for text in the middle of a prompt."""
        spec: Any = tokenizers.Tokenizer(self._spec.model)
        spec.normalizer, spec.pre_tokenizer = self._spec.normalizer, self._spec.pre_tokenizer
        # SentencePiece's step may put a space before the first word of the prompt, which this is not.
        step, scheme = ("piece_normalizer", "prepend") if _V1 else ("pre_tokenizer", "prepend_scheme")
        if getattr(spacer := copy.deepcopy(getattr(self._spec, step)), scheme, None) == "first":
            setattr(spacer, scheme, "never")
        setattr(spec, step, spacer)
        return _compile(spec)[0]

    def piece(self, token: int) -> str:
        return (self._inner.id_to_token(token) if 0 <= token < self.size else None) or ""

    def _encode(self, text: str) -> list[int]:
        return _ids(self._inner, text)

    def _encode_ordinary(self, text: str) -> list[int]:
        return _ids(self._ordinary, text)

    def _decode(self, ids: list[int]) -> str:
        if _V1:
            return self._inner.decode(ids, skip_special_tokens=False)
        return self._inner.decode_batch([ids], skip_special_tokens=False)[0]

    def _wrap(self, ids: list[int]) -> list[int]:
        """A text that a template wrote has its BOS already."""
        return (ids if ids[: len(self._before)] == self._before else self._before + ids) + self._after

    def _bytes(self, token: int) -> bytes:
        if token not in self._known_bytes:
            self._known_bytes[token] = self._piece_bytes(token)
        return self._known_bytes[token]

    def _piece_bytes(self, token: int) -> bytes:
        piece = self._inner.id_to_token(token) or ""
        if not piece or piece in self.controls:
            return piece.encode()
        if self._byte_level:
            try:
                return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
            except KeyError:  # an added token, stored as it reads
                return piece.encode()
        if self._byte_fallback and re.fullmatch("<0x[0-9A-Fa-f]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        # Decoders strip the space before the first word, so another word goes first.
        return self._decode([*self._word, token]).removeprefix(self._decode(self._word)).encode()


_NOT_HAN = r"&&[^\p{Han}]"
_UPPER = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{_NOT_HAN}]"
_LOWER = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{_NOT_HAN}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CLITIC = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_SPLIT_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CLITIC}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CLITIC}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
_KIMI_RESERVED_IDS = 256
_LONGEST_RUN = 25_000


class _KimiTokenizer(Tokenizer):
    """Special ids follow the ranks. Those that `tokenizer_config.json` does not name are reserved."""

    def __init__(self, path: Path, config: dict[str, Any]) -> None:
        try:
            rows = [line.split() for line in read_text(path).splitlines() if line.strip()]
            ranks = {base64.b64decode(piece, validate=True): int(rank) for piece, rank in rows}
        except ValueError as error:
            raise ConfigError(f"{path} is not lines of base64 and a rank ({error}). Download it again.") from None
        if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([b]) not in ranks for b in range(256)):
            raise ConfigError(f"{path} lacks some of its lines. Download it again.")
        listed = _listed_tokens(config)
        if not listed or min(listed) < len(ranks):
            raise ConfigError(
                f"{path} needs a tokenizer_config.json whose 'added_tokens_decoder' names the special tokens, "
                f"from id {len(ranks)} on. Download both again."
            )
        size = max(len(ranks) + _KIMI_RESERVED_IDS, max(listed) + 1)
        entries = {token: (f"<|reserved_token_{token}|>", True) for token in range(len(ranks), size)} | listed
        added = {text: token for token, (text, _) in entries.items()}
        super().__init__(size, added, {token for token, (_, flag) in entries.items() if flag}, _named_tokens(config))
        self._inner = tiktoken.Encoding(
            path.name, pat_str=KIMI_SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens=added
        )

    def _encode(self, text: str) -> list[int]:
        ids = []
        for i, piece in enumerate(self.control_set.split(text)):
            ids += [self.added[piece]] if i % 2 else self._encode_ordinary(piece)
        return ids

    def _encode_ordinary(self, text: str) -> list[int]:
        return [token for piece in _cut_long_runs(text) for token in self._inner.encode_ordinary(piece)]

    def _bytes(self, token: int) -> bytes:
        return self._inner.decode_single_token_bytes(token)


def _cut_long_runs(text: str) -> Iterator[str]:
    """A long run of spaces, or of anything else, overflows tiktoken's regex engine. Kimi's own code cuts there too."""
    start = 0
    for run in re.finditer(r"\s+|\S+", text) if len(text) > _LONGEST_RUN else ():
        for cut in range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN):
            yield text[start:cut]
            start = cut
    yield text[start:]


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Each is a string, or an object that holds it under `content`."""
    values = {name: config.get(name) for name in _NAMED_TOKENS}
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in values.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str) and text}


def _listed_tokens(config: dict[str, Any]) -> dict[int, tuple[str, bool]]:
    """By id: the token's text, and whether it is special."""
    listed = config.get("added_tokens_decoder") or {}
    try:
        return {int(token): (str(entry["content"]), bool(entry.get("special"))) for token, entry in listed.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ConfigError(
            "'added_tokens_decoder' in tokenizer_config.json must map ids to objects with a 'content', "
            f"but is {json.dumps(listed)[:80]}. Download the file again."
        ) from None


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def load_tokenizer(folder: Path) -> Tokenizer:
    config = read_optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= read_optional_json(folder / "special_tokens_map.json")
    # Kimi's own file goes first: conversions of it to tokenizer.json split words by another pattern.
    if (folder / "tiktoken.model").is_file():
        return _KimiTokenizer(folder / "tiktoken.model", config)
    if (folder / "tokenizer.json").is_file():
        return _JsonTokenizer(folder / "tokenizer.json", config)
    raise ConfigError(
        f"{folder} has neither tokenizer.json nor tiktoken.model. Add the model's tokenizer files, "
        "or set skip_tokenizer_init and send token ids."
    )
