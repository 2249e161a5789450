"""How DeepSeek V4.1 hashes n-grams. Checkpoints store none of this: it follows from the config and the tokenizer."""

import itertools
import math
import unicodedata
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import regex  # type: ignore[import-untyped]
import tokenizers

from latentserve.checkpoint.files import read_text
from latentserve.errors import ConfigError
from latentserve.layers.engram import EngramConfig
from latentserve.models.decoder import Sizes
from latentserve.models.raw_config import RawConfig

_SEED_FACTOR = 10007
_MARKS, _GAPS = regex.compile(r"\p{M}"), regex.compile("[ \t\r\n]+")
_OUTER_SPACE = regex.compile(r"^\p{White_Space}+|\p{White_Space}+\Z")


@dataclass(frozen=True)
class Ngrams:
    layers: dict[int, EngramConfig]
    class_count: int
    pad_token: int
    classes: np.ndarray = field(compare=False)  # as `Engram` takes them. They are dummies until `with_tokenizer`.

    def with_tokenizer(self, folder: Path) -> "Ngrams":
        path = folder / "tokenizer.json"
        if not path.exists():
            raise ConfigError(f"{path} is missing, and the model's n-gram tables are keyed by it. Download it.")
        try:
            found = token_classes(read_text(path))
        except Exception as error:  # the library has no narrower type
            raise ConfigError(f"{path} is not a tokenizer file ({error}). Download it again.") from None
        if (count := max(found, default=-1) + 1) != self.class_count or self.pad_token >= len(found):
            raise ConfigError(
                f"The tokens of {path} fall into {count} classes, but engram_compressed_vocab_size in config.json is "
                f"{self.class_count}. The n-gram tables need the tokenizer that the model was published with."
            )
        classes = np.full_like(self.classes, found[self.pad_token])  # also for ids that the tokenizer lacks
        known = min(len(found), len(classes) - 1)
        classes[1 : 1 + known] = found[:known]
        return replace(self, classes=classes)


def read_ngrams(raw: RawConfig, sizes: Sizes, ids: list[int]) -> Ngrams:
    """ids: all of `engram_layer_ids`, also those past the end of a shortened model."""
    longest, class_count = (
        raw.integer("engram_max_ngram_size", least=2, most=16),
        raw.integer("engram_compressed_vocab_size"),
    )
    tables = (longest - 1) * raw.integer("engram_n_heads", most=64)
    primes = _primes(raw.integer("engram_vocab_size", least=2), tables * len(ids))
    by_layer = [primes[start : start + tables] for start in range(0, len(primes), tables)]
    raw.require(engram_num_embeddings=list(map(sum, by_layer)))
    head_dim = raw.choice("engram_head_dim", (32, 64, 128, 256, 512))
    layers = {
        layer: EngramConfig(sizes.hidden, head_dim, _multipliers(layer, longest, class_count), each, sizes.norm_eps)
        for layer, each in zip(ids, by_layer, strict=True)
    }
    pad_token = raw.integer("engram_pad_token_id", least=0, most=sizes.vocab - 1)
    return Ngrams(layers, class_count, pad_token, np.arange(sizes.vocab + 1) % class_count)


@lru_cache(1)
def token_classes(tokenizer_json: str) -> tuple[int, ...]:
    """Tokens that differ only in case, accents or spacing share a class. Classes are numbered as they first appear."""
    spec: Any = tokenizers.Tokenizer.from_str(tokenizer_json)
    tokenizer = spec.compile() if hasattr(spec, "compile") else spec  # from tokenizers 1 on
    numbers: dict[str, int] = {}
    classes = []
    for token in range(max(tokenizer.get_vocab().values()) + 1):  # version 1's size counts some added tokens twice
        text = tokenizer.decode([token], skip_special_tokens=False)
        key = tokenizer.id_to_token(token) if "\ufffd" in text else _folded(text)  # a part of a character stays apart
        classes.append(numbers.setdefault(key, len(numbers)))
    return tuple(classes)


def _folded(text: str) -> str:
    plain = _MARKS.sub("", unicodedata.normalize("NFKD", text))
    plain = _GAPS.sub(" ", "".join(map(str.lower, plain)))  # one by one, so that a final sigma is like any other
    return plain if plain == " " else _OUTER_SPACE.sub("", plain) or text


@cache
def _primes(least: int, count: int) -> tuple[int, ...]:
    found = (n for n in itertools.count(least) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
    return tuple(itertools.islice(found, count))


def _multipliers(layer: int, count: int, class_count: int) -> tuple[int, ...]:
    """Odd, and so small that a product with a class fits in 63 bits. The tables were trained with NumPy's numbers."""
    drawn = np.random.default_rng(_SEED_FACTOR * layer).integers((2**63 - 1) // class_count // 2, size=count)
    return tuple((2 * drawn + 1).tolist())
