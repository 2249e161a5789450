"""Weights on request: layers ask for tensors, each is checked and allocated, and all are filled at the end."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from latentserve.checkpoint import fillers
from latentserve.checkpoint.blocks import Part, common_block, count_blocks, cuts_below
from latentserve.checkpoint.fillers import W
from latentserve.checkpoint.formats import Format
from latentserve.checkpoint.scheme import Rule, Scheme
from latentserve.checkpoint.shards import Stored
from latentserve.checkpoint.stream import Copy, plain_copies, stream
from latentserve.checkpoint.tables import SCALED_COLUMNS, HostTable, fill_tables
from latentserve.errors import ConfigError
from latentserve.ops.weight import Quantised, Weight

Init = Callable[[Tensor, torch.Generator], object]  # fills a dummy tensor
# Finds memory for a matrix, which it gets on the meta device. Returns the matrix as kernels read it, and the pieces to
# fill: consecutive runs of its rows, on the device or in host memory.
Housing = Callable[[Any], tuple[Any, list[Any]]]
_PLAIN_DTYPES = ("BF16", "F16", "F32")
_INTEGER_DTYPES = ("I32", "I64")
_REMEDY = "Check that config.json belongs to these weights, or download them again."
_SINGLE_VALUE = [(1,), (), (1, 1)]


def constant(value: float) -> Init:
    return lambda tensor, _: tensor.fill_(value)


def normal(deviation: float) -> Init:
    return lambda tensor, generator: tensor.normal_(0, deviation, generator=generator)


class Loader:
    """With no headers it makes dummy weights. On the meta device it only checks and counts."""

    def __init__(
        self, headers: dict[str, Stored] | None, device: torch.device, dtype: torch.dtype, scheme: Scheme | None = None
    ) -> None:
        self.device, self.dtype, self.scheme = device, dtype, scheme or Scheme()
        self.bytes = 0
        # What an unquantised checkpoint would hold, by name: the whole shape, the dtype, and its dummy values.
        self.requested: dict[str, tuple[tuple[int, ...], torch.dtype, Init]] = {}
        self.tables: list[HostTable] = []  # their bytes are not among those above
        self._headers = headers
        self._unclaimed = set(headers or ())
        self._copies: list[Copy] = []
        self._inits: list[Callable[[torch.Generator], object]] = []

    def has(self, name: str) -> bool:
        return self._headers is not None and name in self._headers

    def ignore(self, pattern: str) -> None:
        """Accept, without reading them, the tensors whose whole name matches."""
        matches = re.compile(pattern).fullmatch
        self._unclaimed = {name for name in self._unclaimed if not matches(name)}

    def stackable(self, first: Part, second: Part) -> bool:
        """Whether one matrix can hold both parts, without a change of format or scale blocks below 32 columns."""
        if len(first.columns) != len(second.columns) or self._format(first) != self._format(second):
            return False
        format = self._format(first)
        if format is None:
            return True
        return format.activations != "static" and not cuts_below(format, [first, second], 32)

    def matrix(
        self, parts: Sequence[Part], *, gain: float = 1.0, quantisable: bool = True, housing: Housing | None = None
    ) -> Weight:
        """The parts, stacked by rows. Dummy values have the deviation `gain / sqrt(fan in)`.

        The matrix is plain if it is not `quantisable` or its parts differ in format: quantised parts are then expanded.
        """
        shape = sum(len(part.rows) for part in parts), len(parts[0].columns)
        deviation = gain * parts[0].shape[1] ** -0.5
        requests = {whole: (whole, self.dtype, normal(deviation)) for whole in {part.shape for part in parts}}
        self.requested |= {f"{part.module}.weight": requests[part.shape] for part in parts}
        format, *others = {self._format(part) for part in parts}
        if quantisable and format is not None and not others:
            return self._quantised(parts, shape, format, deviation, housing)
        whole = Weight(self._allocate(shape, self.dtype, housed=housing is not None), *shape)
        weight, pieces = housing(whole) if housing else (whole, [whole])
        if self._headers is None:
            self._draw_later(whole, pieces, lambda target, generator: normal(deviation)(target.values, generator))
            return weight
        for part, target in zip(parts, fillers.split(pieces, parts), strict=True):
            if source := self._claim_quantised(part):
                self._copies.append(fillers.copy_expanded(source, target.values, self.device))
            else:
                self._copies += plain_copies(self._claim_plain(part), part.slices(), target.values)
        return weight

    def scales(self, names: Sequence[str], factor: float) -> Tensor:
        """The single scales of these names, times the factor: [len(names)] float32."""
        scales = self._allocate((len(names),), torch.float32)
        for name, target in zip(names, scales.split(1), strict=True):
            self._copies += fillers.copy_largest_scale([self._claim_single(name)], target, factor)
        return scales

    def tensor(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        init: Init,
        *,
        rows: range | None = None,
        stored_as: Sequence[tuple[int, ...]] = (),
        below: int | None = None,
    ) -> Tensor:
        """An unquantised tensor, or some of its rows. `stored_as` lists other shapes that begin with the same elements.

        A tensor of indices, which kernels use as addresses, must lie in `range(below)`.
        """
        self.requested[name] = shape, dtype, init
        rows = range(shape[0]) if rows is None else rows
        target = self._allocate((len(rows), *shape[1:]), dtype, init)

        def place(whole: Tensor) -> None:
            if below is not None and not 0 <= whole.min().item() <= whole.max().item() < below:
                raise ConfigError(f"Tensor {name} has indices outside 0 to {below - 1}. {_REMEDY}")
            target.copy_(whole.reshape(-1, *shape[1:])[rows.start : rows.stop])

        if self._headers is not None:
            kinds = _PLAIN_DTYPES if dtype.is_floating_point else _INTEGER_DTYPES
            stored = self._claim(name, [shape, *stored_as], kinds)
            if stored.shape == shape and below is None:
                self._copies += plain_copies(stored, (slice(rows.start, rows.stop),), target)
            else:
                self._copies.append(Copy(stored, (), place, target.nbytes))
        return target

    def table(self, module: str, shape: tuple[int, int], rows: range) -> HostTable:
        """Some rows of a matrix that stays in host memory: plain, or in FP8 with E8M0 scales."""
        name = f"{module}.weight"
        self.requested[name] = shape, self.dtype, normal(1)
        if self._headers is None:
            plain = self.scheme.on_load or self.scheme.declared(module) is None
            table = HostTable(rows, shape[1], self.dtype if plain else torch.float8_e4m3fn)
        else:
            stored = [self._claim(name, [shape], (*_PLAIN_DTYPES, "F8_E4M3"))]
            if stored[0].dtype == "F8_E4M3":
                stored.append(self._claim(f"{module}.scale", [(shape[0], shape[1] // SCALED_COLUMNS)], ["F8_E8M0"]))
            table = HostTable(rows, shape[1], stored[0].torch_dtype, stored)
        self.tables.append(table)
        return table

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
        for init in self._inits:
            init(generator)
        fill_tables(self.tables, seed)  # last, so that reading the weights does not push them out of memory

    def _allocate(
        self, shape: tuple[int, ...], dtype: torch.dtype, init: Init | None = None, housed: bool = False
    ) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="meta" if housed else self.device)
        self.bytes += tensor.nbytes
        if self._headers is None and init:
            self._inits.append(partial(init, tensor))
        return tensor

    def _draw_later(self, whole: W, pieces: list[W], draw: Callable[[W, torch.Generator], object]) -> None:
        device = self.device
        self._inits.append(
            lambda generator: fillers.fill_through(device, whole, pieces, lambda to: draw(to, generator))
        )

    def _rule(self, part: Part) -> Rule | None:
        if self._headers is None or self.scheme.on_load:
            return self.scheme.declared(part.module)
        return self.scheme.recognised(part.module, self._headers)

    def _format(self, part: Part) -> Format | None:
        rule = self._rule(part)
        return None if rule is None else rule.format

    def _quantised(
        self, parts: Sequence[Part], shape: tuple[int, int], format: Format, deviation: float, housing: Housing | None
    ) -> Quantised:
        block = common_block(format, parts)
        sources = [source for part in parts if (source := self._claim_quantised(part))]
        stacked = partial(self._allocate, housed=housing is not None)
        values = stacked((shape[0], shape[1] // format.packing), format.dtype)
        scale_dtype = format.scale_dtype({source.scales.dtype for source in sources})
        scales = stacked(count_blocks(shape, block), scale_dtype)
        input_scale = self._allocate((1,), torch.float32) if format.activations == "static" else None
        row_scales = stacked(shape[:1], torch.float32) if format.row_scale_factor else None
        whole = Quantised(values, *shape, format, scales, block, input_scale, row_scales)
        weight, pieces = housing(whole) if housing else (whole, [whole])
        if self._headers is None:
            self._draw_later(
                whole, pieces, lambda target, generator: fillers.fill_dummy(target, format, deviation, generator)
            )
        elif self.scheme.on_load:
            for part, target in zip(parts, fillers.split(pieces, parts), strict=True):
                self._copies.append(fillers.copy_quantising(self._claim_plain(part), part, target, self.device))
        else:
            for source, target in zip(sources, fillers.split(pieces, parts), strict=True):
                self._copies += fillers.copy_stored(source, target, self.device)
            if input_scale is not None:  # the parts share one quantised input, so the largest scale serves, as in vLLM
                stored = [source.input_scale for source in sources if source.input_scale]
                self._copies += fillers.copy_largest_scale(stored, input_scale)
        return weight

    def _claim_quantised(self, part: Part) -> fillers.Source | None:
        """None if the part is not stored in a format."""
        rule = None if self._headers is None or self.scheme.on_load else self._rule(part)
        if rule is None:
            return None
        format, prefix = rule.format, f"{part.module}."
        values = self._claim(prefix + rule.values.name, [rule.values.shape(*part.shape)], [rule.values.dtype])
        names = [prefix + name for name in rule.scale_names]
        blocks = count_blocks(part.shape, format.block)
        shapes = [blocks, *_SINGLE_VALUE] if blocks == (1, 1) else [blocks[::-1] if rule.values.transposed else blocks]
        scales = self._claim(next(filter(self.has, names), names[0]), shapes, format.stored_scale_dtypes)
        input_scale = self._claim_single(prefix + "input_scale") if format.activations == "static" else None
        self._unclaimed -= {prefix + name for name in (*format.unread_names, *rule.unread_names)}
        source = fillers.Source(part, rule, values, scales, input_scale)
        if zeros := rule.zeros:
            source = source._replace(zeros=self._claim(prefix + zeros.name, [zeros.shape(*blocks)], [zeros.dtype]))
        if rule.matrix_scale:
            source = source._replace(matrix_scale=self._claim_single(prefix + rule.matrix_scale.name))
        if rule.group_index_name and self.has(name := prefix + rule.group_index_name):
            self._copies.append(fillers.check_group_index(self._claim(name, [part.shape[1:]], _INTEGER_DTYPES), format))
        return source

    def _claim_plain(self, part: Part) -> Stored:
        return self._claim(f"{part.module}.weight", [part.shape], _PLAIN_DTYPES)

    def _claim_single(self, name: str) -> Stored:
        return self._claim(name, _SINGLE_VALUE, _PLAIN_DTYPES)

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
        raise ConfigError(f"{problem}. {_REMEDY}")
