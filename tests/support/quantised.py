"""Random weights in each format, with uneven scales, so that a scale taken from the wrong block shows."""

import torch

from latentserve.checkpoint.blocks import count_blocks
from latentserve.checkpoint.formats import WHOLE, find_format
from latentserve.ops.weight import Quantised

FORMATS = {
    "fp8": find_format("float8")("dynamic", (128, 128)),
    "fp8-powers": find_format("float8")("power_of_two", (128, 128)),
    "fp8-with_plain_input": find_format("float8")("plain", (128, 128)),
    "fp8-32": find_format("float8")("plain", (32, 32)),
    "int8": find_format("int8")("dynamic", (1, WHOLE)),
    "int8-static": find_format("int8")("static", (1, WHOLE)),
    "int4": find_format("int4")("plain", (1, 32)),
    "int4-128": find_format("int4")("plain", (1, 128)),
    "fp4": find_format("float4")("plain", (1, 32)),
    "fp4-powers": find_format("float4")("power_of_two", (1, 32)),
    "nvfp4": find_format("nvfp4")("plain", (1, 16)),
    "uint4": find_format("uint4")("plain", (1, 32)),
    "uint4-128": find_format("uint4")("plain", (1, 128)),
}


def random_quantised(name, rows, columns, device, block=None):
    format = FORMATS[name]
    block = block or (format.block[0], format.block[1] or columns)
    values = torch.empty(rows, columns // format.packing, dtype=format.dtype, device=device)
    deviation = format.draw(values, None)
    if format.packing > 1:  # every code, also one that dummy weights leave out
        values.view(torch.uint8).random_()
    scales = (0.5 + torch.rand(count_blocks((rows, columns), block), device=device)) / deviation / columns**0.5
    row_scales, zeros = None, torch.randint(16, scales.shape, dtype=torch.uint8, device=device)
    if name == "nvfp4":  # the blocks' scales fill E4M3's range
        row_scales = scales[:, 0] * format.row_scale_factor / 64
        scales = torch.randint(127, scales.shape, dtype=torch.uint8, device=device).view(torch.float8_e4m3fn)
    scales = format.encode_scales(scales, zeros).to(format.scale_dtype(set()))
    if name == "fp4-powers":
        scales, row_scales = format.factor_rows(scales)
    input_scale = torch.full((1,), 3 / 127, device=device) if format.activations == "static" else None
    return Quantised(values, rows, columns, format, scales, block, input_scale, row_scales)
