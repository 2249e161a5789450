"""`get_tokenizer()` against transformers' tokenizer for the same files."""

import numpy as np
import pytest
from transformers import PreTrainedTokenizerFast

from latentserve.frontend.inputs import ModelText, TextOptions
from latentserve.frontend.tokenizer_view import TokenizerView
from latentserve.options import EngineOptions
from tests.server.harness import HELLO, write_model

TEXTS = ["Hello wörld 你好", "", " a\nb"]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"))
    return TokenizerView(ModelText(EngineOptions(str(folder)), TextOptions())), PreTrainedTokenizerFast.from_pretrained(
        folder
    )


@pytest.mark.parametrize(
    "use",
    [
        lambda t: dict(t(TEXTS[0])),
        lambda t: t(TEXTS, add_special_tokens=False, truncation=False, return_attention_mask=False).input_ids,
        lambda t: t(TEXTS, truncation=True, max_length=3)["attention_mask"],
        lambda t: t.batch_decode([[*ids, t.eos_token_id] for ids in t(TEXTS).input_ids], skip_special_tokens=True),
        lambda t: t.batch_decode(np.array([[70, 71], [72, t.eos_token_id]]), clean_up_tokenization_spaces=False),
        lambda t: t.decode(np.int64(70)),
        lambda t: (t.tokenize(TEXTS[0]), t.convert_tokens_to_ids(t.tokenize(TEXTS[0]))),
        lambda t: [t.convert_tokens_to_ids(token) for token in (t.eos_token, "Ġ", "no such token")],
        lambda t: (
            t.convert_ids_to_tokens(70),
            t.convert_ids_to_tokens([70, t.eos_token_id], skip_special_tokens=True),
        ),
        lambda t: [getattr(t, f"{kind}_token{end}") for kind in ("bos", "eos", "pad", "unk") for end in ("", "_id")],
        lambda t: (len(t), t.get_vocab(), t.eos_token_id in t.all_special_ids, t.eos_token in t.all_special_tokens),
        lambda t: t.apply_chat_template([HELLO, HELLO], add_generation_prompt=True, return_dict=True)["input_ids"],
        lambda t: t.apply_chat_template(HELLO, chat_template="{{ messages[0].content }}{{ a }}", a=1, tokenize=False),
    ],
)
def test_it_answers_as_transformers_does(both, use):
    assert use(both[0]) == use(both[1])


def test_what_it_cannot_do_is_refused(both):
    for name, value in (("return_tensors", "pt"), ("padding", True)):
        for method, argument in ((both[0], TEXTS), (both[0].apply_chat_template, HELLO)):
            with pytest.raises(ValueError, match=name):
                method(argument, **{name: value})
