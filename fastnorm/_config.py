"""What this installation is, and how many threads it uses.

Compiled modules are imported on first use, for the reason that _cpu/runtime.pyx gives.
"""

from __future__ import annotations

import platform
from pathlib import Path

from fastnorm import _checks
from fastnorm._version import __version__

MAX_THREADS = 1024  # A wild count would use up the system's threads.


def get_num_threads() -> int:
    """The most threads that a CPU call made from here would use.

    Returns
    -------
    int
        1 in a forked child process and in a build without OpenMP.

    Examples
    --------
    >>> fastnorm.get_num_threads() >= 1
    True
    """
    from fastnorm._cpu import threads

    return threads.get_count()


def set_num_threads(n: int | None) -> None:
    """Use up to `n` threads in each CPU call, from any thread. Results do not depend on it.

    Parameters
    ----------
    n : int or None
        From 1 to 1024. None returns to OpenMP's own setting, which OMP_NUM_THREADS and
        threadpoolctl control and which, without OMP_NUM_THREADS, stays within a container's quota.

    Examples
    --------
    >>> fastnorm.set_num_threads(1)
    >>> fastnorm.get_num_threads()
    1
    >>> fastnorm.set_num_threads(None)
    """
    from fastnorm._cpu import threads

    count = 0 if n is None else _checks.integer(n, "n")
    if n is not None and not 1 <= count <= MAX_THREADS:
        raise ValueError(f"n is {n}, but must be from 1 to {MAX_THREADS}, or None")
    threads.set_count(count)


def get_include() -> str:
    """The folder to put on Cython's include path for ``from fastnorm.capi cimport ...``."""
    return str(Path(__file__).resolve().parents[1])


def show_config() -> None:
    """Print the version, the instruction sets, OpenMP, the thread count and the GPUs."""
    import numpy

    from fastnorm import _gpu
    from fastnorm._cpu import driver, isa, threads

    openmp = threads.openmp_version
    lines = {
        "fastnorm": __version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "NumPy": numpy.__version__,
        "instruction set": f"{driver.current_isa()} (built: {', '.join(isa.built())})",
        "OpenMP": f"yes (version {openmp})" if openmp else "no: built without it, so serial",
        "threads": f"{get_num_threads()}{' (forked process)' if threads.in_forked_child() else ''}",
        "GPU": _gpu.describe(),
    }
    for label, value in lines.items():
        print(f"{label:<17}{value}")
