"""What the n-gram tables were trained with, and no checkpoint stores."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.shapes import shape
from latentserve.models.ngrams import token_classes
from latentserve.models.raw_config import RawConfig
from latentserve.models.registry import read_architecture


def test_the_published_sizes_and_multipliers():
    layers = read_architecture(RawConfig(shape("deepseek-v4.1-flash"))).ngrams.layers
    assert [sum(layers[index].sizes) for index in (1, 14)] == [384006168, 384016682]
    assert layers[1].multipliers == (76632096046245, 4839876093313, 35959672319349, 73987337458391)
    assert layers[14].multipliers == (67716810739261, 51510806800915, 30921347202721, 82619226485591)


def test_classes_ignore_case_accents_and_spacing():
    alike = [["cafe", " Café", "CAFE\u0301\n"], ["a b", "A\t\n b"], [" ", "\n\n", "\t"], ["fi", "\ufb01"], ["\u0301"]]
    alike += [["\u0300"], ["ΟΣ", "\u03bf\u03c3"], ["ος"], ["x"], ["x\x1f"]]
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [spell.pre_tokenize_str(text)[0][0] for group in alike for text in group]
    pieces += ["Ã", "ã"]  # the first bytes of two characters
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["x"])  # DeepSeek's first tokens are listed in both places too
    expected = [number for number, group in enumerate([*alike, ["Ã"], ["ã"]]) for _ in group]
    assert list(token_classes(tokenizer.to_str())) == expected
