"""Reading parts of stored tensors, against safetensors' own reading."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from latentserve.checkpoint.shards import read_headers, read_parts
from latentserve.errors import ConfigError

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e8m0fnu]
DTYPES += [torch.int8, torch.int32, torch.int64]
ROWS, BLOCK = (slice(5, 300),), (slice(5, 300), slice(3, 20))


@pytest.fixture
def file(tmp_path):
    tensors = {str(dtype): (torch.rand(301, 37) * 100).to(dtype) for dtype in DTYPES}
    tensors |= {"scalar": torch.tensor(2.5), "cube": torch.rand(7, 1, 3), "vector": torch.rand(9)}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path / "model.safetensors"


def test_every_type_and_part_is_read_as_stored(file):
    headers, tensors = read_headers(file.parent), load_file(file)
    assert headers.keys() == tensors.keys()
    choices = {0: [()], 1: [(), ROWS], 2: [(), ROWS, BLOCK, (slice(300, 301), slice(0, 37))], 3: [(), ROWS]}
    parts = [(stored, wanted) for stored in headers.values() for wanted in choices[len(stored.shape)]]
    for (stored, wanted), part in zip(parts, read_parts(parts), strict=True):
        expected = tensors[stored.key][wanted]
        assert part.dtype == expected.dtype
        assert torch.equal(part.view(stored.part_shape(wanted)).double(), expected.double())


@pytest.mark.parametrize("wanted", [ROWS, BLOCK])
def test_a_file_that_shrinks_after_its_header_was_read_is_named(file, wanted):
    last = max(read_headers(file.parent).values(), key=lambda stored: stored.offset)
    file.write_bytes(file.read_bytes()[: last.offset + 200])
    with pytest.raises(ConfigError, match=r"model\.safetensors is truncated"):
        read_parts([(last, wanted)])
