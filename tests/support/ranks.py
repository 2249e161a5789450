"""Ranks as threads of the test's own process, which spares each layout the seconds that importing torch takes."""

import json
import math
import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import mkdtemp
from unittest import mock

import msgspec
import torch
from safetensors.torch import save_file

from latentserve import LLM
from latentserve.checkpoint.loader import Loader
from latentserve.engine.executor import LocalExecutor
from latentserve.engine.workers import cluster
from latentserve.engine.workers.channel import Channel
from latentserve.engine.workers.supervisor import Supervisor
from latentserve.engine.workers.worker import invoke, report_failure, report_result
from latentserve.models.assembly import META, assemble
from latentserve.models.source import ModelSource
from latentserve.options import EngineOptions
from latentserve.parallel.group import Group
from latentserve.parallel.layout import Layout
from latentserve.parallel.place import ALONE, find_place
from latentserve.protocol.messages import Call
from latentserve.protocol.step import Plan
from tests.support.tiny import tiny_folder

TENSOR, PIPELINE, DATA = ({f"{kind}_parallel_size": 2} for kind in ("tensor", "pipeline", "data"))
EXPERT = {"enable_expert_parallel": True}
SMALL_ENGINE = {"skip_tokenizer_init": True, "device": "cpu", "max_model_len": 512, "max_num_seqs": 8}
SMALL_ENGINE |= {"num_gpu_blocks_override": 32, "snapshot_memory_gb": 0.002, "max_num_batched_tokens": 100}
HAVE_MTP = ("latent", "sparse", "compressed", "pooled")
_SPLITTABLE = {"grouped": {"num_hidden_layers": 2}, "compressed": {"o_groups": 2}}


@cache
def stored_model(kind):
    """Random files with every tensor that the whole model asks for. Dummy weights would differ between layouts."""
    folder, tensors, generator = Path(mkdtemp(prefix=kind)), {}, torch.Generator().manual_seed(0)
    config = json.loads(Path(tiny_folder(kind), "config.json").read_text()) | _SPLITTABLE.get(kind, {})
    (folder / "config.json").write_text(json.dumps(config))
    options = EngineOptions(
        str(folder), load_format="dummy", speculative_config={"method": "mtp"} if kind in HAVE_MTP else None
    )
    with (
        mock.patch.object(Loader, "matrix", autospec=True, side_effect=Loader.matrix) as matrix,
        mock.patch.object(Loader, "tensor", autospec=True, side_effect=Loader.tensor) as tensor,
    ):
        assemble(ModelSource(options), META, torch.float32, ALONE)
    for part in (part for call in matrix.call_args_list for part in call.args[1]):
        tensors[f"{part.module}.weight"] = torch.randn(part.shape, generator=generator) / part.shape[1] ** 0.5
    for _, name, shape, dtype, draw in (call.args for call in tensor.call_args_list):
        draw(values := torch.empty(shape, dtype=dtype), generator)
        tensors[name] = values + 0.2 * torch.randn(shape, generator=generator) if dtype.is_floating_point else values
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def small_llm(kind, **options):
    return LLM(stored_model(kind), **SMALL_ENGINE | options)


def threaded_llm(kind, **options):
    with ranks_as_threads():
        return small_llm(kind, **options)


class Meetings:
    """Where the threads of each group swap values."""

    def __init__(self):
        self._rooms = {}

    def swap(self, ranks, rank, value):
        barrier, values = self._rooms.setdefault(tuple(ranks), (threading.Barrier(len(ranks), timeout=120), {}))
        values[rank] = value
        barrier.wait()
        found = [values[each] for each in ranks]
        barrier.wait()
        return found

    def place(self, layout, rank):
        def make_group(groups):
            return next((Threads(self, ranks, rank) for ranks in groups if rank in ranks), None)

        place = find_place(layout, rank, make_group)
        return replace(place, gather=lambda values: self.swap([*range(layout.ranks)], rank, values))


class Threads(Group):
    def __init__(self, meetings, ranks, rank):
        super().__init__(ranks.index(rank), len(ranks))
        self._swap = lambda value: meetings.swap(ranks, rank, value)

    def all_reduce(self, x):
        return x.copy_(torch.stack(self._swap(x.clone())).sum(0))

    def gather_rows(self, x):
        parts = self._swap(x.clone())
        assert all(part.shape == x.shape for part in parts)
        return torch.cat(parts)

    def gather_columns(self, x):
        return torch.cat(self._swap(x.clone()), 1)

    def broadcast(self, x):
        first = self._swap(x.clone())[0]
        assert (first.shape, first.dtype) == (x.shape, x.dtype)
        return x.copy_(first)

    def all_to_all(self, x, sent=None, received=None):
        runs = [each[self.rank] for each in self._swap(x.clone().split(sent or len(x) // self.size))]
        assert [len(run) for run in runs] == (received or [len(x) // self.size] * self.size)
        return torch.cat(runs)


class Sent:
    """What each rank was sent."""

    def __init__(self, send):
        self._send = send

    def plans(self, rank):
        return self._arguments(rank, "forward", Plan)

    def masks(self, rank):
        return [masks for masks in self._arguments(rank, "sample", dict[int, bytes]) if masks]

    def _arguments(self, rank, name, kind):
        calls = [call for each in self._send.call_args_list if rank in each.args[1] for call in each.args[2:]]
        return [msgspec.msgpack.decode(call.args, type=list[kind])[0] for call in calls if call.name == name]


@contextmanager
def ranks_as_threads():
    """For engines that start within it. The driver and its channels are the real ones, but there is no heartbeat."""
    meetings = Meetings()

    def run(options, rank, channel):
        try:
            executor = LocalExecutor(options, meetings.place(Layout.of(options), rank))
            channel.send(report_result(executor.spec))
            while calls := channel.receive(list[Call], lambda: False):
                for call in calls:
                    result = invoke(executor, call)
                    if call.replies:
                        channel.send(report_result(result.wait() if hasattr(result, "wait") else result))
        except Exception as error:
            channel.send(report_failure(error))
        channel.close()

    def start_rank(options, rank, channel, *_):
        threading.Thread(target=run, args=(options, rank, Channel(channel))).start()

    with (
        mock.patch.multiple(cluster, start_rank=start_rank, SILENCE_SECONDS=math.inf),
        mock.patch.object(Supervisor, "send", autospec=True, side_effect=Supervisor.send) as send,
    ):
        yield Sent(send)
