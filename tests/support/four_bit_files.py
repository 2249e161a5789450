"""Four-bit copies of a checkpoint. A packer gives a matrix's stored tensors, and the values that they stand for.

Those named `by_` leave both to the format's own library, and skip the test where that is not installed.
"""

import json
from functools import partial

import pytest
import torch

from tests.support.quantised_files import projections, read_config, read_tensors, with_oracle, write_files

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False}
AUTO_ROUND = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "bits": 4, "group_size": 32}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
MODELOPT_FILE = {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}}


def words(codes, order=range(8)):
    """Each eight columns as an int32, with the column `order[0]` in the lowest nibble."""
    return (codes.unflatten(1, (-1, 8))[..., list(order)].long() << 4 * torch.arange(8)).sum(-1).int()


def rounded(weight, group, zeros=range(16)):
    """Codes, zero points drawn from those given, float16 scales, and what they stand for."""
    groups = weight.unflatten(1, (-1, group))
    scales = (groups.abs().amax(2, keepdim=True) / 8).half()
    points = torch.randint(zeros.start, zeros.stop, scales.shape)
    codes = (groups / scales + points).round().clamp(0, 15)
    return codes.flatten(1), points[..., 0], scales[..., 0], ((codes - points) * scales.float()).flatten(1)


def awq(weight, group=32):
    (codes, zeros, scales, exact), order = rounded(weight, group), (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T}, exact


def gptq(weight, group=32, zeros=range(16), deficit=0x11111111):
    codes, zeros, scales, exact = rounded(weight, group or weight.shape[1], zeros)
    index = torch.arange(weight.shape[1], dtype=torch.int32) // (group or weight.shape[1])
    return {"qweight": words(codes).T, "qzeros": words(zeros.T) - deficit, "scales": scales.T, "g_idx": index}, exact


symmetric_gptq = partial(gptq, zeros=range(8, 9))


def modelopt(weight):
    groups = weight.unflatten(1, (-1, 16))
    whole = weight.abs().max() / (6 * 448) * (1 + torch.rand(()))
    scales = (groups.abs().amax(2) / 6 / whole).to(torch.float8_e4m3fn)
    steps = (scales.float() * whole)[..., None]
    codes = ((groups / steps)[..., None] - E2M1).abs().argmin(-1)
    packed = (codes[..., 0::2] + 16 * codes[..., 1::2]).flatten(1).to(torch.uint8)
    tensors = {"weight": packed, "weight_scale": scales, "weight_scale_2": whole, "input_scale": torch.tensor(0.01)}
    return tensors, (E2M1[codes] * steps).flatten(1)


def by_modelopt(weight):
    library = pytest.importorskip("modelopt.torch.quantization.qtensor").NVFP4QTensor
    packed, scales, whole = library.quantize(weight, 16)
    exact = packed.dequantize(torch.float32, scale=scales, double_scale=whole, block_sizes={-1: 16})
    return {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": whole}, exact


def by_autoawq(weight):
    layer = pytest.importorskip("awq.modules.linear.gemm").WQLinear_GEMM
    expand = pytest.importorskip("awq.utils.packing_utils").dequantize_gemm
    _, zeros, scales, exact = rounded(_padded(weight), 32)
    packed = layer.from_linear(_linear(exact), 4, 32, scales=scales.T.float(), zeros=zeros.T)
    exact = expand(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32).T
    return _trimmed(packed, len(weight), qweight=8, qzeros=8, scales=1), exact[: len(weight)]


def by_auto_round(weight):
    layer = pytest.importorskip("auto_round_extension.torch.qlinear_torch_zp").QuantLinear
    _, zeros, scales, exact = rounded(_padded(weight), 32, range(1, 16))
    packed = layer(4, 32, *exact.shape[::-1], bias=False, g_idx=True)
    packed.pack(_linear(exact), scales.float(), zeros, device="cpu")
    return _trimmed(packed, len(weight), qweight=1, qzeros=8, scales=1), exact[: len(weight)]


def _padded(weight):
    """Both libraries pack 32 rows at a time."""
    return torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % 32), value=1)


def _trimmed(layer, rows, **rows_per_element):
    stored = layer.state_dict()
    return stored | {name: stored[name][:, : rows // each] for name, each in rows_per_element.items()}


def _linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight
    return layer


def write_packed(plain, folder, packer, section):
    """A section without a method goes into ModelOpt's own file."""
    stored, exact = read_tensors(plain.folder), read_tensors(plain.folder)
    for module in projections(exact):
        tensors, exact[f"{module}.weight"] = packer(stored.pop(f"{module}.weight"))
        stored |= {f"{module}.{name}": tensor for name, tensor in tensors.items()}
    declared = "quant_method" in section
    write_files(folder, read_config(plain.folder) | ({"quantization_config": section} if declared else {}), stored)
    if not declared:
        (folder / "hf_quant_config.json").write_text(json.dumps(section))
    return with_oracle(plain, folder, exact)
