"""Typed, checked access to the keys of config.json."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

from latentserve.errors import ConfigError

T = TypeVar("T")


class RawConfig:
    """A key that is null counts as absent. A getter without a default requires its key."""

    def __init__(self, keys: dict[str, Any], prefix: str = "", file: str = "config.json") -> None:
        self.keys = {key: value for key, value in keys.items() if value is not None}
        self._prefix, self._file = prefix, file

    def __contains__(self, key: str) -> bool:
        return key in self.keys

    def refuse(self, key: str, expected: str) -> NoReturn:
        """Never advises an edit: the config describes the weights, and with another they would give wrong answers."""
        if key not in self.keys:
            raise ConfigError(
                f"{self._file}: {self._prefix}{key} is missing, and should be {expected}. Download the file again. "
                "If the model was published this way, it is not supported."
            )
        raise ConfigError(
            f"{self._file}: {self._prefix}{key} is {self.keys[key]!r:.100}, and latentserve supports only {expected}. "
            "If the model was published this way, it is not supported: choose one from docs/models.md."
        )

    def integer(self, key: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self.keys.get(key, default)
        if type(value) is not int or not least <= value <= most:
            self.refuse(key, f"an integer from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None, allow_zero: bool = False) -> float:
        value: Any = self.keys.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf or (value == 0 and not allow_zero):
            self.refuse(key, "a positive number")
        return float(value)

    def negative(self, key: str, default: float | None = None) -> float:
        value: Any = self.keys.get(key, default)
        if type(value) not in (int, float) or not -math.inf < value < 0:
            self.refuse(key, "a negative number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.choice(key, (True, False), default))

    def choice(self, key: str, choices: Sequence[T], default: T | None = None) -> T:
        value: Any = self.keys.get(key, default)
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            self.refuse(key, " or ".join(map(repr, choices)))
        return value

    def by_layer(self, key: str, choices: Sequence[T], layers: int) -> list[T]:
        """Later items are allowed: they describe an MTP layer, or `num_hidden_layers` has shortened the model."""
        values = self.keys.get(key)
        if not isinstance(values, list) or len(values) < layers or any(value not in choices for value in values):
            self.refuse(key, f"{' or '.join(map(repr, choices))} for each of the {layers} layers")
        return values[:layers]

    def require(self, **values: object) -> None:
        """Each of these keys selects a variant that is not implemented, unless it is absent or has this value."""
        for key, value in values.items():
            if self.keys.get(key, value) != value:
                self.refuse(key, "models without that key" if value is None else repr(value))

    def only(self, *known: str) -> None:
        for key in self.keys.keys() - set(known):
            self.refuse(key, "models without that key")

    def section(self, key: str) -> "RawConfig":
        value = self.keys.get(key, {})
        if not isinstance(value, dict):
            self.refuse(key, "an object")
        return RawConfig(value, f"{self._prefix}{key}.", self._file)
