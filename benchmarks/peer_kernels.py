"""Time the peers of the kernel table, on a Hopper GPU: python -m benchmarks.peer_kernels

Needs vLLM 0.26.0, whose wheel holds FlashAttention-3, FlashMLA and DeepGEMM, and flash-linear-attention 0.6.2.
"""

from collections.abc import Iterator
from functools import partial

import torch
from fla.ops.kda import chunk_kda, fused_recurrent_kda
from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
from vllm.third_party import deep_gemm
from vllm.v1.attention.ops.flashmla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata
from vllm.vllm_flash_attn import flash_attn_varlen_func

from benchmarks.timing import Case, rand, report

PAGE, RANK, ROW = 64, 512, 576
flash_attention_3 = partial(flash_attn_varlen_func, causal=True, fa_version=3)


def decode(heads: int, sequences: int, context: int) -> Iterator[Case]:
    pages = sequences * context // PAGE
    caches = [rand(pages, PAGE, 1, ROW) for _ in range(4)]
    table = torch.randperm(pages, dtype=torch.int32).view(sequences, -1)
    lengths = torch.full((sequences,), context, dtype=torch.int32)
    starts = torch.arange(sequences + 1, dtype=torch.int32)
    q, plan = rand(sequences, 1, heads, ROW), get_mla_metadata()[0]
    name = f"MLA decode, {heads} heads, batch {sequences}, {context} cached"
    calls = [partial(flash_mla_with_kvcache, q, cache, table, lengths, RANK, plan) for cache in caches]
    yield Case(f"{name}, FlashMLA", calls)
    attend = partial(flash_attention_3, seqused_k=lengths, q_v=q[:, 0, :, :RANK], block_table=table)
    calls = [partial(attend, q[:, 0, :, RANK:], c[..., RANK:], c[..., :RANK], 1, starts, context) for c in caches]
    yield Case(f"{name}, FlashAttention-3", calls)


def prefill(heads: int, sequences: int, length: int) -> Case:
    q, k, v = (rand(sequences * length, heads, width) for width in (192, 192, 128))
    starts = torch.arange(sequences + 1, dtype=torch.int32) * length
    call = partial(flash_attention_3, q, k, v, length, starts, length, starts)
    return Case(f"MLA prefill, {heads} heads, {sequences} x {length}, FlashAttention-3", [call])


def experts(tokens: int, number: int = 64, hidden: int = 2048, width: int = 1408, chosen: int = 6) -> Case:
    gate_up, down, x = rand(number, 2 * width, hidden) * 0.02, rand(number, hidden, width) * 0.02, rand(tokens, hidden)
    routes = [torch.rand(tokens, number).topk(chosen) for _ in range(8)]
    touched = sum(len(route.indices.unique()) for route in routes) / len(routes)
    calls = [partial(fused_experts, x, gate_up, down, route.values, route.indices) for route in routes]
    return Case(f"Experts, {tokens} tokens, vLLM", calls, touched * 3 * hidden * width * 2)


def sparse_prefill(tokens: int = 4096, context: int = 32768, kept: int = 2048) -> Case:
    chosen = torch.rand(tokens, 1, context).topk(kept).indices.int()
    call = partial(flash_mla_sparse_fwd, rand(tokens, 128, ROW), rand(context, 1, ROW), chosen, 0.07)
    return Case(f"Sparse prefill, {tokens} tokens, context {context}, FlashMLA", [call])


def fp8_matmul(tokens: int, rows: int = 7168, columns: int = 16384) -> Case:
    fp8 = torch.float8_e4m3fn
    weights = [(rand(rows, columns).to(fp8), torch.rand(rows // 128, columns // 128)) for _ in range(2)]
    x, out = (rand(tokens, columns).to(fp8), torch.rand(columns // 128, tokens).T), rand(tokens, rows)
    calls = [partial(deep_gemm.fp8_gemm_nt, x, weight, out) for weight in weights]
    return Case(f"FP8 {tokens} x {rows} x {columns}, DeepGEMM", calls)


def delta_attention(heads: int = 32, width: int = 128) -> Iterator[Case]:
    def inputs(sequences: int, length: int) -> list[Tensor]:
        q, k, v, gate = (rand(sequences, length, heads, width) for _ in range(4))
        return [q, k, v, torch.nn.functional.logsigmoid(gate.float()), rand(sequences, length, heads).sigmoid()]

    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    step, states = inputs(128, 1), torch.randn(2, 128, heads, width, width)
    calls = [partial(fused_recurrent_kda, *step, initial_state=state, **options) for state in states]
    yield Case("KDA, 128 x 1 tokens, flash-linear-attention", calls)
    yield Case("KDA, 1 x 8192 tokens, flash-linear-attention", [partial(chunk_kda, *inputs(1, 8192), **options)])


def cases() -> Iterator[Case]:
    for sizes in [(16, 1, 32768), (16, 64, 1024), (16, 128, 4096), (128, 128, 4096)]:
        yield from decode(*sizes)
    yield prefill(16, 8, 1024)
    yield prefill(16, 1, 16384)
    yield from map(experts, (1, 8, 64, 256, 8192))
    yield sparse_prefill()
    yield from map(fp8_matmul, (16, 4096))
    yield from delta_attention()


if __name__ == "__main__":
    torch.set_default_device("cuda")
    report(cases())
