"""The hardware and the versions behind a set of figures."""

from __future__ import annotations

import contextlib
import io
import os
import platform
import re
import sys
import time
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

LIBRARIES = ("fastnorm", "numpy", "torch", "onnxruntime", "openvino", "scipy", "cupy")
SETTINGS = ("OMP_", "GOMP_", "KMP_", "MALLOC_", "FASTNORM_", "ONEDNN_", "ATEN_")


def describe_machine() -> dict[str, Any]:
    """What a reader needs to judge or repeat a run. Lists only the libraries that it loaded."""
    import fastnorm

    with contextlib.redirect_stdout(io.StringIO()) as config:
        fastnorm.show_config()
    return {
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "cpu": _read("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine(),
        "cores": os.cpu_count(),
        "caches": {
            f"L{_read(cache / 'level')} {_read(cache / 'type')}": _read(cache / "size")
            for cache in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"))
        },
        "memory": _read("/proc/meminfo", r"MemTotal:\s*(.*)"),
        "huge_pages": _read("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(.*)\]"),
        "system": platform.platform(),
        "python": platform.python_version(),
        "versions": {
            name: str(sys.modules[name].__version__) for name in LIBRARIES if name in sys.modules
        },
        "fastnorm_config": config.getvalue().splitlines(),
        "environment": {key: os.environ[key] for key in os.environ if key.startswith(SETTINGS)},
    }


class OtherLoad:
    """Watches how much of the machine other processes use, from its creation on.

    One busy process can put two spinning threads on one core, and then each parallel call takes a
    tick of the scheduler, however little work it has.
    """

    HARMFUL_CORES = 0.2

    def __init__(self) -> None:
        self._start, self._used = time.perf_counter(), self._seconds_used()

    def harmful_cores(self) -> float | None:
        """The cores that they kept busy on average, or None if too few to matter."""
        cores = (self._seconds_used() - self._used) / (time.perf_counter() - self._start)
        return cores if cores > self.HARMFUL_CORES else None

    @staticmethod
    def _seconds_used() -> float:
        ticks = (_read("/proc/stat", r"cpu +(.*)") or "").split()
        busy = ticks[:3] + ticks[7:8]  # user, nice, system, and stolen by a virtual machine's host
        everyone = sum(map(int, busy)) / os.sysconf("SC_CLK_TCK")
        return everyone - sum(os.times()[:4])


def _read(path: str | Path, pattern: str = "(.*)") -> str | None:
    """The first group of `pattern` in a file that only Linux has."""
    found = re.search(pattern, Path(path).read_text()) if Path(path).exists() else None
    return found[1] if found else None
