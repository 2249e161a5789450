"""Finding the strings that structure a chat, and keeping users' copies of them from acting as such."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

THINK = "<think>"
END_THINK = "</think>"
DSML = "｜DSML｜"
# What a model writes to structure its reply, in every family. A vocabulary may hold each as one token.
REPLY_MARKERS = (
    THINK,
    END_THINK,
    DSML,
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁sep｜>",
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    "<tool_call>",
    "</tool_call>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
)
# Kimi K3 writes every boundary with these. Only the tokens are markup: spelled out, they are text, in a reply too.
ELEMENT_MARKERS = OPEN, CLOSE, SEP = "<|open|>", "<|close|>", "<|sep|>"
# Stands inside a marker that is to stay text. It is a lone surrogate, which no accepted input holds.
BREAK = "\ud800"
SEAM = "\ud802"  # likewise. Stands between two pieces of a prompt that are tokenised apart


@dataclass(frozen=True)
class Channels:
    """What encloses the parts of a reply."""

    think: str = THINK
    end_think: str = END_THINK
    answer: str = ""
    end_answer: str = ""
    end: str = ""  # of the whole, before the stop id


ELEMENTS = Channels(
    f"{OPEN}think{SEP}", f"{CLOSE}think{SEP}", f"{OPEN}response{SEP}", f"{CLOSE}response{SEP}", f"{CLOSE}message{SEP}"
)


class MarkerSet:
    """Searches for any of many strings, the longest first."""

    def __init__(self, markers: Iterable[str]) -> None:
        words = [marker for marker in set(markers) if len(marker) > 1]
        self._pattern = re.compile(f"({_prefix_tree(words)})" if words else "(?!)")

    def split(self, text: str) -> list[str]:
        """Text and markers in turn, text first."""
        return self._pattern.split(text)

    def disarm(self, text: str) -> str:
        """Puts a BREAK into every marker, overlapping ones too."""
        pieces, start = [], 0
        while match := self._pattern.search(text, start):
            pieces.append(text[start : match.start() + 1])
            start = match.start() + 1
        return BREAK.join([*pieces, text[start:]])


def _prefix_tree(words: Sequence[str]) -> str:
    """A flat alternation would try each of DeepSeek's thousand markers at every `<`."""
    tails: dict[str, list[str]] = {}
    for word in words:
        if word:
            tails.setdefault(word[0], []).append(word[1:])
    branches = [re.escape(head) + _prefix_tree(rest) for head, rest in tails.items()]
    if branches and "" in words:
        branches.append("")
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)


def partial_match_length(text: str, markers: Iterable[str]) -> int:
    """How many of the last characters could be the start of a marker, and so must be held back."""
    longest = 0
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest
