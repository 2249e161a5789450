"""How much host memory there is. A container's limit does not show in the machine's figures."""

from pathlib import Path

import psutil

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def host_memory(ranks: int = 1) -> int:
    """What is still free, if this many processes have each taken as much as this one."""
    limits = [int(text) for path in _CGROUP_LIMITS if path.exists() and (text := path.read_text().strip()).isdigit()]
    used = ranks * psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - used for limit in limits)])
