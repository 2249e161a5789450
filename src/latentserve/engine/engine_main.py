"""The engine process: steps the core for the server that started it. See `engine_process.py` for the other end."""

import gc
import time
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

from latentserve.engine.interpreter import rare_collections, show_logs
from latentserve.engine.workers.channel import TICK_SECONDS, Report
from latentserve.engine.workers.worker import Parent, invoke, report_result
from latentserve.options import EngineOptions

if TYPE_CHECKING:
    from latentserve.engine.core import EngineCore


def _start_core(options: EngineOptions) -> "EngineCore":
    gc.disable()  # importing torch makes a great many objects and hardly any garbage
    from latentserve.engine.core import start_core  # it takes seconds, and the parent is watched by then

    gc.freeze()
    gc.enable()
    return start_core(options)


@rare_collections()
def _serve(parent: Parent, core: "EngineCore") -> None:
    stats_due = 0.0
    while True:
        for call in parent.calls(wait=not core.has_work):
            if call.name == "close":
                return
            result = invoke(core, call)
            if call.replies:
                parent.channel.send(report_result(result))
        report = Report(updates=core.step() if core.has_work else [])
        if (now := time.monotonic()) >= stats_due or not core.has_work:
            report.stats, stats_due = core.stats(), now + TICK_SECONDS
        if report.updates or report.stats:
            parent.channel.send(report)


def main(start_core: Callable[[EngineOptions], "EngineCore"] = _start_core) -> None:
    def run() -> None:
        options = EngineOptions(**parent.arguments["options"])
        with closing(start_core(options)) as core:
            if not options.skip_tokenizer_init:
                core.prepare_grammars()  # or the first grammar would stall every running request
            gc.freeze()  # a full collection over torch and the model would stall a step
            parent.channel.send(report_result(core.info))
            _serve(parent, core)

    parent = Parent()
    show_logs()
    parent.run(run)


if __name__ == "__main__":
    main()
