"""In bfloat16, splitting a model over ranks must not cost accuracy."""

from functools import reduce

import pytest
import torch

from latentserve.cli.check import errors_from_float32, generate
from latentserve.models import builtin
from tests.support import ranks

# Deep, and with block outputs that are small beside the residual, as in trained models: there the order of sums tells.
THIN = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 8}
THIN |= {"moe_intermediate_size": 32, "n_routed_experts": 2, "num_experts_per_tok": 2, "num_attention_heads": 4}
THIN |= {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "v_head_dim": 16}


def ring_all_reduce(group, x):
    """Rounds after every hop, as NCCL does."""
    return x.copy_(reduce(torch.add, group._swap(x.clone())))


@pytest.mark.parametrize("kind", ["mla", "gqa"])
def test_two_and_four_ranks_are_as_near_float32_as_one(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(builtin, "_GAINS", {})
    folder = builtin.write_checkpoint(tmp_path, builtin.CONFIGS[kind] | THIN)
    monkeypatch.setattr(ranks, "stored_model", lambda kind: folder)
    monkeypatch.setattr(ranks.Threads, "all_reduce", ring_all_reduce)

    def mean_error(size):
        with ranks.threaded_llm(kind, dtype="bfloat16", tensor_parallel_size=size, max_num_batched_tokens=1024) as llm:
            results = generate(llm, 256, [(128,) * 8], 1)
        return errors_from_float32(folder, {"device": "cpu"}, results)[0].mean().item()

    one, two, four = map(mean_error, (1, 2, 4))
    print(f"{kind}: mean error {one:.5f} on one rank, {two:.5f} on two, {four:.5f} on four")
    assert max(two, four) < 1.1 * one  # the ratio of two means of 1016 errors has a standard deviation of 0.03
