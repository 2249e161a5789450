"""How fast real files load, against how fast the machine reads them and copies them to the GPU.

    python -m benchmarks.loading [--layers 6]

The files have DeepSeek-V2-Lite's layout and have just been written, so both figures are from the page cache.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers

from benchmarks.shapes import shape
from latentserve.models.source import ModelSource
from latentserve.options import EngineOptions

CHUNK, THREADS, REPEATS = 16 << 20, (8, 16), 3


def write_files(folder: Path, layers: int) -> None:
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**shape("deepseek-v2-lite", layers))
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="2GB")


def read_and_copy(folder: Path, threads: int) -> float:
    """Bytes a second, with nothing to parse or place."""
    files = list(folder.glob("*.safetensors"))
    chunks = [(file, start) for file in files for start in range(0, file.stat().st_size, CHUNK)]
    buffers = [torch.empty(CHUNK, dtype=torch.uint8, pin_memory=True) for _ in range(threads)]

    def copy_share(thread: int) -> None:
        for file, start in chunks[thread::threads]:
            with file.open("rb", buffering=0) as stream:
                stream.seek(start)
                stream.readinto(buffers[thread].numpy())
            buffers[thread].cuda()

    begun = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(copy_share, range(threads)))
    return sum(file.stat().st_size for file in files) / (time.perf_counter() - begun)


def load(folder: Path) -> float:
    loader = ModelSource(EngineOptions(str(folder))).build(torch.device("cuda"), torch.bfloat16)[1].loader
    begun = time.perf_counter()
    loader.fill(seed=0)
    torch.cuda.synchronize()
    return loader.bytes / (time.perf_counter() - begun)


def report(folder: Path) -> None:
    ceiling = max(read_and_copy(folder, threads) for threads in THREADS for _ in range(REPEATS))
    ours = max(load(folder) for _ in range(REPEATS))
    print(f"read and copy {ceiling / 1e9:.1f} GB/s, load {ours / 1e9:.1f} GB/s: {ours / ceiling:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6)
    with tempfile.TemporaryDirectory() as name:
        write_files(Path(name), parser.parse_args().layers)
        report(Path(name))
