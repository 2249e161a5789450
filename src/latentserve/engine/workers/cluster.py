"""The driver's hold on all ranks. It takes part in no collective, so it can always tell when a rank is lost."""

import logging
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress

from latentserve.engine.workers import messages as protocol
from latentserve.engine.workers.channel import FrameReader, frame
from latentserve.engine.workers.messages import Order, Ready, Reply
from latentserve.engine.workers.nodes import OtherNodes, listen
from latentserve.engine.workers.rank_process import end_ranks, local_ranks, start_rank, store_host
from latentserve.errors import ConfigError, EngineError, LatentserveError
from latentserve.options import EngineOptions

log = logging.getLogger(__name__)

# Waits are counted in ticks, not by the clock: a machine that was suspended has lost no rank.
_TICK_SECONDS = 1
_STARTING_PATIENCE = 15  # times the usual silence: loading a library from a slow disk holds the heartbeat back
_BLAME_SECONDS = 0.5  # when a rank dies, its neighbours crash too, and its death is the cause to report


class Cluster:
    """After any failure, every rank has been ended and every call raises that failure."""

    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        self._channels: dict[int, socket.socket] = {}
        self._awaited: dict[int, deque[Future[Reply]]] = {rank: deque() for rank in range(options.ranks)}
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._nodes = OtherNodes(options)
        self._failure: LatentserveError | None = None
        self._lock = threading.RLock()

    def start(self) -> list[Ready]:
        with listen(store_host(self._options), 0) as store:
            port = store.getsockname()[1]
            self._nodes.admit(self._channels, port)
            for rank in local_ranks(self._options, 0):
                self._channels[rank], theirs = socket.socketpair()
                with theirs:
                    self._processes[rank] = start_rank(self._options, rank, theirs, port, None if rank else store)
        answers = [self.expect(rank) for rank in self._awaited]
        for rank in self._channels:
            threading.Thread(target=self._listen, args=(rank,), name=f"rank {rank}", daemon=True).start()
        return [ready for answer in answers if (ready := self.wait(answer, timed=False).ready)]

    def send(self, ranks: Iterable[int], order: Order) -> None:
        data = frame(order)
        for rank in ranks:
            unsent = memoryview(data)
            while unsent:
                self.check()
                try:
                    unsent = unsent[self._channels[rank].send(unsent) :]
                except OSError:  # the rank is slow or gone, and its listener is the judge of that
                    time.sleep(0.01)

    def expect(self, rank: int) -> Future[Reply]:
        """The rank's answer to the next order that asks for one."""
        with self._lock:
            self.check()
            answer: Future[Reply] = Future()
            self._awaited[rank].append(answer)
            return answer

    def wait(self, answer: Future[Reply], timed: bool = True) -> Reply:
        waited = 0
        while not timed or waited < protocol.STEP_SECONDS:
            with suppress(TimeoutError):
                return answer.result(_TICK_SECONDS)
            waited += _TICK_SECONDS
        hung = EngineError(
            f"A step has not ended after {waited} s, so a rank has hung. Check the GPUs and their links."
        )
        self.end(hung)
        raise hung

    def check(self) -> None:
        with self._lock:
            if self._failure is not None:
                raise self._failure

    def end(self, failure: LatentserveError | None = None) -> None:
        with self._lock:
            if self._failure is not None:
                return
            self._failure = failure or EngineError("The engine has been closed.")
            self._nodes.dismiss(failure)
            end_ranks(self._processes.values())
            for channel in self._channels.values():
                with suppress(OSError):
                    channel.shutdown(socket.SHUT_RDWR)
                channel.close()
            for answers in self._awaited.values():
                while answers:
                    answers.popleft().set_exception(self._failure)

    def _listen(self, rank: int) -> None:
        channel, reader = self._channels[rank], FrameReader(Reply)
        silence, patience = 0, protocol.SILENCE_SECONDS * _STARTING_PATIENCE
        with suppress(OSError):
            channel.settimeout(_TICK_SECONDS)
            while silence < patience:
                try:
                    if not (data := channel.recv(1 << 18)):
                        break
                except TimeoutError:
                    silence += _TICK_SECONDS
                    continue
                silence = 0
                for reply in reader.feed(data):
                    patience = protocol.SILENCE_SECONDS if reply.ready else patience
                    self._take(rank, reply)
        what = f"has been silent for {silence} s" if silence >= patience else self._death(rank)
        self.end(EngineError(f"{self._name(rank)} {what}, so all ranks were ended. Check its machine and start again."))

    def _take(self, rank: int, reply: Reply) -> None:
        if reply.refusal is not None:
            self.end(ConfigError(reply.refusal))
        elif reply.crash is not None:
            time.sleep(_BLAME_SECONDS)
            if self._failure is None:
                log.error("%s failed:\n%s", self._name(rank), reply.crash)
            self.end(EngineError(f"{self._name(rank)} failed: {reply.crash.strip().splitlines()[-1]}"))
        elif reply != Reply():
            with self._lock:
                if self._failure is None:
                    self._awaited[rank].popleft().set_result(reply)

    def _death(self, rank: int) -> str:
        if rank not in self._processes:
            return "has died or lost its connection"
        with suppress(subprocess.TimeoutExpired):
            status = self._processes[rank].wait(_BLAME_SECONDS / 2)
            return "was killed (most often for lack of memory)" if status == -9 else f"ended with status {status}"
        return "has died"

    def _name(self, rank: int) -> str:
        node = rank // len(local_ranks(self._options, 0))
        return f"Rank {rank}" + (f" on node {node}" if self._options.nnodes > 1 else "")
