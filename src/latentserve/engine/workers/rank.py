"""One rank's process. The main thread launches steps; others talk to the driver, so that it never has to wait."""

import gc
import json
import logging
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from latentserve.engine.collector import rare_collections
from latentserve.engine.workers.channel import FrameReader, frame
from latentserve.engine.workers.messages import HEARTBEAT_SECONDS, Order, Ready, Reply
from latentserve.engine.workers.rank_process import store_host
from latentserve.errors import ConfigError
from latentserve.options import EngineOptions

if TYPE_CHECKING:
    from latentserve.engine.executor import LocalExecutor, Pending


class Driver:
    """The line to the driver. The process ends when the line does, or its parent, whatever the main thread is in."""

    def __init__(self, channel: socket.socket, parent: int) -> None:
        self.orders: SimpleQueue[Order] = SimpleQueue()
        self._channel, self._parent = channel, parent
        self._sending = threading.Lock()
        self.spawn(self._read)
        self.spawn(self._beat)

    def spawn(self, task: Callable[[], None]) -> None:
        threading.Thread(target=self.guard, args=(task,), daemon=True).start()

    def guard(self, task: Callable[[], None]) -> None:
        """A rank that fails stays until the driver ends it, so that the others do not blur the cause with theirs."""
        try:
            task()
        except ConfigError as error:
            self.send(Reply(refusal=str(error)))
        except Exception:
            self.send(Reply(crash=traceback.format_exc()))
        threading.Event().wait()

    def _read(self) -> None:
        reader = FrameReader(Order)
        with suppress(OSError):
            while data := self._channel.recv(1 << 18):
                for order in reader.feed(data):
                    self.orders.put(order)
        os._exit(1)

    def _beat(self) -> None:
        while os.getppid() == self._parent:  # a fork of the parent would keep the line open
            self.send(Reply())
            time.sleep(HEARTBEAT_SECONDS)
        os._exit(1)

    def send(self, reply: Reply) -> None:
        data = frame(reply)
        try:
            with self._sending:
                self._channel.sendall(data)
        except OSError:
            os._exit(1)


def _start(arguments: dict[str, Any]) -> "LocalExecutor":
    from latentserve.engine.executor import LocalExecutor  # torch takes seconds, and the parent is watched by then
    from latentserve.parallel.distributed import join, open_store

    options = EngineOptions(**arguments["options"])
    store = open_store(store_host(options), arguments["store_port"], arguments["store"])
    return LocalExecutor(options, join(options, arguments["rank"], store))


def ready(executor: "LocalExecutor") -> Reply:
    return Reply(ready=Ready(executor.info, executor.capacity, executor.token_budget, executor.overlap_scheduling))


def obey(executor: "LocalExecutor", order: Order) -> "Reply | Pending | None":
    if order.plan is not None:
        executor.forward(order.plan)
        if not order.samples:
            executor.sample({})
    elif order.masks is not None:
        pending = executor.sample(order.masks)
        return pending if order.replies else None
    elif order.count_experts:
        return Reply(expert_tokens=executor.expert_tokens() or {})
    return None


@rare_collections()
def _serve(driver: Driver, executor: "LocalExecutor") -> None:
    gc.freeze()  # a full collection over torch and the model would stall a step, and with it every rank
    replies: SimpleQueue[Reply | Pending] = SimpleQueue()
    replies.put(ready(executor))
    driver.spawn(lambda: _report(driver, executor, replies))
    while True:
        if (reply := obey(executor, driver.orders.get())) is not None:
            replies.put(reply)


def _report(driver: Driver, executor: "LocalExecutor", replies: "SimpleQueue[Reply | Pending]") -> None:
    executor.adopt_thread()
    while True:
        reply = replies.get()
        driver.send(reply if isinstance(reply, Reply) else Reply(result=reply.wait()))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group, and is the parent's business
    sys.setswitchinterval(0.0005)  # a result must not wait 5 ms for the thread that launches kernels
    arguments = json.loads(sys.argv[1])
    if arguments["rank"]:
        logging.getLogger("latentserve").setLevel(logging.ERROR)  # every rank would give the same warnings
    channel = socket.socket(fileno=arguments["channel"])
    channel.setblocking(True)
    channel.set_inheritable(False)
    driver = Driver(channel, arguments["parent"])
    driver.guard(lambda: _serve(driver, _start(arguments)))


if __name__ == "__main__":
    main()
