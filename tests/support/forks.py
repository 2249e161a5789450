"""A process that has imported torch and Triton once, and forks for each offline compilation.

Importing them, and hashing Triton's library for its cache keys, takes several times as long as most compilations.
A request is a line of JSON on standard input, and its answer is a line with the fork's exit code.
"""

import atexit
import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from functools import cache
from pathlib import Path


def compile_in_fork(*arguments):
    """The exit code and the output of `offline.main`."""
    server = _server()
    with tempfile.NamedTemporaryFile("r") as log:
        try:
            print(json.dumps([log.name, arguments]), file=server.stdin, flush=True)
            return int(server.stdout.readline()), log.read()
        except BaseException:  # a timeout, say: the next test must not get this one's answer
            os.killpg(server.pid, signal.SIGKILL)
            _server.cache_clear()
            raise


@cache
def _server():
    server = subprocess.Popen(
        [sys.executable, "-m", __name__],
        cwd=Path(__file__).parents[2],
        # With NVML, asking whether there is a GPU does not start CUDA, which no fork could then use.
        env=os.environ | {"TRITON_INTERPRET": "0", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
    )
    atexit.register(server.communicate)
    return server


def _serve():
    """The product is imported only in the forks, each of which has a card of its own."""
    gc.disable()
    import torch.fx.experimental.symbolic_shapes  # noqa: F401 (the meta device imports it at its first use)
    from triton.runtime.cache import triton_key

    from tests.support import offline

    triton_key()
    gc.freeze()
    gc.enable()
    for line in sys.stdin:
        log, arguments = json.loads(line)
        if (fork := os.fork()) == 0:
            _run(offline.main, arguments, log)
        print(os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]), flush=True)


def _run(function, arguments, log):
    code, output = 1, os.open(log, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    try:
        function(*arguments)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(code)


if __name__ == "__main__":
    _serve()
