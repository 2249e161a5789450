"""Ranks as threads of the test's own process, which spares each layout the seconds that importing torch takes."""

import json
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from tempfile import mkdtemp
from unittest import mock

import msgspec
import torch
from safetensors.torch import save_file

from latentserve import LLM
from latentserve.checkpoint.loader import Loader
from latentserve.engine.executor import LocalExecutor
from latentserve.engine.workers.messages import Order, Reply
from latentserve.engine.workers.rank import obey, ready
from latentserve.models.assembly import META, assemble
from latentserve.models.source import ModelSource
from latentserve.options import EngineOptions
from latentserve.parallel.group import Group
from latentserve.parallel.layout import Layout
from latentserve.parallel.place import ALONE, find_place
from tests.support.tiny import tiny_folder

TENSOR, PIPELINE, DATA = ({f"{kind}_parallel_size": 2} for kind in ("tensor", "pipeline", "data"))
EXPERT = {"enable_expert_parallel": True}
SMALL_ENGINE = {"skip_tokenizer_init": True, "device": "cpu", "max_model_len": 512, "max_num_seqs": 8}
SMALL_ENGINE |= {"num_gpu_blocks_override": 32, "snapshot_memory_gb": 0.002, "max_num_batched_tokens": 100}
HAVE_MTP = ("latent", "sparse", "compressed")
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
    with mock.patch("latentserve.engine.workers.parallel_core.Cluster", ThreadCluster):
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


def _over_the_wire(message, kind):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=kind)


class ThreadCluster:
    """Stands in for `Cluster`. `orders` keeps what each rank was told."""

    def __init__(self, options):
        self._options, self._layout, self._meetings = options, Layout.of(options), Meetings()
        ranks = range(options.ranks)
        self._queues, self._awaited = [SimpleQueue() for _ in ranks], [deque() for _ in ranks]
        self.orders = [[] for _ in ranks]
        self._pool, self._ranks = ThreadPoolExecutor(options.ranks), []

    def start(self):
        answers = [self.expect(rank) for rank in range(self._options.ranks)]
        self._ranks = [self._pool.submit(self._run, rank) for rank in range(self._options.ranks)]
        return [self.wait(answer).ready for answer in answers]

    def send(self, ranks, order):
        for rank in ranks:
            self.orders[rank].append(_over_the_wire(order, Order))
            self._queues[rank].put(_over_the_wire(order, Order))

    def expect(self, rank):
        self._awaited[rank].append(answer := Future())
        return answer

    def wait(self, answer):
        while True:
            self.check()
            try:
                return answer.result(0.1)
            except TimeoutError:
                continue

    def check(self):
        for rank in self._ranks:
            if rank.done():
                rank.result()

    def end(self, failure=None):
        for queue in self._queues:
            queue.put(None)
        self._pool.shutdown(wait=False)

    def _run(self, rank):
        executor = LocalExecutor(self._options, self._meetings.place(self._layout, rank))
        self._awaited[rank].popleft().set_result(_over_the_wire(ready(executor), Reply))
        while (order := self._queues[rank].get()) is not None:
            if (reply := obey(executor, order)) is not None:
                reply = reply if isinstance(reply, Reply) else Reply(result=reply.wait())
                self._awaited[rank].popleft().set_result(_over_the_wire(reply, Reply))
