"""What the decoder and the piecewise graphs rely on in every block."""

import pytest

from latentserve import SamplingParams
from latentserve.layers.builder import Block
from latentserve.models.decoder import Decoder
from tests.support.batches import as_pieces_see
from tests.support.checkpoints import random_prompts
from tests.support.tiny import KINDS, assert_same, run, tiny_llm


def test_a_block_must_say_whether_piecewise_graphs_can_hold_it():
    class Silent(Block):
        def __call__(self, x, batch, cache, residual):
            return x

    with pytest.raises(TypeError, match="piecewise"):
        Silent()


@pytest.mark.parametrize("kind", KINDS)
def test_piecewise_blocks_need_only_the_graphs_inputs_outside_their_gaps(kind, monkeypatch):
    prompts, params = random_prompts(1, 40), SamplingParams(temperature=0, max_tokens=3, logprobs=1)
    join, piecewise = Decoder._join, set()

    def join_blindly(decoder, block, x, batch, cache, residual):
        piecewise.add(block.piecewise)
        return join(decoder, block, x, as_pieces_see(batch) if block.piecewise else batch, cache, residual)

    with tiny_llm(kind, enable_prefix_caching=False) as llm:
        expected = run(llm, prompts, params)
        monkeypatch.setattr(Decoder, "_join", join_blindly)
        assert_same(run(llm, prompts, params), expected, tolerance=0)
    assert all(piecewise) == (kind != "grouped")
