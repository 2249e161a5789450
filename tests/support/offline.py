"""Compiling kernels for cards that are not there.

A test calls `assert_compiles(function, capability, *arguments)`. The function, which stands at the top level of its
test module, then runs in a process that believes it has that card, with the meta device as its default, and with
every launch turned into a compilation. To see registers and spills:

    python -m tests.support.offline tests/ops/test_compile.py latent_model 90 '["deepseek-v2-lite"]'
"""

import json
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support.forks import compile_in_fork

# capability: multiprocessors, and the shared memory of one program
CARDS = {
    80: (108, 166912),  # A100
    86: (72, 101376),  # A10
    89: (142, 101376),  # L40
    90: (132, 232448),  # H100
    100: (148, 232448),  # B200
    120: (170, 101376),  # RTX 5090
}
all_cards = pytest.mark.parametrize("capability", CARDS)
# The same, with the cards that take no path of their own left to the slow tests.
every_card = pytest.mark.parametrize(
    "capability", [pytest.param(card, marks=() if card in (80, 89, 90) else pytest.mark.slow) for card in CARDS]
)


def assert_compiles(function, capability, *arguments):
    pytest.importorskip("triton")
    command = [function.__code__.co_filename, function.__name__, str(capability), json.dumps(arguments), "--quiet"]
    code, output = compile_in_fork(*command)
    assert code == 0, output[-6000:]


def warm_up_model(config, slots=64, token_budget=2048, **options):
    """Every kernel variant that an engine would compile at start-up for this config."""
    from latentserve.models.assembly import assemble
    from latentserve.models.source import ModelSource
    from latentserve.options import EngineOptions
    from latentserve.parallel.place import ALONE
    from latentserve.protocol.step import Capacity
    from latentserve.runner.runner import Runner
    from latentserve.runner.startup import warmup

    with tempfile.TemporaryDirectory() as folder, torch.device("cpu"):
        Path(folder, "config.json").write_text(json.dumps(config))
        source, meta = ModelSource(EngineOptions(folder, load_format="dummy", **options)), torch.device("meta")
        model = assemble(source, meta, torch.bfloat16, ALONE)
        sizes, layout = source.architecture.sizes, model.cache
        capacity, length = Capacity(layout.page_size, 1, slots), min(sizes.max_length, 32768)
        runner = Runner(
            model.decoder,
            layout,
            capacity,
            vocab=sizes.vocab,
            max_length=length,
            device=meta,
            kernels=True,
            drafter=model.drafter,
        )
        real_to = torch.Tensor.to

        def to(tensor, *args, **kwargs):  # results cannot leave the meta device
            return tensor if tensor.is_meta and args[:1] == ("cpu",) else real_to(tensor, *args, **kwargs)

        with mock.patch.object(torch.Tensor, "to", to):
            warmup.warm_up(runner, warmup.every_variant(runner, token_budget))


def _pretend(capability):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    properties = dict(zip(("multiprocessor_count", "max_shared_mem"), CARDS[capability], strict=True))
    fake = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    driver.set_active(fake)


def _resources(kernel):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        report = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return re.search(r"REG:\d+ STACK:\d+", report)[0] + (" wgmma" if "wgmma" in kernel.asm["ptx"] else "")


def main(path, name, capability, arguments="[]", quiet=None):
    _pretend(int(capability))
    from latentserve.ops.runtime.dispatch import use_kernels
    from latentserve.ops.runtime.launch import compiling
    from latentserve.ops.runtime.policy import failed_kernels, policy

    function = runpy.run_path(path)[name]
    with compiling(load=False) as launches, launches.diverted(), use_kernels(), torch.device("meta"):
        function(*json.loads(arguments))
    assert not failed_kernels, "a Hopper kernel fell back to the portable one"
    assert launches.kernels, "no kernel was launched"
    for kernel in launches.kernels.values():
        constants = [value for value in kernel.src.constants.values() if isinstance(value, int)]
        usage = "" if quiet else _resources(kernel)
        print(kernel.name, constants, f"warps {kernel.metadata.num_warps} shared {kernel.metadata.shared} {usage}")
    too_large = [kernel.name for kernel in launches.kernels.values() if kernel.metadata.shared > policy().shared_memory]
    assert all((kernel.metadata.tmem_size or 0) <= 512 for kernel in launches.kernels.values()), "out of tensor memory"
    assert not too_large, f"more than {policy().shared_memory} bytes of shared memory: {too_large}"


if __name__ == "__main__":
    main(*sys.argv[1:])
