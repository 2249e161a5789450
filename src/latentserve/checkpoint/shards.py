"""A checkpoint's safetensors files: what they hold, and reading parts of it."""

from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from latentserve.checkpoint.files import weight_files
from latentserve.errors import ConfigError


class Stored(NamedTuple):
    """One tensor's header."""

    file: Path
    key: str  # its name in that file
    dtype: str  # as safetensors spells it: BF16, F8_E4M3, ...
    shape: tuple[int, ...]


def read_headers(folder: Path) -> dict[str, Stored]:
    """Every tensor of the checkpoint, by name. A truncated file is found here, before any weights are read."""
    found: dict[str, Stored] = {}
    for file in (folder / name for name in weight_files(folder)):
        if not file.exists():
            raise ConfigError(
                f"{file} is missing. Download the model's safetensors files (no other format is read), "
                "or use load_format='dummy' for random weights."
            )
        try:
            with safe_open(file, "pt") as shard:
                for key in shard.offset_keys():
                    if key in found:
                        raise ConfigError(f"Tensor {key} is in both {found[key].file} and {file}. Keep one of them.")
                    header = shard.get_slice(key)
                    found[key] = Stored(file, key, header.get_dtype(), tuple(header.get_shape()))
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"{file} is truncated or damaged ({error}). Download it again.") from None
    return found
