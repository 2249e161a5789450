"""Checkpoints and options that are wrong get one clear error; those that are merely unusual load."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.shapes import write_shape
from latentserve import LLM
from latentserve.cache.storage import CacheLayout
from latentserve.errors import ConfigError
from latentserve.models.source import ModelSource
from latentserve.options import EngineOptions
from latentserve.parallel.layout import Layout
from latentserve.parallel.place import find_place
from tests.support.checkpoints import Checkpoint, generate, random_prompts, write_checkpoint
from tests.support.families import FAMILIES

CONFIG = FAMILIES["moonlight"]
TENSOR = "model.layers.1.mlp.experts.3.up_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), CONFIG)


@pytest.fixture
def checkpoint(original, tmp_path):
    return Checkpoint(shutil.copytree(original.folder, tmp_path / "copy"), original.oracle)


def shard_of(checkpoint):
    index = json.loads((checkpoint.folder / "model.safetensors.index.json").read_text())
    return checkpoint.folder / index["weight_map"][TENSOR]


def change_tensors(checkpoint, changes):
    tensors = {name: tensor.clone() for name, tensor in load_file(shard_of(checkpoint)).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, shard_of(checkpoint))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({TENSOR: None}, f"lacks the tensor {TENSOR}"),
        ({TENSOR: torch.zeros(32, 63)}, rf"{TENSOR} has the shape \[32, 63\].*\[32, 64\]"),
        ({TENSOR: torch.zeros(32, 64, dtype=torch.int16)}, "experts.3.up_proj.*I16"),
        ({"model.layers.1.mlp.surprise": torch.zeros(1)}, "has the tensor model.layers.1.mlp.surprise"),
    ],
    ids=["missing", "misshapen", "mistyped", "extra"],
)
def test_a_wrong_tensor_is_named(checkpoint, changes, message):
    change_tensors(checkpoint, changes)
    with pytest.raises(ConfigError, match=message):
        checkpoint.llm()


@pytest.mark.parametrize("rank", [0, 1])
def test_tensors_that_are_read_in_bands_arrive_whole(original, monkeypatch, poisoned_memory, rank):
    def weights():
        source = ModelSource(EngineOptions(str(original.folder)))
        decoder, builder = source.build(torch.device("cpu"), torch.float32, find_place(Layout(tensor=2), rank))
        builder.loader.fill(0)
        attention, moe = decoder.blocks[-2:]
        matrices = decoder.head, attention.q_kv, attention.out, moe.experts.gate_up, moe.experts.down
        return len(builder.loader._copies), [decoder.embedding, decoder.norm.weight, *(m.values for m in matrices)]

    copies, expected = weights()
    monkeypatch.setattr("latentserve.checkpoint.stream._BAND_BYTES", 3 * 64 * 4 + 1)
    more_copies, found = weights()
    assert more_copies > 3 * copies and all(map(torch.equal, found, expected))


@pytest.mark.parametrize("keep", [0, 20, -1, None])
def test_a_truncated_or_missing_file_is_named(checkpoint, keep):
    shard = shard_of(checkpoint)
    shard.unlink() if keep is None else shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises(ConfigError, match=f"{shard.name} is (truncated|missing)"):
        checkpoint.llm()


def test_an_index_cannot_point_outside_the_folder(checkpoint):
    (checkpoint.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {TENSOR: "../other"}}))
    with pytest.raises(ConfigError, match="outside the model's folder"):
        checkpoint.llm()


def test_tensors_of_the_published_files_that_are_not_needed_are_skipped(checkpoint):
    junk = "model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.2.eh_proj.weight"
    change_tensors(checkpoint, {name: torch.zeros(56) for name in junk})
    with checkpoint.llm(hf_overrides={"num_nextn_predict_layers": 1}) as llm:
        checkpoint.assert_matches(generate(llm, random_prompts(5)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_with_a_byte_order_mark_and_crlf_loads(checkpoint, encoding):
    (checkpoint.folder / "config.json").write_text(json.dumps(CONFIG, indent=2), encoding, newline="\r\n")
    with checkpoint.llm() as llm:
        checkpoint.assert_matches(generate(llm, random_prompts(5)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2'.*not supported.*deepseek_v3"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"attention_bias": True}, "attention_bias is True"),
        ({"scoring_func": "tanh"}, "scoring_func is 'tanh'"),
        ({"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ({"sliding_window": 16}, "sliding_window is 16"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_scaling.type is 'longrope'"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "finetuned": True}}, "rope_scaling.finetuned"),
        ({"hidden_size": "64"}, "hidden_size is '64'"),
        ({"kv_lora_rank": None}, "kv_lora_rank is missing"),
        ({"v_head_dim": 16.0}, "v_head_dim is 16.0"),
        ({"n_group": 3}, "n_group is 3"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok is 9"),
    ],
)
def test_an_unsupported_config_is_refused_by_key(original, overrides, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        original.llm(hf_overrides=overrides)
    assert not re.search("hf_overrides|[Cc]orrect|needs", str(refusal.value))  # an edited config gives wrong answers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float16"}, "float16 is not supported.*bfloat16"),
        ({"load_format": "gguf"}, "load_format='gguf'"),
        ({"max_num_seqs": 0}, "max_num_seqs=0"),
        ({"max_num_seqs": "4"}, "max_num_seqs='4' has the wrong type"),
        ({"gpu_memory_utilization": 1.5}, "gpu_memory_utilization=1.5"),
        ({"max_model_len": 10**6}, "allows 8192 tokens"),
        ({"load_format": "dummy", "hf_overrides": {"vocab_size": 2**31 - 1, "hidden_size": 2**20}}, "does not fit"),
    ],
)
def test_a_wrong_option_is_refused(original, options, message):
    with pytest.raises(ConfigError, match=message):
        original.llm(**options)


@pytest.mark.parametrize(("content", "message"), [(None, "no config.json"), ("{", "not valid JSON"), ("[]", "object")])
def test_a_folder_without_a_config_is_refused(tmp_path, content, message):
    if content:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(ConfigError, match=message):
        LLM(str(tmp_path), skip_tokenizer_init=True)


def test_dummy_weights_follow_the_recipe(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    decoder, builder = ModelSource(EngineOptions(str(tmp_path), load_format="dummy")).build(
        torch.device("cpu"), torch.float32
    )
    builder.loader.fill(seed=0)
    attention, moe = decoder.blocks[-2:]
    matrices = attention.q_kv, attention.out, moe.experts.gate_up, moe.experts.down
    gains = [matrix.values.std().item() * matrix.columns**0.5 for matrix in matrices]
    assert gains == pytest.approx([1, 0.1, 1, 0.1], rel=0.05)
    assert (attention.norm.weight == 1).all() and not moe.bias.any()


def test_deepseek_v2_lite_takes_its_bytes_and_no_more():
    source = ModelSource(EngineOptions(write_shape("deepseek-v2-lite"), load_format="dummy"))
    _, builder = source.build(torch.device("meta"), torch.bfloat16)
    assert builder.loader.bytes == 2 * 15_706_484_224
    assert CacheLayout(tuple(builder.storages), 64).page_bytes == 64 * 31_104
