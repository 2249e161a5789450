"""The path through graphs, with its padding and its reused buffers, on stand-ins that need no GPU."""

from types import SimpleNamespace

import pytest
import torch

from latentserve import SamplingParams
from latentserve.parallel.place import ALONE
from latentserve.runner.graphs import Graph
from latentserve.runner.inputs import StepInputs
from latentserve.runner.startup.warmup import distinct_blocks
from tests.speculation.scripts import speculative
from tests.support.checkpoints import random_prompts
from tests.support.tiny import assert_same, run, tiny_llm


def excerpt_of(runner, place=ALONE):
    return runner.decoder.excerpt(distinct_blocks(runner.decoder, place))


def pretend_to_capture(shapes, forward, device, rehearse=None):
    def graph(shape):
        packed = torch.from_numpy(StepInputs([]).pack(shape))
        if rehearse:
            rehearse(packed, shape)
        hidden = forward(packed, shape).clone()
        return Graph(shape, packed, hidden, SimpleNamespace(replay=lambda: hidden.copy_(forward(packed, shape))))

    return [graph(shape) for shape in shapes]


@pytest.mark.parametrize(
    ("kind", "method"), [("latent", "mtp"), ("pooled", "mtp"), ("compressed", "mtp"), ("delta", "draft_model")]
)
def test_graphs_change_neither_output_nor_drafts(monkeypatch, scripts, kind, method):
    for module in ("runner", "drafter"):
        monkeypatch.setattr(f"latentserve.runner.{module}.capture", pretend_to_capture)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    prompts = random_prompts(3, 40, 9)
    params = [SamplingParams(seed=seed, max_tokens=10 + 3 * seed, logprobs=0) for seed in range(3)]
    plain = run(tiny_llm(kind), prompts, params)
    for seed, result in enumerate(plain):
        scripts.add(seed, result, seed + 1)
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 14, "async_scheduling": True}
    llm = tiny_llm(kind, speculative_config=speculative(method, 3), **options)
    run(llm, prompts, params)
    eager, scripts.first_logits = scripts.first_logits, {}
    runner = llm._core.executor._started.runner
    runner.capture_graphs(runner.graph_shapes(16), excerpt_of(runner))
    assert_same(run(llm, prompts, params), plain)
    torch.testing.assert_close(scripts.first_logits, eager, atol=1e-4, rtol=0)
