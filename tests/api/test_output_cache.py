"""Freed NumPy outputs are kept for reuse, up to a limit, and stay ordinary arrays."""

import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastnorm
from fastnorm._arrays.outputs import held_bytes
from tests.support.bounds import assert_same_bits
from tests.support.calls import values
from tests.support.interpreters import CHECKOUT

X = values(0, (64, 1024))


@pytest.fixture(autouse=True)
def empty_cache():
    fastnorm.set_output_cache_limit(0)
    fastnorm.set_output_cache_limit(None)
    yield
    fastnorm.set_output_cache_limit(None)


def outputs(count, x=X):
    return [fastnorm.layer_norm(x) for _ in range(count)]


def test_the_limit_can_be_read_set_and_restored():
    for given, limit in (0, 0), (np.int64(12345), 12345), (10**30, 2**63 - 1), (None, 512 * 2**20):
        fastnorm.set_output_cache_limit(given)
        assert fastnorm.get_output_cache_limit() == limit


@pytest.mark.parametrize(
    ("bad", "error"), [(-1, ValueError), (1e6, TypeError), ("1", TypeError), (False, TypeError)]
)
def test_a_bad_limit_changes_nothing(bad, error):
    fastnorm.set_output_cache_limit(7)
    with pytest.raises(error, match=r"^nbytes"):
        fastnorm.set_output_cache_limit(bad)
    assert fastnorm.get_output_cache_limit() == 7


def test_a_freed_output_is_used_again():
    address = fastnorm.layer_norm(X).ctypes.data
    assert held_bytes() == X.nbytes
    y = fastnorm.rms_norm(X.reshape(128, 512))
    assert (y.ctypes.data, held_bytes()) == (address, 0)


@pytest.mark.parametrize(("first", "second"), [(33, 64), (60, 40), (1030, 1100)])
def test_it_serves_a_similar_size_too(first, second):
    x = np.resize(X, (max(first, second), 1024))
    address = fastnorm.layer_norm(x[:first]).ctypes.data
    assert x[:second].nbytes <= held_bytes() < (2 if first < 1024 else 1.125) * x[:first].nbytes
    assert fastnorm.layer_norm(x[:second]).ctypes.data == address


@pytest.mark.parametrize("view", [lambda y: y[3], memoryview, np.from_dlpack])
def test_memory_that_a_view_holds_is_not_used_again(view):
    held = view(fastnorm.layer_norm(X))
    before = np.array(held)
    assert held_bytes() == 0
    outputs(2, -X)
    assert_same_bits(np.array(held), before)


@pytest.mark.parametrize(("share", "kept"), [(0, 0), (0.99, 0), (1, 1), (2.5, 2)])
def test_no_more_than_the_limit_is_kept(share, kept):
    fastnorm.set_output_cache_limit(int(share * X.nbytes))
    outputs(4)
    assert held_bytes() == kept * X.nbytes


def test_a_lower_limit_releases_memory_at_once():
    alive = outputs(1)
    outputs(3)
    for kept in 3, 1, 0:
        fastnorm.set_output_cache_limit(kept * X.nbytes)
        assert held_bytes() == kept * X.nbytes
    alive.clear()
    assert held_bytes() == 0


def test_ever_new_sizes_do_not_pile_up():
    for rows in range(16, 64):
        fastnorm.layer_norm(X[:rows])
    assert 0 < held_bytes() <= 8 * X.nbytes


MEMORY = """
    import resource
    from pathlib import Path
    import numpy as np
    import fastnorm

    MIB = 2**20
    fastnorm.set_num_threads(1)

    def used(kind):
        return int(Path("/proc/self/status").read_text().split(kind + ":")[1].split()[0]) * 1024
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@on_linux
def test_a_limit_of_zero_gives_the_memory_back_to_the_system():
    code = """
        x = np.ones((16 * 256, 1024), np.float32)
        before = used("VmRSS")
        pinned = []
        for rows in np.random.default_rng(0).integers(4 * 256, 16 * 256, 100):
            fastnorm.layer_norm(x[:rows])
            pinned.append(bytes(50_000))
        fastnorm.set_output_cache_limit(0)
        assert used("VmRSS") - before < 16 * MIB
    """
    CHECKOUT.run(MEMORY, code)


@on_linux
def test_kept_outputs_make_room_when_memory_runs_out():
    code = """
        x = np.ones((42 * 256, 1024), np.float32)
        fastnorm.layer_norm(x[:1])
        resource.setrlimit(resource.RLIMIT_AS, (used("VmSize") + 100 * MIB,) * 2)
        for size in 40, 41, 42:
            fastnorm.layer_norm(x[: size * 256])
    """
    CHECKOUT.run(MEMORY, code)


def test_other_arrays_never_enter_the_cache():
    y = fastnorm.layer_norm(X)
    assert (y + y).any() and y.copy().any()
    fastnorm.layer_norm(X, out=np.empty_like(X))
    assert held_bytes() == 0


def test_nothing_of_an_earlier_output_shows_through():
    fastnorm.layer_norm(np.full_like(X, np.nan))
    assert not fastnorm.mvn(X, axis=1, mask=np.zeros((1, 1), bool)).any()


def test_an_output_is_an_ordinary_array():
    y = fastnorm.layer_norm(X)
    assert y.flags.owndata and y.base is None
    expected = pickle.loads(pickle.dumps(y))
    for rows in 100, 40:
        y.resize((rows, 1024), refcheck=False)
        assert_same_bits(y[:40], expected[:40])
        assert not y[64:].any()
    del y
    assert_same_bits(fastnorm.layer_norm(X[:40]), expected[:40])


def test_tracemalloc_sees_outputs_come_and_go():
    outputs(2)
    tracemalloc.start()
    try:
        y = fastnorm.layer_norm(X)
        during = tracemalloc.get_traced_memory()[0]
        del y
        after = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert during >= X.nbytes > 10 * after


def test_threads_never_get_the_same_memory():
    xs = [values(seed, X.shape) for seed in range(4)]
    expected = [fastnorm.layer_norm(x) for x in xs]

    def work(index):
        for repeat in range(30):
            for y in outputs(2, xs[index]):
                assert_same_bits(y, expected[index])
            fastnorm.set_output_cache_limit(repeat % 5 * X.nbytes)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
