"""What a config says about quantisation, whatever its dialect."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

import torch

from latentserve.checkpoint.formats import Format
from latentserve.checkpoint.packing import Packing
from latentserve.checkpoint.shards import Stored


@dataclass(frozen=True)
class Modules:
    """A config's list of modules. It can have thousands of names, and is asked about 60,000 matrices."""

    names: frozenset[str] = frozenset()
    parts: frozenset[str] = frozenset()  # each stands for every module with that dotted run in its name
    pattern: re.Pattern[str] | None = None  # for a name's start

    def __contains__(self, module: str) -> bool:
        if module in self.names or (self.pattern is not None and self.pattern.match(module)):
            return True
        words = module.split(".") if self.parts else []
        return any(".".join(words[start:end]) in self.parts for start, end in combinations(range(len(words) + 1), 2))


EVERY_MODULE, NO_MODULE = Modules(pattern=re.compile("")), Modules()


class MatrixScale(NamedTuple):
    name: str
    divides: bool = False


class Rule(NamedTuple):
    format: Format
    scale_names: tuple[str, ...]  # `module`.name holds the scales; an error speaks of the first
    modules: Modules = EVERY_MODULE  # those that the config gives this format
    unread_names: tuple[str, ...] = ()  # companions of a weight that this engine has no use for
    packing: Packing | None = None  # if the values' tensor is not the format's usual one. Scales are turned like it.
    zeros: Packing | None = None
    matrix_scale: MatrixScale | None = None
    group_index_name: str | None = None  # a tensor that may give each column's group, and must then be in order

    @property
    def values(self) -> Packing:
        return self.packing or self.format.stored


@dataclass(frozen=True)
class Scheme:
    rules: tuple[Rule, ...] = ()  # the first that matches counts
    skipped: Modules = NO_MODULE  # those that the config leaves unquantised
    on_load: bool = False  # the checkpoint is unquantised, and the rules say what to make of it
    cache_dtype: torch.dtype = torch.float8_e4m3fn  # what the checkpoint's cache scales, if any, were made for
    # By module, because a plan builds the model once for each layout.
    _declared: dict[str, Rule | None] = field(default_factory=dict, init=False, repr=False, compare=False)

    def declared(self, module: str) -> Rule | None:
        """The rule that the config declares, for dummy weights and for quantising on load."""
        if module not in self._declared:
            rules = () if module in self.skipped else self.rules
            self._declared[module] = next((rule for rule in rules if module in rule.modules), None)
        return self._declared[module]

    def recognised(self, module: str, headers: Mapping[str, Stored]) -> Rule | None:
        """The rule that fits the stored tensor. Configs' lists of modules mislead, so they only break ties."""
        fitting = [
            rule
            for rule in self.rules
            if (stored := headers.get(f"{module}.{rule.values.name}")) and stored.dtype == rule.values.dtype
        ]
        return min(fitting, key=lambda rule: module not in rule.modules, default=None)
