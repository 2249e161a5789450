"""How MLA prefill divides a step's work: contexts into passes, queries into blocks, and perhaps keys into splits."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentserve.ops.batch import Span
from latentserve.ops.runtime.dispatch import to_device
from latentserve.ops.runtime.launch import cdiv

# Gathered contexts are padded with zeros to a multiple of this, so that keys are loaded without masks.
KEY_RUN = 128
SHORTEST_SPLIT = 2048  # keys
WAVES = 2  # of programs, that split-KV aims at. With one, the rounding would leave many multiprocessors idle.


class Block(NamedTuple):
    """One program's work for each head. Its i-th query's result goes to the row `out_row + i * splits`."""

    row: int  # of the first query
    position: int
    queries: int
    key_row: int  # in the pass
    key_position: int
    keys: int
    out_row: int
    splits: int = 1  # with one, a block goes on from the result of the pass before


class Pass(NamedTuple):
    key_runs: Tensor  # [runs, 3]: slot, first position, the context's length
    query_blocks: Tensor  # [blocks, 8]: the fields of `Block`


class Passes(NamedTuple):
    passes: list[Pass]
    partial_rows: int  # with split-KV, results go to this many rows of their own, to be merged
    splits: list[Tensor]  # then, for each span, [tokens, 2]: a token's first such row, and how many it has


def plan_passes(spans: list[Span], runs_per_pass: int, queries: int, room: float, device: torch.device) -> Passes:
    """`room` blocks fill the GPU. With 0, keys are never split."""
    runs, passes = _fill_passes(spans, runs_per_pass, queries)
    partial_rows, splits = 0, []
    if any(_split_counts(blocks, room) for blocks in passes):
        passes, of_token = _number_results([_split(blocks, room) for blocks in passes], spans[-1].rows.stop)
        partial_rows, splits = int(of_token[:, 1].sum()), [to_device(of_token[span.rows], device) for span in spans]
    # The longest blocks go first, so that the GPU does not end on them.
    tables = (to_device(sorted(blocks, key=lambda block: -block.keys), device) for blocks in passes)
    return Passes(
        [Pass(to_device(own, device), each) for own, each in zip(runs, tables, strict=True)], partial_rows, splits
    )


def _fill_passes(
    spans: list[Span], runs_per_pass: int, queries: int
) -> tuple[list[list[tuple[int, int, int]]], list[list[Block]]]:
    runs: list[list[tuple[int, int, int]]] = [[]]
    blocks: list[list[Block]] = [[]]
    for span in spans:
        start = 0
        while start < span.end:
            if len(runs[-1]) == runs_per_pass:
                runs.append([])
                blocks.append([])
            end = min(span.end, start + (runs_per_pass - len(runs[-1])) * KEY_RUN)
            for done in range(0, span.length, queries):
                row, position, count = span.row + done, span.start + done, min(queries, span.length - done)
                if (keys := min(end, position + count) - start) > 0:
                    blocks[-1].append(Block(row, position, count, len(runs[-1]) * KEY_RUN, start, keys, row))
            runs[-1] += [(span.slot, position, end) for position in range(start, end, KEY_RUN)]
            start = end
    return runs, blocks


def _split_counts(blocks: list[Block], room: float) -> list[int] | None:
    """None unless some block is much longer than a multiprocessor's share, as a few tokens after a long context are."""
    total = sum(block.keys for block in blocks)
    counts = [max(min(int(WAVES * room * block.keys / total), block.keys // SHORTEST_SPLIT), 1) for block in blocks]
    return counts if max(counts) > WAVES else None


def _split(blocks: list[Block], room: float) -> list[Block]:
    parts = []
    for block, count in zip(blocks, _split_counts(blocks, room) or [1] * len(blocks), strict=True):
        each = cdiv(block.keys, count * KEY_RUN) * KEY_RUN
        for done in range(0, block.keys, each):
            moved = block._replace(key_row=block.key_row + done, key_position=block.key_position + done)
            parts.append(moved._replace(keys=min(each, block.keys - done)))
    return parts


def _number_results(passes: list[list[Block]], tokens: int) -> tuple[list[list[Block]], np.ndarray]:
    """Give each token adjacent rows, one for every block of any pass that it is in."""
    of_token, seen = np.zeros((tokens, 2), np.int32), Counter[int]()
    for blocks in passes:
        for block in blocks:
            of_token[block.row : block.row + block.queries, 1] += 1
    of_token[:, 0] = of_token[:, 1].cumsum() - of_token[:, 1]

    def number(block: Block) -> Block:
        first, splits = of_token[block.row].tolist()
        seen[block.row] += 1
        return block._replace(out_row=first + seen[block.row] - 1, splits=splits)

    return [[number(block) for block in blocks] for blocks in passes], of_token
