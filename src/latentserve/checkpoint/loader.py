"""Weights on request: layers ask for tensors, each is checked and allocated, and all are filled at the end."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.checkpoint.shards import Stored
from latentserve.checkpoint.stream import Copy, stream
from latentserve.errors import ConfigError
from latentserve.ops.weight import Weight

Draw = Callable[[Tensor, torch.Generator], object]  # fills a dummy tensor
_PLAIN_DTYPES = ("BF16", "F16", "F32")
_INTEGER_DTYPES = ("I32", "I64")


def constant(value: float) -> Draw:
    return lambda tensor, _: tensor.fill_(value)


def normal(deviation: float) -> Draw:
    return lambda tensor, generator: tensor.normal_(0, deviation, generator=generator)


class Part(NamedTuple):
    """Some rows and columns of one stored matrix."""

    module: str  # the matrix is `module`.weight
    shape: tuple[int, int]  # of the whole matrix
    rows: range
    columns: range


class Loader:
    """With no headers it draws dummy weights. On the meta device it only checks and counts."""

    def __init__(self, headers: dict[str, Stored] | None, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.bytes = 0
        self._headers = headers
        self._unclaimed = set(headers or ())
        self._copies: list[Copy] = []
        self._draws: list[tuple[Tensor, Draw]] = []

    def has(self, name: str) -> bool:
        return self._headers is not None and name in self._headers

    def ignore(self, pattern: str) -> None:
        """Accept, without reading them, the tensors whose whole name matches."""
        self._unclaimed -= set(filter(re.compile(pattern).fullmatch, self._unclaimed))

    def stackable(self, first: Part, second: Part) -> bool:
        """Whether one matrix can hold both parts."""
        return len(first.columns) == len(second.columns)

    def matrix(self, parts: Sequence[Part], *, gain: float = 1.0, quantisable: bool = True) -> Weight:
        """The parts, stacked by rows. Dummy values have the deviation `gain / sqrt(fan in)`."""
        rows, columns = sum(len(part.rows) for part in parts), len(parts[0].columns)
        values = self._allocate((rows, columns), self.dtype, normal(gain * parts[0].shape[1] ** -0.5))
        if self._headers is not None:
            for part, target in zip(parts, values.split([len(part.rows) for part in parts]), strict=True):
                source = self._claim(f"{part.module}.weight", [part.shape], _PLAIN_DTYPES)
                index = slice(part.rows.start, part.rows.stop), slice(part.columns.start, part.columns.stop)
                self._copies.append(Copy(source, index, target.copy_, target.nbytes))
        return Weight(values, rows, columns)

    def tensor(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        draw: Draw,
        *,
        rows: range | None = None,
        stored_as: Sequence[tuple[int, ...]] = (),
    ) -> Tensor:
        """An unquantised tensor, or some of its rows. `stored_as` lists other shapes that hold the same elements."""
        rows = range(shape[0]) if rows is None else rows
        target = self._allocate((len(rows), *shape[1:]), dtype, draw)
        if self._headers is not None:
            kinds = _PLAIN_DTYPES if dtype.is_floating_point else _INTEGER_DTYPES
            source, kept = self._claim(name, [shape, *stored_as], kinds), slice(rows.start, rows.stop)
            self._copies.append(Copy(source, (), lambda whole: target.copy_(whole.view(shape)[kept]), target.nbytes))
        return target

    def check_all_claimed(self) -> None:
        if self._unclaimed:
            first, *others = sorted(self._unclaimed)
            more = f" (and {len(others)} more)" if others else ""
            raise ConfigError(
                f"The checkpoint has the tensor {first}{more}, which this model does not use. "
                "Check that config.json belongs to these weights."
            )

    def fill(self, seed: int) -> None:
        if self._headers is not None:
            stream(self._copies)
        generator = torch.Generator(self.device).manual_seed(seed)
        for tensor, draw in self._draws:
            draw(tensor, generator)

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype, draw: Draw) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        self.bytes += tensor.nbytes
        if self._headers is None:
            self._draws.append((tensor, draw))
        return tensor

    def _claim(self, name: str, shapes: Sequence[tuple[int, ...]], dtypes: Sequence[str]) -> Stored:
        stored = (self._headers or {}).get(name)
        if stored is None:
            problem = f"The checkpoint lacks the tensor {name}"
        elif stored.dtype not in dtypes:
            problem = f"Tensor {name} is stored as {stored.dtype}, not as {' or '.join(dtypes)}"
        elif stored.shape not in shapes:
            problem = f"Tensor {name} has the shape {list(stored.shape)}, but the config implies {list(shapes[0])}"
        else:
            self._unclaimed.discard(name)
            return stored
        raise ConfigError(f"{problem}. Check that config.json belongs to these weights, or download them again.")
