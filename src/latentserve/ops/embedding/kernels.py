"""A step's first two kernels. Neither uses PDL, so every later kernel may read the batch without waiting."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.runtime.launch import cdiv, launch


@triton.jit(do_not_specialize=["tokens", "table_stride"])
def _locate_tokens(
    token_ids: tl.tensor,
    positions: tl.tensor,
    token_slots: tl.tensor,
    last_tokens: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    ids: tl.tensor,
    rows: tl.tensor,
    tokens: int,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = token < tokens
    slot, position = tl.load(token_slots + token, inside, other=-1), tl.load(positions + token, inside, other=0)
    given = tl.load(token_ids + token, inside, other=0)
    tl.store(ids + token, tl.where(given < 0, tl.load(last_tokens + tl.maximum(slot, 0)), given), inside)
    page = tl.load(page_table + slot * table_stride + position // PAGE, slot >= 0, other=0)
    tl.store(rows + token, tl.where(slot < 0, -1, page.to(tl.int64) * PAGE + position % PAGE), inside)


def locate_tokens(
    token_ids: Tensor, positions: Tensor, token_slots: Tensor, last_tokens: Tensor, page_table: Tensor, page_size: int
) -> tuple[Tensor, Tensor]:
    tokens = token_ids.shape[0]
    ids, rows = token_ids.new_empty(tokens), token_ids.new_empty(tokens, dtype=torch.int64)
    inputs = token_ids, positions, token_slots, last_tokens, page_table, page_table.stride(0)
    launch(_locate_tokens, (cdiv(tokens, 128),), *inputs, ids, rows, tokens, page_size, 128)
    return ids, rows


@triton.jit(do_not_specialize=["first_id", "held"])
def _embed(
    token_ids: tl.tensor,
    table: tl.tensor,
    table_stride: int,
    first_id: int,
    held: int,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(token_ids + token).to(tl.int64) - first_id
    row = tl.load(table + index * table_stride + columns, (columns < WIDTH) & (index >= 0) & (index < held), other=0)
    tl.store(out + token * WIDTH + columns, row, columns < WIDTH)


def embed(token_ids: Tensor, table: Tensor, first_id: int = 0) -> Tensor:
    tokens, (held, width) = token_ids.shape[0], table.shape
    out = table.new_empty(tokens, width)
    launch(_embed, (tokens, cdiv(width, 1024)), token_ids, table, table.stride(0), first_id, held, out, width, 1024)
    return out
