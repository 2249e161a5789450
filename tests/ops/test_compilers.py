"""Compiling in other processes: the same binaries as in this one, and no harm if they fail."""

import os
import signal
from contextlib import closing
from contextvars import Context
from unittest import mock

import psutil
import pytest
import torch

from latentserve.ops.gemm.reference import linear
from latentserve.ops.norm.reference import Norm, rms_norm
from latentserve.ops.weight import Weight
from tests.support.offline import assert_compiles

pytest.importorskip("triton")


def launch_some(width):
    from latentserve.ops.runtime.dispatch import use_kernels

    with use_kernels(), torch.device("meta"):
        x = torch.empty(4, width, dtype=torch.bfloat16)
        rms_norm(x, Norm(torch.empty(width), 1e-6))
        linear(
            x[:1], Weight(torch.empty(64, width, dtype=torch.bfloat16), 64, width)
        )  # it takes a function to load with


def start(width, compilers):
    """Like a new process's. Returns each kernel's PTX, and how many of them this process generated."""
    from triton.compiler import ASTSource

    from latentserve.ops.runtime.launch import compiling

    def run():
        with compiling(False, compilers) as launches, launches.diverted():
            launch_some(width)
        return launches.kernels.values()

    with mock.patch.object(ASTSource, "make_ir", autospec=True, side_effect=ASTSource.make_ir) as make_ir:
        kernels = Context().run(run)
    for kernel in kernels:
        kernel.src.fn.device_caches.clear()
    return {kernel.name: kernel.asm["ptx"] for kernel in kernels}, make_ir.call_count


def cold_warm_and_broken(folder):
    from latentserve.ops.runtime.compilers import Compilers

    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=f"{folder}/here"):
        expected, generated = start(256, None)
        assert generated == 2
        assert all("griddepcontrol" in ptx for ptx in expected.values())  # which asks for the target
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=f"{folder}/there"):
        with closing(Compilers()) as compilers:
            assert start(256, compilers) == (expected, 0)
        assert not psutil.Process().children(recursive=True)
        with closing(Compilers()) as compilers:
            assert start(256, compilers) == (expected, 0)
            assert not psutil.Process().children()  # all was cached
        with closing(Compilers()) as compilers:
            start(512, compilers)
            for process in psutil.Process().children(recursive=True)[1:]:
                process.send_signal(signal.SIGKILL)
            compilers._kernels.clear()  # `start` has made them forget their compiler
            assert start(1024, compilers)[1] == 2
    launch_some(128)


def hash_twice():
    from latentserve.ops.quant.kernels import _quantise_input

    first, _quantise_input.hash = _quantise_input.cache_key, None
    assert _quantise_input.cache_key == first
    launch_some(128)


def test_a_kernels_key_does_not_depend_on_what_was_hashed_before():
    assert_compiles(hash_twice, 90)


def test_processes_compile_only_what_is_missing_and_may_die(tmp_path):
    assert_compiles(cold_warm_and_broken, 90, str(tmp_path))
