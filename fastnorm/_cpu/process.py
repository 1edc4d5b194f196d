"""What Linux and the environment say that bears on threads. Other systems give the defaults."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC


def read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def is_forked(root: Path = Path("/")) -> bool:
    """Whether this process is a fork, which a handler registered after the fork cannot tell."""
    fields_after_name = read(root / "proc/self/stat").rpartition(")")[2].split()
    return len(fields_after_name) > 6 and bool(int(fields_after_name[6]) & FORKED_WITHOUT_EXEC)


def openmp_stack_bytes() -> int:
    """What the environment asks for each of OpenMP's threads, or 0."""
    for name in "OMP_STACKSIZE", "GOMP_STACKSIZE":
        if given := re.fullmatch(r"\s*(\d{1,20})\s*([bkmg]?)\s*", os.getenv(name, "").lower()):
            return min(int(given[1]) << 10 * "bkmg".index(given[2] or "k"), sys.maxsize)
    return 0


def cpu_quota(root: Path = Path("/")) -> int | None:
    """The tightest CPU limit on this process's control groups, rounded up to whole CPUs."""
    limits = []
    for group in control_groups(root):
        version_1 = read(group / "cpu.cfs_quota_us") + read(group / "cpu.cfs_period_us")
        match (read(group / "cpu.max") or version_1).split():
            case [quota, period] if quota.isdigit():  # No limit is "max" or -1.
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits, default=None)


def control_groups(root: Path) -> Iterator[Path]:
    """This process's groups and their ancestors: a container mounts its own as the topmost."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / level for level in (group, *group.parents))
