"""A Llama whose weights hold a tool loop, so that the real engine, grammar and prefix cache all take part.

Its layer adds nothing, so each token follows from the one before. The template's last token picks the reply.
"""

import json
from itertools import pairwise

import torch
from safetensors.torch import save_file

from tests.server.harness import write_model
from tests.text.families import FAMILIES

THOUGHT, ANSWER = "I should look that up.", "It is sunny."
_CUE = "{{ '</think>' if enable_thinking is false else '<think>' }}"
# GLM's calls, with earlier reasoning shown, and thinking only before a call.
TEMPLATE = (
    FAMILIES["glm"][1]
    .replace(_CUE, "{{ '~' if messages[-1].role == 'tool' else '<think>' }}")
    .replace(":{{ m.content }}", ":{{ '<think>' + m.reasoning + '</think>' if m.reasoning }}{{ m.content }}")
)


def write_reciter(folder, tool="weather", key="city", value="Bern"):
    write_model(folder, "glm")
    call = ["<tool_call>", tool, "<arg_key>", key, "</arg_key>", "<arg_value>", value, "</arg_value>", "</tool_call>"]
    chains = [["<think>", THOUGHT, "</think>", *call, "<|im_end|>"], ["~", ANSWER, "<|im_end|>"]]
    tokenizer, config = (json.loads((folder / name).read_text()) for name in ("tokenizer.json", "config.json"))
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = [[vocabulary.setdefault(piece.replace(" ", "Ġ"), len(vocabulary)) for piece in chain] for chain in chains]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(TEMPLATE)

    size, width, inner = config["vocab_size"], config["hidden_size"], config["intermediate_size"]
    embedding, head = torch.zeros(size, width), torch.zeros(size, width)
    for slot, (token, following) in enumerate(pair for chain in ids for pair in pairwise(chain)):
        embedding[token, slot], head[following, slot] = 1, 20
    shapes = {"self_attn.q": (width, width), "self_attn.k": (width // 2, width), "self_attn.v": (width // 2, width)}
    shapes |= {"self_attn.o": (width, width), "mlp.gate": (inner, width), "mlp.up": (inner, width)}
    shapes |= {"mlp.down": (width, inner)}
    tensors = {f"model.layers.0.{name}_proj.weight": torch.zeros(shape) for name, shape in shapes.items()}
    for name in ("model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm", "model.norm"):
        tensors[f"{name}.weight"] = torch.ones(width)
    save_file(tensors | {"model.embed_tokens.weight": embedding, "lm_head.weight": head}, folder / "model.safetensors")
    return folder
