"""How much host memory there is. A container's limit does not show in the machine's figures."""

from pathlib import Path

import psutil

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def container_limits() -> list[int]:
    return [int(text) for path in _CGROUP_LIMITS if path.exists() and (text := path.read_text().strip()).isdigit()]


def host_memory() -> int:
    """What the page cache can have."""
    return min([psutil.virtual_memory().available, *container_limits()])
