import numpy as np
import pytest

from latentserve import SamplingParams, StructuredOutputsParams

NAN = float("nan")
BAD = {
    "n": [0, 1.0, True, None],
    "temperature": [-0.1, NAN, float("inf"), "1", None, 10**400],
    "top_p": [0, 1.1, NAN],
    "top_k": [-2, 0.5],
    "min_p": [-0.1, 1.1],
    "presence_penalty": [2.1, NAN],
    "frequency_penalty": [-2.1],
    "repetition_penalty": [0, NAN],
    "logit_bias": [{"1": 1}, {1: NAN}, [1], dict.fromkeys(range(4097), 1)],
    "seed": [2**64, "1"],
    "max_tokens": [0, 1.5],
    "min_tokens": [-1, 17],
    "stop": ["", [""], [1], 1, ["a"] * 65, "a" * 1025],
    "stop_token_ids": [1, ["1"]],
    "ignore_eos": ["no"],
    "logprobs": [-1, True],
    "prompt_logprobs": [-1],
    "structured_outputs": [{"regex": "a"}],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_value_is_refused_by_name(name):
    for value in BAD[name]:
        with pytest.raises(ValueError, match=f"^{name} must be") as refused:
            SamplingParams(**{name: value})
        assert refused.value.param == name


def test_edges_and_numpy_values_are_accepted():
    params = SamplingParams(temperature=np.float32(0), top_k=-1, top_p=1, max_tokens=np.int64(1), stop=("a", "b"))
    assert params.stop_strings == ["a", "b"] and params.clone() == params


def test_stop_strings_need_text():
    with pytest.raises(ValueError, match="detokenize"):
        SamplingParams(stop="a", detokenize=False)


@pytest.mark.parametrize("fields", [{}, {"regex": "a", "json_object": True}, {"choice": []}, {"json": 5}])
def test_a_constraint_is_exactly_one_well_typed_field(fields):
    with pytest.raises(ValueError, match="structured_outputs"):
        StructuredOutputsParams(**fields)
