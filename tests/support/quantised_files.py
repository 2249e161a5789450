"""Quantised copies of a small checkpoint. Each comes with an oracle that holds the values that the files stand for."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import Checkpoint

FP8_CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def read_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def write_files(folder, config, tensors):
    """Two shards, which part every weight from its scales."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {name: f"model-{'scale' in name:d}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name].contiguous() for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def projections(tensors):
    return [name.removesuffix(".weight") for name in tensors if "_proj" in name and name.endswith(".weight")]


def with_oracle(plain, folder, exact):
    files = write_files(folder / "exact", plain.oracle.config.to_dict(), exact)
    return Checkpoint(folder, AutoModelForCausalLM.from_pretrained(files, dtype=torch.float32))


def fp8_blocks(weight, slack=0.0):
    """Values, scales, and what they stand for. `slack` makes the scales more uneven than they need be."""
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
    scales = scales * (1 + slack * torch.rand_like(scales))
    spread = torch.kron(scales, torch.ones(128, 128))[: len(weight), : weight.shape[1]]
    values = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return values, scales, values.float() * spread


def write_fp8(plain, folder, slack=2.0):
    """As DeepSeek publishes it."""
    stored, exact = read_tensors(plain.folder), read_tensors(plain.folder)
    for module in projections(exact):
        name = f"{module}.weight"
        stored[name], stored[f"{name}_scale_inv"], exact[name] = fp8_blocks(exact[name], slack)
    write_files(folder, read_config(plain.folder) | {"quantization_config": FP8_CONFIG}, stored)
    return with_oracle(plain, folder, exact)


def write_compressed(plain, folder, scheme, ignore=()):
    """compressed-tensors rounds and packs the weights, writes the config, and expands them again for the oracle."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    tensors = read_tensors(plain.folder)
    model = _module_tree(tensors)
    groups = {"group_0": copy.deepcopy(scheme) | {"targets": ["Linear"]}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    write_files(folder, read_config(plain.folder), model.state_dict())
    compressor.update_config(folder)
    stored = dict(model.state_dict())
    compressor.decompress_model(model)
    exact = {name: tensor.float() for name, tensor in model.state_dict().items() if name in tensors}
    for module in (name.removesuffix(".weight_global_scale") for name in stored if "weight_global_scale" in name):
        exact[f"{module}.weight"] = _unrounded_nvfp4(stored, module, exact[f"{module}.weight"])
    return with_oracle(plain, folder, exact)


def _unrounded_nvfp4(stored, module, rounded):
    """The library expands NVFP4 to bfloat16 only."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    codes, scales, whole = (stored[f"{module}.weight_{name}"] for name in ("packed", "scale", "global_scale"))
    exact = unpack_fp4_from_uint8(codes, *rounded.shape).float() * scales.float().repeat_interleave(16, 1) / whole
    torch.testing.assert_close(exact, rounded, rtol=2**-7, atol=0)
    return exact


def _module_tree(tensors):
    """The published layout, with a `Linear` for each expert's projections, as quantisation tools set it up."""
    root, linear = torch.nn.Module(), {*projections(tensors), "lm_head"}
    for name, tensor in tensors.items():
        *path, leaf = name.split(".")
        module = root
        for depth, step in enumerate(path, 1):
            if not hasattr(module, step):
                is_linear = ".".join(path[:depth]) in linear
                child = torch.nn.Linear(*tensor.shape[::-1], bias=False) if is_linear else torch.nn.Module()
                module.add_module(step, child)
            module = getattr(module, step)
        module.register_parameter(leaf, torch.nn.Parameter(tensor.clone(), requires_grad=False))
    return root


def _calibrate(module):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, size = module.quantization_scheme, module.weight.abs()
    if scheme.weights.strategy == "block":
        largest = torch.nn.functional.max_pool2d(size[None], 128, ceil_mode=True)
    else:
        largest = size.view(module.weight_scale.numel(), -1).amax(1)
    largest, whole = largest.view(module.weight_scale.shape), getattr(module, "weight_global_scale", None)
    if whole is not None:
        whole.data.copy_(generate_gparam(-size.max(), size.max()))
    smallest = -largest if scheme.weights.symmetric else -largest * torch.rand_like(largest)
    scales, zeros = calculate_qparams(smallest, largest, scheme.weights, whole)
    module.weight_scale.data.copy_(scales)
    if not scheme.weights.symmetric:
        module.weight_zero_point.data.copy_(zeros)
    if hasattr(module, "input_scale"):
        module.input_scale.data.uniform_(0.05, 0.06)
