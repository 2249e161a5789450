import base64
import json
import threading
import time

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from latentserve.errors import ConfigError, RequestError
from latentserve.text.generation_config import sampling_defaults, stop_ids
from latentserve.text.tokenizer.detokenizer import Detokenizer
from latentserve.text.tokenizer.markers import BREAK, MarkerSet
from latentserve.text.tokenizer.stops import StopStrings
from latentserve.text.tokenizer.vocabulary import load_tokenizer
from tests.text.families import SPECIAL, load, write_folder

QUICK = settings(derandomize=True, max_examples=150, deadline=None, database=None)
TEXT = "The weather <|im_end|> in 天气 héllo 🙂<｜User｜>\n\n 12345"
KIMI_WORDS = [" get", "HTTPResponse", " don't", " getHTTPResponse", " don", "123", "1234", "天气", "天气a"]


def write_kimi(folder):
    pieces = [bytes([byte]) for byte in range(256)] + [word.encode() for word in KIMI_WORDS]
    lines = [f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(pieces)]
    (folder / "tiktoken.model").write_text("".join(lines))
    names = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 11: "<|tool_call_begin|>", 255: "[PAD]"}
    listed = {len(pieces) + gap: {"content": name, "special": "tool" not in name} for gap, name in names.items()}
    config = {"added_tokens_decoder": listed, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return len(pieces)


@pytest.fixture
def sentencepiece(tmp_path):
    """Llama 2's kind: `▁` for a space, and single bytes for unknown characters."""
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "h", "i", "▁h", "▁hi"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    steps = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
    steps += [{"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]
    template = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    source = {  # as JSON, which every version of tokenizers reads
        "version": "1.0",
        "model": {"type": "BPE", "vocab": vocab, "merges": [["▁", "h"], ["▁h", "i"]], "byte_fallback": True},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "decoder": {"type": "Sequence", "decoders": steps},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": template,
            "pair": [*template, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "direction": "Right", "stride": 0},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(source))
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    return load_tokenizer(tmp_path)


@pytest.mark.parametrize("flag", [True, False])
@pytest.mark.parametrize("post_processor", [None, "{} $A", "{} $A <|im_end|>"])
def test_encoding_matches_transformers(tmp_path, flag, post_processor):
    transformers = pytest.importorskip("transformers", reason="needs transformers, which excludes some of our versions")
    bos = {"__type": "AddedToken", "content": SPECIAL[2]}
    write_folder(tmp_path, add_bos_token=flag, bos_token=bos, tokenizer_class="PreTrainedTokenizerFast")
    inner = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    inner.enable_truncation(4)
    if post_processor:
        special = [(name, inner.token_to_id(name)) for name in SPECIAL]
        inner.post_processor = tokenizers.processors.TemplateProcessing(
            post_processor.format(SPECIAL[2]), special_tokens=special
        )
    inner.save(str(tmp_path / "tokenizer.json"))
    ours, theirs = load_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for wrapped in (True, False):
        # transformers 5 does not read `add_bos_token`, though DeepSeek's models were trained with the BOS.
        start = [theirs.bos_token_id] if wrapped and flag and not post_processor else []
        assert ours.encode(TEXT, wrapped) == start + theirs.encode(TEXT, add_special_tokens=wrapped)
        assert ours.encode(SPECIAL[2] + "a").count(theirs.bos_token_id) == 1
        ids = ours.encode(TEXT)
        assert ours.decode(ids, wrapped) == theirs.decode(ids, skip_special_tokens=wrapped)
    assert (ours.size, ours.eos_id) == (len(theirs), theirs.eos_token_id)


def test_ids_past_the_tokenizer_decode_to_nothing():
    tokenizer = load("plain")[1]
    assert tokenizer.decode([*tokenizer.encode("a"), tokenizer.size, tokenizer.size + 9]) == "a"
    assert tokenizer.token_bytes(tokenizer.size) == b""


def test_a_lone_surrogate_is_refused():
    with pytest.raises(RequestError, match=r"\\ud83d"):
        load("plain")[1].encode("a\ud83d")


def test_other_threads_run_while_a_long_prompt_is_encoded():
    worker = threading.Thread(target=load("plain")[1].encode, args=("The weather. " * 40_000,))
    worker.start()
    ticks = 0
    while worker.is_alive():
        ticks += 1
        time.sleep(0.001)
    assert ticks > 5


def test_only_a_text_over_the_limit_is_refused_early():
    tokenizer, text = load("plain")[1], SPECIAL[2] * 15_000  # each cut falls inside a token
    length = len(tokenizer.encode(text))
    assert len(text) > 4 * length  # or it would pass unread
    tokenizer.check_length(text, length, "prompt")
    with pytest.raises(RequestError, match=r"length is 1000 tokens.* tokens or more"):
        tokenizer.check_length(text, 1000, "prompt")


def test_kimi_splits_words_by_its_own_pattern(tmp_path):
    write_kimi(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    pieces = [tokenizer.token_text(token) for token in tokenizer.encode(" getHTTPResponse don't1234天气a")]
    assert pieces == [" get", "HTTPResponse", " don't", "123", "4", "天气", "a"]


def test_kimi_special_ids_have_gaps(tmp_path):
    base = write_kimi(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    text = f"<|im_end|><|tool_call_begin|><|reserved_token_{base + 3}|>[PAD]"
    ids = tokenizer.encode(text)
    assert ids == [base + 2, base + 11, base + 3, base + 255]
    assert (tokenizer.decode(ids), tokenizer.decode(ids, True)) == (text, "<|tool_call_begin|>")
    assert (tokenizer.size, tokenizer.eos_id) == (base + 256, base + 1)
    assert tokenizer.encode_chat(tokenizer.control_set.disarm("[EOS]") + "[EOS]") == [*b"[EOS]", base + 1]


def test_kimi_encodes_a_long_run_of_spaces(tmp_path):
    write_kimi(tmp_path)
    assert load_tokenizer(tmp_path).encode(" " * 1_100_000) == [32] * 1_100_000


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("other", "", "neither tokenizer.json nor tiktoken.model"),
        ("tokenizer.json", '{"model":', "not a tokenizer file"),
        ("tiktoken.model", "version https://git-lfs\noid sha256:1", "not lines of base64"),
        ("tiktoken.model", "YQ== 0", "lacks some of its lines"),
    ],
)
def test_a_broken_file_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(ConfigError, match=cause):
        load_tokenizer(tmp_path)


def test_stop_ids_are_the_union_of_all_sources(tmp_path):
    write_folder(tmp_path, config={"eos_token_id": 5, "text_config": {"eos_token_id": [6, 7]}})
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    tokenizer = load_tokenizer(tmp_path)
    assert stop_ids(tmp_path) == (5, 6, 7, 8)
    assert stop_ids(tmp_path, tokenizer, {"eos_token_id": 0}) == (0, 6, 7, 8, tokenizer.eos_id)
    with pytest.raises(ConfigError, match="eos_token_id"):
        stop_ids(tmp_path, overrides={"eos_token_id": "2"})


def test_sampling_defaults(tmp_path):
    assert sampling_defaults(tmp_path) == {}
    path = tmp_path / "generation_config.json"
    path.write_text('{"temperature": 1, "top_p": 0.9, "top_k": null, "max_new_tokens": 7, "max_length": 9}')
    assert sampling_defaults(tmp_path) == {"temperature": 1.0, "top_p": 0.9, "max_tokens": 7}
    for value in ['"low"', "NaN"]:
        path.write_text(f'{{"top_p": {value}}}')
        with pytest.raises(ConfigError, match="top_p"):
            sampling_defaults(tmp_path)


@QUICK
@given(st.lists(st.sampled_from(["<a>", "<ab>", "|x|", "x|", "<", "a", ">", "|"])).map("".join))
def test_no_marker_survives_disarming(text):
    markers = MarkerSet(["<a>", "<ab>", "|x|", "<a>>"])
    disarmed = markers.disarm(text)
    assert len(markers.split(disarmed)) == 1 and disarmed.replace(BREAK, "") == text


def stream(tokenizer, ids, stop=(), **options):
    detokenizer, stops = Detokenizer(tokenizer, **options), StopStrings(stop)
    deltas = [stops.push(detokenizer.push(token)) for token in ids]
    return [*deltas, stops.push(detokenizer.finish()) + stops.finish()], stops.found


def stream_pieces(pieces, stop, include_stop_str=False):
    stops = StopStrings(stop, include_stop_str)
    return [*map(stops.push, pieces), stops.finish()], stops.found


@QUICK
@given(st.lists(st.integers(0, 345)), st.booleans())
def test_joined_deltas_equal_the_unstreamed_text(ids, skip):
    tokenizer = load("plain")[1]
    assert "".join(stream(tokenizer, ids, skip_special_tokens=skip)[0]) == tokenizer.decode(ids, skip)


def test_an_emoji_split_over_tokens_comes_out_whole():
    tokenizer = load("plain")[1]
    ids = tokenizer.encode("🙂")
    assert stream(tokenizer, ids)[0] == ["", "", "", "🙂", ""]
    assert "".join(stream(tokenizer, ids[:2])[0]) == tokenizer.decode(ids[:2]) == "\ufffd"
    assert stream(tokenizer, ids * 2, stop=["🙂"]) == ([""] * 9, "🙂")


def test_sentencepiece_keeps_its_spaces_and_joins_its_bytes(sentencepiece):
    ids = sentencepiece.encode("hi hi🙂", add_special_tokens=False)
    assert sentencepiece.decode(ids) == "hi hi🙂"
    assert stream(sentencepiece, ids)[0] == [" hi", " hi", "", "", "", "🙂", ""]
    spelled = sentencepiece.encode_chat("<s>" + sentencepiece.control_set.disarm("h<s>"))
    assert spelled.count(0) == 1 and sentencepiece.decode(spelled) == "<s>h<s>"


def test_the_files_add_their_tokens_and_truncate_nothing(sentencepiece):
    assert (sentencepiece.size, sentencepiece.eos_id, sentencepiece.special_ids) == (263, 262, {0, 262})
    assert sentencepiece.encode("hi hi hi</s>") == [0, 261, 261, 261, 262]


def test_no_part_of_a_stop_string_is_streamed():
    assert stream_pieces(["AB", "DE", "F", "G"], stop=["DEF"]) == (["AB", "", "", "", ""], "DEF")
    assert stream_pieces(["AB", "DE", "X", "D"], stop=["DEF"]) == (["AB", "", "DEX", "", "D"], None)
    assert stream_pieces(["AB", "DE", "FG"], stop=["DEF"], include_stop_str=True) == (["AB", "", "DEF", ""], "DEF")


def test_a_stop_string_counts_only_after_min_tokens():
    stops, text = StopStrings(["XY"]), ""
    for count, piece in enumerate("XYXYXY", 1):
        stops.active = count > 3
        text += stops.push(piece)
    assert (text, stops.found) == ("XY", "XY")


@QUICK
@given(st.text("The w", max_size=20), st.lists(st.text("The w", min_size=1, max_size=3), max_size=3))
def test_the_text_ends_at_the_first_stop_string_to_be_completed(text, stop):
    ends = [end for end in range(len(text) + 1) if text[:end].endswith(tuple(stop))]
    deltas, reason = stream_pieces([text], stop=stop, include_stop_str=True)
    assert "".join(deltas) == text[: min(ends, default=None)]
    assert "".join(stream_pieces([text], stop=stop)[0]) + (reason or "") == "".join(deltas)


def test_markers_can_be_spared_from_skipping():
    tokenizer = load("glm")[1]
    ids = tokenizer.encode("a</think><|im_start|>b")
    assert "".join(stream(tokenizer, ids)[0]) == "ab"
    assert "".join(stream(tokenizer, ids, keep_markers=True)[0]) == "a</think>b"
