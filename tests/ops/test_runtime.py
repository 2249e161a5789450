"""The kernel policy, the two launch paths, and the way back from a Hopper kernel that does not build."""

import importlib
import inspect
import pkgutil
import subprocess
import sys
from contextvars import Context
from unittest import mock

import pytest
import torch

from latentserve import ops
from latentserve.errors import ConfigError
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.mla.reference import mla_decode, mla_prefill
from latentserve.ops.norm.reference import Norm, rms_norm
from latentserve.ops.runtime.dispatch import Operation
from latentserve.ops.sparse.reference import Selection, sparse_attention
from latentserve.ops.weight import Weight
from tests.support.batches import make_batch
from tests.support.offline import assert_compiles

pytest.importorskip("triton")


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def operations():
    names = [module.name for module in pkgutil.walk_packages(ops.__path__, "latentserve.ops.")]
    modules = [importlib.import_module(name) for name in names if "hopper" not in name]
    return {each for module in modules for each in vars(module).values() if isinstance(each, Operation)}


def test_every_kernel_has_its_references_name_and_signature():
    assert mla_decode in operations()
    for each in operations():
        assert each.kernel is not each and each.kernel.__name__ == each.reference.__name__
        assert inspect.signature(each.kernel) == inspect.signature(each.reference)


def test_references_do_not_import_triton():
    imports = ", ".join({each.reference.__module__ for each in operations()})
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['triton'] = None; import {imports}"], check=True)


def test_the_pdl_switch_is_read_at_each_start(monkeypatch):
    from latentserve.ops.runtime.policy import Policy, policy, resolve_policy

    monkeypatch.delenv("LATENTSERVE_PDL", raising=False)
    assert [Policy.of(capability, 1, 1).pdl for capability in (80, 89, 90, 120)] == [False, False, True, True]
    before = resolve_policy()
    monkeypatch.setenv("LATENTSERVE_PDL", "0")
    assert policy() == before
    assert resolve_policy() == policy() == before._replace(pdl=False)
    monkeypatch.setenv("LATENTSERVE_PDL", "off")
    with pytest.raises(ConfigError, match="LATENTSERVE_PDL must be 0 or 1"):
        resolve_policy()
    monkeypatch.undo()
    resolve_policy()


def both_launch_paths():
    from triton.runtime import driver

    from latentserve.ops.runtime import launch
    from latentserve.ops.runtime.policy import policy, resolve_policy

    x, norm, out, calls = empty(3, 64), Norm(empty(64), 1e-6), empty(3, 64), []
    rms_norm(x, norm, out)
    driver.active.launcher_cls = lambda _, metadata: lambda *args: calls.append((metadata.launch_pdl, *args))
    driver.active.utils.load_binary = lambda *_: ("module", "function", 32, 0, 1024)
    driver.active.utils.unload_module = lambda _: None
    torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream = lambda: 0, lambda _: 0
    assert launch.KNOWN_INTERNALS, "compare `_launch_directly` with this release's `JITFunction.run`, then admit it"
    for pdl in (False, True):
        resolve_policy(policy()._replace(pdl=pdl))
        for launch.KNOWN_INTERNALS in (False, True):
            Context().run(rms_norm.kernel, x, norm, out)  # an empty context diverts nothing
        public, direct = calls[-2:]
        assert public[:7] == direct[:7] and direct[:4] == (pdl, 3, 1, 1)
        assert direct[7:10] == (None, None, None)  # the hooks, and what they would be told
        assert all(a is b or a == b for a, b in zip(public[10:], direct[10:], strict=True))


def broken_hopper_kernels():
    from triton import knobs

    from latentserve.ops.mla import decode, prefill
    from latentserve.ops.runtime import policy
    from latentserve.ops.sparse import attention_kernels

    assert not [name for name in sys.modules if name.startswith("latentserve") and "hopper" in name]
    from latentserve.ops.mla import decode_hopper, prefill_hopper

    knobs.compilation.always_compile = True  # Triton 3.6 hashes no builtin, and would find the sound kernels on disk
    prefill_hopper.tma_load = decode_hopper.barrier  # these two do not compile
    decode_hopper._async_load = decode_hopper.barrier
    sys.modules["latentserve.ops.sparse.attention_hopper"] = None  # and this one does not import
    with torch.device("cpu"):
        batch = make_batch([(70, 1), (0, 40)], "cpu")
    cache, kv_up, q = CacheRows(empty(192, 576)), Weight(empty(256, 512), 256, 512), empty(1, 64, 512)
    selection = Selection(torch.empty(9, dtype=torch.int32), torch.empty(1, 2, dtype=torch.int32))
    for module, portable, operation in [
        (prefill, "_mla_prefill", lambda: mla_prefill(empty(41, 1, 192), kv_up, cache, batch, 0.1, empty(41, 1, 128))),
        (decode, "_mla_decode", lambda: mla_decode(q, empty(1, 64, 64), cache, batch, 0.1)),
        (
            attention_kernels,
            "_sparse_attention",
            lambda: sparse_attention(q, empty(1, 64, 64), [(cache, selection)], 0.1),
        ),
    ]:
        with mock.patch.object(policy, "log") as log, mock.patch.object(module, "launch") as launch:
            operation(), operation()
        assert log.warning.call_count == 1
        assert [call.args[0].__name__ for call in launch.call_args_list].count(portable) == 2
    policy.failed_kernels.clear()


def launching():
    both_launch_paths()
    broken_hopper_kernels()


def test_both_launch_paths_agree_and_a_broken_hopper_kernel_warns_once_and_falls_back():
    assert_compiles(launching, 90)
