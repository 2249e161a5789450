"""The driver's CPU time in a decode step of eight replicas that exchange tokens, with 256 sequences each.

python -m benchmarks.driver_time

The engine core and its channels are the real ones. Each rank is a process that answers at once, and is not counted.
"""

import os
import random
import socket
import time
from unittest import mock

from msgspec import msgpack

from benchmarks.shapes import write_shape
from latentserve.engine.core import start_core
from latentserve.engine.interpreter import rare_collections
from latentserve.engine.workers import cluster
from latentserve.engine.workers.channel import Channel
from latentserve.engine.workers.worker import report_result
from latentserve.options import EngineOptions
from latentserve.protocol.control import EngineInfo, ExecutorSpec
from latentserve.protocol.messages import Call, Report
from latentserve.protocol.request import CoreRequest
from latentserve.protocol.step import Capacity, Plan, StepResult

REPLICAS, SEQUENCES, PROMPT, STEPS, PAGE, REPEATS = 8, 256, 1024, 64, 64, 5


def start_rank(options: EngineOptions, rank: int, connection: socket.socket, *_: object) -> None:
    parent = os.getpid()
    if os.fork():
        return connection.close()
    channel, tokens = Channel(connection), 2 * SEQUENCES * PROMPT
    info = EngineInfo("", "none", 30000, 2 * PROMPT, tokens, 0, 0, "cpu", "float32", PAGE)
    channel.send(report_result(ExecutorSpec(info, Capacity(PAGE, tokens // PAGE, SEQUENCES), tokens, True)))
    while calls := channel.receive(list[Call], lambda: os.getppid() != parent):
        for call in calls:
            if call.name == "forward":
                (plan,) = msgpack.decode(call.args, type=tuple[Plan])
            elif call.replies:
                channel.send(report_result(StepResult({work.slot: [1000] for work in plan.work})))
    os._exit(0)


def main() -> None:
    model, times = write_shape("deepseek-v2-lite"), []
    options = EngineOptions(model, load_format="dummy", data_parallel_size=REPLICAS, enable_expert_parallel=True)
    with mock.patch.multiple(cluster, start_rank=start_rank, SILENCE_SECONDS=600):
        core = start_core(options)
    for id in range(REPLICAS * SEQUENCES):
        core.add(CoreRequest(id, random.choices(range(1000, 30000), k=PROMPT), PROMPT))
    with rare_collections():
        while len(core.step()) < REPLICAS * SEQUENCES:
            pass
        for _ in range(REPEATS):
            begun = time.process_time()
            for _ in range(STEPS):
                msgpack.encode(Report(updates=core.step()))  # as for the server
            times.append((time.process_time() - begun) / STEPS)
    core.close()
    print(f"{min(times) * 1e3:.1f} ms of CPU time a step, at best; {max(times) * 1e3:.1f} at worst")


if __name__ == "__main__":
    main()
