"""Inputs and outputs that are not plain files: pipes, and URLs for GET and PUT."""

import hashlib
import logging
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from typing import IO
from urllib.request import Request, urlopen

from latentserve.errors import ConfigError

logger = logging.getLogger("latentserve")

_TIMEOUT_SECONDS = 300  # of silence


def is_url(place: str) -> bool:
    return place.startswith(("http://", "https://"))


def shown(place: str) -> str:
    """A signed URL's query is a credential, and changes with each signing."""
    return place.partition("?")[0] if is_url(place) else place


@contextmanager
def failing_as(action: str) -> Iterator[None]:
    try:
        yield
    except (OSError, HTTPException, UnicodeError, OverflowError) as error:
        raise ConfigError(f"Cannot {action} ({getattr(error, 'strerror', None) or error}).") from None


def open_input(place: str, folder: str | None) -> IO[bytes]:
    """The input is read twice, so what cannot be is copied."""
    with failing_as(f"read {shown(place)}"):
        source = _open(place)
        if source.seekable():
            return source
        with source:
            copy = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (the caller closes it)
            shutil.copyfileobj(source, copy)
            if getattr(source, "length", None):  # http.client takes a short body for a whole one
                raise OSError("the download ended early")
        return copy


def _open(place: str) -> IO[bytes]:
    if is_url(place):
        return urlopen(place, timeout=_TIMEOUT_SECONDS)
    return sys.stdin.buffer if place == "-" else Path(place).open("rb")


def local_output(place: str, folder: str | None) -> Path:
    """For a URL, a file that a second run finds again."""
    if not is_url(place):
        return Path(place)
    return Path(folder or ".", f"latentserve-batch-{hashlib.sha256(shown(place).encode()).hexdigest()[:16]}.jsonl")


def upload(path: Path, url: str) -> None:
    with failing_as(f"upload {path}, which is kept for another run, to {shown(url)}"), path.open("rb") as file:
        headers = {"Content-Length": str(path.stat().st_size), "Content-Type": "application/octet-stream"}
        urlopen(Request(url, file, headers, method="PUT"), timeout=_TIMEOUT_SECONDS).close()
    path.unlink()
