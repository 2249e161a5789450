"""Terminals for a schema's strings: raw, or in JSON, where a character may be escaped."""

import json
import re
from functools import cache, lru_cache

from latentserve.text.grammar.lark import ANY_TEXT, either, quoted, regex, times
from latentserve.text.grammar.values import String

_UNESCAPED = r'[^"\\\x00-\x1F]'
_SHORT_ESCAPES = {'"': '"', "\\": r"\\", "/": r"\/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_SURROGATE_PAIR = r"\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})"
_ESCAPED = (
    rf'\\["\\\/bfnrt]|{_SURROGATE_PAIR}|\\u(?i:d[0-7][0-9a-f]{{2}}|[1-9a-cef][0-9a-f]{{3}}|0[1-9a-f][0-9a-f]{{2}})'
)
CHARACTER = rf"/{_UNESCAPED}|{_ESCAPED}|\\u00(?i:[0-9a-f]{{2}})/"
# Without escapes of printable ASCII, by which an unlisted key could pass for a listed one.
KEY_CHARACTER = rf"/{_UNESCAPED}|{_ESCAPED}|\\u00(?i:[0189a-f][0-9a-f]|7f)/"

_CLASS = r"\[\^?\]?(?:\\.|\[(?:\\.|[^\]\\])*\]|[^\]\\])*\]"
_SYNTAX = r"\(\?(?:P?<\w+>|[a-zA-Z-]*[:)])|[()|^$*+?]|\{\d*,?\d*\}|\\[AzbB]"
_REGEX_PART = re.compile(
    rf"({_SYNTAX})|({_CLASS}|\\[pPxu]\{{[^}}]*\}}|\\u\w{{4}}|\\x\w{{2}}|\\[pP]\w|\\.|.)", re.DOTALL
)

_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
# llguidance has more, but only between quotes.
RAW_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": r"[\w%+'-]+(\.[\w%+'-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


def raw_string(string: String) -> str:
    conditions = [raw_search(pattern) for pattern in string.patterns]
    conditions += [regex(RAW_FORMATS[name]) for name in string.formats if name in RAW_FORMATS]
    if string.least or string.most is not None:
        conditions.append(f"/(?s:.{times(string.least, string.most)})/")
    return f"({' & '.join(conditions) or ANY_TEXT})"


def raw_search(pattern: str) -> str:
    return _search(pattern, ANY_TEXT, escapes=False)


def json_search(pattern: str, character: str) -> str:
    """For the text between the quotes. `character` names the terminal CHARACTER."""
    return _search(pattern, f"{character}*", escapes=True)


def json_literal(text: str) -> str:
    """With its quotes. What JSON writers differ on may be written either way."""
    if text.isascii() and text.isprintable() and "/" not in text:
        return quoted(json.dumps(text))
    parts = []
    for character in text:
        forms = {json.dumps(character, ensure_ascii=flag)[1:-1] for flag in (True, False)}
        forms |= {form.upper().replace(r"\U", r"\u") for form in forms if form.startswith(r"\u")}
        parts.append(either(map(quoted, sorted(forms | {r"\/"} if character == "/" else forms))))
    return f'("\\"" {" ".join(parts)} "\\"")'


def _search(pattern: str, filler: str, escapes: bool) -> str:
    """A pattern may match anywhere in the string, unless it is anchored."""
    options: list[list[tuple[str, str]]] = [[]]
    depth = 0
    for syntax, atom in _REGEX_PART.findall(regex(pattern)[1:-1]):
        depth += syntax.startswith("(") - syntax.endswith(")")
        if (syntax, depth) == ("|", 0):
            options.append([])
        else:
            options[-1].append((syntax, atom))
    flags = "".join(re.findall(r"^\(\?[a-zA-Z]+\)", pattern))
    terminals = []
    for parts in options:
        inner = [syntax for syntax, _ in parts if not syntax.startswith(("(", ")"))] or [""]
        body = "".join(syntax or (_escapable(atom, flags) if escapes else atom) for syntax, atom in parts)
        before, after = "" if inner[0] in ("^", r"\A") else filler, "" if inner[-1] in ("$", r"\z") else filler
        terminals.append(f"{before} /{flags}(?:{body})/ {after}")
    return either(terminals)


@lru_cache(1024)
def _escapable(atom: str, flags: str) -> str:
    """A regex for one character of a class, as JSON may write it. llguidance's own knows no `\\u00eb`."""
    import regex as engine  # type: ignore[import-untyped]  # its classes are Rust's, with `\p{L}` and nested sets

    members = (r"[\s\S]" if "s" in flags else r"[^\n]") if atom == "." else rf"\{atom}" if atom in "]-&~}" else atom
    forms = [f"[{members}&&{_UNESCAPED}]"]
    try:
        runs = engine.compile(f"{flags}(?:{atom})+", engine.V1)
    except engine.error:
        return forms[0]
    forms += [rf"(?-i:\\{letter})" for character, letter in _SHORT_ESCAPES.items() if runs.match(character)]
    codes = bytearray(0x10000)
    for run in runs.finditer(_basic_plane()):
        codes[run.start() : run.end()] = b"\1" * len(run[0])
    codes[0x20:0x7F], codes[0xD800:0xE000] = bytes(0x5F), bytes(0x800)
    if 1 in codes:
        forms.append(rf"(?-i:\\u)(?i:{_hex_digits(bytes(codes))})")
    if runs.fullmatch("\U00010000\U0001f600\U00020000\U0010ffff"):
        forms.append(f"(?-i:{_SURROGATE_PAIR})")
    return f"(?:{'|'.join(forms)})"


@cache
def _basic_plane() -> str:
    return "".join(map(chr, range(0x10000)))


def _hex_digits(flags: bytes) -> str:
    """A regex for the indices, in hexadecimal, of the flags that are set. There are 16**n of them, for n digits."""
    if 0 not in flags:
        return "[0-9a-f]" * (len(flags).bit_length() // 4)
    size = len(flags) // 16
    heads: dict[str, str] = {}  # first digits, by what follows them
    for digit in range(16):
        if 1 in (part := flags[digit * size :][:size]):
            tail = _hex_digits(part)
            heads[tail] = f"{heads.get(tail, '')}{digit:x}"
    return f"(?:{'|'.join(f'[{digits}]{tail}' for tail, digits in heads.items())})"
