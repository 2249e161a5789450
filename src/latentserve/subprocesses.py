"""Running one of the package's modules in a new interpreter. Unlike `multiprocessing`, it leaves `__main__` alone."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

Process = subprocess.Popen[bytes]


def run_module(module: str, *arguments: str, **popen: Any) -> Process:
    environment, home = dict(popen.pop("env", os.environ)), Path(__file__).parents[1]
    if home.name not in ("site-packages", "dist-packages"):  # a script may have found the package through sys.path
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")]))
    # -P keeps the current folder, which may be a checkpoint's, off the import path.
    command = [sys.executable, "-P", "-m", module, *arguments]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, **popen)
