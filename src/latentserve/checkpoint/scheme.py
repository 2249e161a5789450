"""What a config says about quantisation, whatever its dialect."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from latentserve.checkpoint.formats import Format
from latentserve.checkpoint.shards import Stored


class Rule(NamedTuple):
    format: Format
    scale_names: tuple[str, ...]  # `module`.name holds the scales; an error speaks of the first
    modules: str = ".*"  # a pattern of the modules that the config gives this format
    unread_names: tuple[str, ...] = ()  # companions of a weight that this engine has no use for


@dataclass(frozen=True)
class Scheme:
    rules: tuple[Rule, ...] = ()  # the first that matches counts
    skipped: str = ""  # a pattern of the modules that the config leaves unquantised
    on_load: bool = False  # the checkpoint is unquantised, and the rules say what to make of it
    cache_dtype: torch.dtype = torch.float8_e4m3fn  # what the checkpoint's cache scales, if any, were made for

    def declared(self, module: str) -> Rule | None:
        """The rule that the config declares, for dummy weights and for quantising on load."""
        if re.fullmatch(self.skipped, module):
            return None
        return next((rule for rule in self.rules if re.fullmatch(rule.modules, module)), None)

    def recognised(self, module: str, headers: Mapping[str, Stored]) -> Rule | None:
        """The rule that fits the stored tensor. Configs' lists of modules mislead, so they only break ties."""
        fitting = [
            rule
            for rule in self.rules
            if (stored := headers.get(f"{module}.{rule.format.values_name}"))
            and stored.dtype == rule.format.stored_dtype
        ]
        return min(fitting, key=lambda rule: not re.fullmatch(rule.modules, module), default=None)
