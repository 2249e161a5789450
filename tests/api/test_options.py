"""Options that reach past the front end: the cache's size and dtype, another tokenizer, the form of content."""

import pytest
from huggingface_hub.utils import enable_progress_bars

from latentserve import LLM, SamplingParams, StructuredOutputsParams
from latentserve.checkpoint import progress
from tests.server.harness import HELLO, TINY, write_model

SIZED = TINY | {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 1 << 17}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


def test_the_cache_has_the_stated_bytes_and_dtype(folder):
    tokens, logprobs = {}, {}
    for dtype in ("auto", "bfloat16", "fp8", "fp8_ds_mla"):
        with LLM(folder, **SIZED, kv_cache_dtype=dtype) as llm:
            tokens[dtype] = llm._core.info.cache_tokens
            scored = llm.generate([1, 2, 3], SamplingParams(prompt_logprobs=0, max_tokens=1))[0]
            logprobs[dtype] = scored.prompt_logprobs[-1][3].logprob
    values = 2 * 16  # a key and a value
    assert (tokens["auto"], tokens["bfloat16"]) == ((1 << 17) // (4 * values), (1 << 17) // (2 * values))
    assert logprobs["bfloat16"] == pytest.approx(logprobs["auto"], abs=0.01)
    assert (tokens["fp8"], logprobs["fp8"]) == (tokens["fp8_ds_mla"], logprobs["fp8_ds_mla"])


@pytest.mark.parametrize(("size", "words"), [(1, "Raise"), (1 << 15, "raise"), (1 << 50, "is free")])
def test_a_cache_that_cannot_be(folder, size, words):
    with pytest.raises(ValueError, match=words) as refused:
        LLM(folder, **SIZED | {"kv_cache_memory_bytes": size})
    assert "kv_cache_memory_bytes" in str(refused.value)


def test_another_tokenizer_serves_text_templates_and_grammars(tmp_path):
    whole, weights, words = (tmp_path / name for name in ("whole", "weights", "words"))
    for each in (whole, weights, words):
        each.mkdir()
    write_model(whole, "glm")
    (write_model(words, "glm") / "config.json").rename(weights / "config.json")
    params = SamplingParams(seed=1, max_tokens=40, structured_outputs=StructuredOutputsParams(regex="[a-c]{5}"))
    with LLM(whole, **TINY) as one, LLM(weights, tokenizer=words, **TINY) as other:
        assert one.chat(HELLO, params) == other.chat(HELLO, params)


@pytest.mark.parametrize(("form", "prompt"), [("auto", "ab"), ("openai", "ab"), ("string", "a\nb")])
def test_text_parts_are_joined_as_the_content_format_says(folder, form, prompt):
    template = """{% set c = messages[0].content %}
{%- if c is string %}{{ c }}{% else %}{% for part in c %}{{ part.text }}{% endfor %}{% endif %}"""
    messages = [{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}]
    with LLM(folder, **TINY, chat_template=template, chat_template_content_format=form) as llm:
        assert llm.get_tokenizer().apply_chat_template(messages, tokenize=False) == prompt


@pytest.mark.parametrize(("delay", "shown"), [(600, False), (0, True)])
def test_only_a_long_download_shows_its_bar(delay, shown, monkeypatch, capsys):
    enable_progress_bars()  # tests that use transformers turn them off for the process
    monkeypatch.setattr(progress, "_DELAY_SECONDS", delay)
    with progress.LateBar(total=2, desc="Fetching", mininterval=0) as bar:
        bar.update(2)
        bar.set_description("Download complete")
    assert bool(capsys.readouterr().err) == shown
