"""How many threads a call gets, and that forked processes finish."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastnorm
from fastnorm._cpu import process, threads
from tests.support.interpreters import CHECKOUT, each_installation, needs_threads
from tests.support.problems import each

PRELUDE = """
    import os
    import numpy as np

    x = np.random.default_rng(0).standard_normal((64, 8192), dtype=np.float32)

    def normalize(_=None):
        import fastnorm
        return fastnorm.layer_norm(x)

    def threads_started():
        "By one call. A runtime keeps its threads, so a second call starts only what it lacks."
        from fastnorm._cpu import threads
        threads.allow_rests(False)
        before = set(os.listdir("/proc/self/task"))
        normalize()
        return len(set(os.listdir("/proc/self/task")) - before)
"""
USE_TORCH = """
    import torch
    torch.set_num_threads(3)
    torch.nn.functional.layer_norm(torch.from_numpy(x), x.shape[1:])
"""
USE_FASTNORM = """
    import fastnorm
    normalize()
"""
TORCH_ORDERS = {
    "torch_first": [USE_TORCH, USE_FASTNORM],
    "fastnorm_first": [USE_FASTNORM, USE_TORCH],
    "fastnorm_imported_first": ["import fastnorm", USE_TORCH, USE_FASTNORM],
}


@pytest.fixture
def restore_threads():
    yield
    fastnorm.set_num_threads(None)


def test_the_count_is_set_for_every_thread_until_it_is_reset(restore_threads):
    default = fastnorm.get_num_threads()
    fastnorm.set_num_threads(np.int64(5))
    with ThreadPoolExecutor() as pool:
        assert pool.submit(fastnorm.get_num_threads).result() == (
            5 if threads.openmp_version else 1
        )
    fastnorm.set_num_threads(None)
    assert fastnorm.get_num_threads() == default


@pytest.mark.parametrize("count", [0, -1, 1025, 2**70, 2.0, "2", True, np.ones(2, int)], ids=repr)
def test_a_bad_count_changes_nothing(count, restore_threads):
    fastnorm.set_num_threads(1)
    with pytest.raises(
        ValueError if type(count) is int else TypeError, match=r"^n is .*, but must be"
    ):
        fastnorm.set_num_threads(count)
    assert fastnorm.get_num_threads() == 1


@needs_threads
@each_installation
def test_each_way_to_choose_the_count(python):
    code = """
        import fastnorm
        from threadpoolctl import threadpool_limits

        assert fastnorm.get_num_threads() == 3
        with threadpool_limits(1, "openmp"):
            assert (fastnorm.get_num_threads(), threads_started()) == (1, 0)
        assert threads_started() == 2
        with threadpool_limits(4, "openmp"):
            assert threads_started() == 1
            fastnorm.set_num_threads(7)
            assert threads_started() == 3
        fastnorm.set_num_threads(None)
        assert fastnorm.get_num_threads() == 3
    """
    python.run(PRELUDE, code, OMP_NUM_THREADS=3)


@needs_threads
@each_installation
def test_a_limit_around_the_first_call_is_obeyed(python):
    code = """
        import fastnorm
        from threadpoolctl import threadpool_limits

        with threadpool_limits(1):
            assert threads_started() == 0
        assert threads_started() == 2
    """
    python.run(PRELUDE, code, OMP_NUM_THREADS=3)


@needs_threads
@pytest.mark.parametrize(
    ("room", "variables"), [(3, {"OMP_NUM_THREADS": 9}), (100, {"OMP_STACKSIZE": "64M"})]
)
def test_a_team_that_the_address_space_cannot_hold_leaves_the_work_to_the_caller(room, variables):
    code = f"""
        import resource
        import fastnorm

        fastnorm.set_num_threads(1)
        expected = normalize()
        normalize()  # Its memory stays in the output cache.
        fastnorm.set_num_threads(None)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (used + {room} * 2**20, limits[1]))
        assert threads_started() == 0
        assert np.array_equal(normalize(), expected)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        assert threads_started() == fastnorm.get_num_threads() - 1
    """
    CHECKOUT.run(PRELUDE, code, **{"OMP_NUM_THREADS": 3} | variables)


@needs_threads
def test_small_input_stays_on_one_thread():
    CHECKOUT.run(PRELUDE, "x = x[:1]; assert threads_started() == 0", OMP_NUM_THREADS=3)


@needs_threads
def test_work_for_a_few_does_not_wake_a_large_team():
    code = """
        import fastnorm

        fastnorm.set_num_threads(64)
        x = x[:4]
        assert threads_started() == 0
        fastnorm.set_num_threads(2)
        assert threads_started() == 1
    """
    CHECKOUT.run(PRELUDE, code)


@needs_threads
def test_threads_rest_while_they_have_no_cores_of_their_own():
    """Two threads that spin on one core wait for each other as they would among busy programs."""
    code = """
        import time
        import fastnorm
        from fastnorm._cpu import threads

        expected = normalize()
        core, began = min(os.sched_getaffinity(0)), 0
        for task in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(task), [core])
        while not threads.is_resting():
            began = time.monotonic()
            normalize()
        fastnorm.set_num_threads(3)
        before = len(os.listdir("/proc/self/task"))
        assert np.array_equal(normalize(), expected)
        assert len(os.listdir("/proc/self/task")) == before or not threads.is_resting()
        while len(os.listdir("/proc/self/task")) == before:  # The rest ends.
            normalize()
        assert time.monotonic() - began > 0.12  # long enough to earn the room to wake
    """
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("libgomp hardly spins on a single core")
    CHECKOUT.run(PRELUDE, code, OMP_NUM_THREADS=2, OMP_WAIT_POLICY="active")


@needs_threads
@each("flush_first", [True, False])
def test_every_thread_treats_subnormals_as_the_caller_does(flush_first):
    pytest.importorskip("torch")
    code = f"""
        import torch
        import fastnorm

        tiny = np.resize(np.float32([1e-39, -1e-39]), x.shape)
        torch.set_flush_denormal({flush_first})
        assert threads_started() == 1
        torch.set_flush_denormal({not flush_first})
        y = fastnorm.layer_norm(tiny, eps=0)
        assert (y == y[0]).all() and y.any() == {flush_first}
    """
    CHECKOUT.run(PRELUDE, code, OMP_NUM_THREADS=2)


@needs_threads
def test_all_the_work_is_done_if_openmp_grants_fewer_threads():
    code = """
        import fastnorm

        fastnorm.set_num_threads(1)
        expected = normalize()
        fastnorm.set_num_threads(5)
        assert threads_started() == 1
        assert np.array_equal(fastnorm.layer_norm(x, out=np.zeros_like(x)), expected)
    """
    CHECKOUT.run(PRELUDE, code, OMP_THREAD_LIMIT=2)


@needs_threads
@each_installation
def test_forked_workers_finish_on_one_thread(python):
    code = """
        import multiprocessing
        import fastnorm

        assert threads_started() == 2
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert all(np.array_equal(y, normalize()) for y in pool.map(normalize, range(4)))
            pool.apply(fastnorm.set_num_threads, [4])
            assert pool.apply(fastnorm.get_num_threads) == 1
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.apply(fastnorm.get_num_threads) == 3
        assert fastnorm.get_num_threads() == 3
    """
    python.run(PRELUDE, code, OMP_NUM_THREADS=3)


@needs_threads
@each_installation
@pytest.mark.parametrize("order", TORCH_ORDERS)
def test_beside_torch(order, python):
    pytest.importorskip("torch")
    code = """
        from threadpoolctl import threadpool_info, threadpool_limits

        for limit in 1, 5:
            with threadpool_limits(limit, "openmp"):
                assert fastnorm.get_num_threads() == limit
                assert (threads_started() > 0) == (limit > 3)

        loader = torch.utils.data.DataLoader(
            range(4), collate_fn=normalize, num_workers=2, multiprocessing_context="fork"
        )
        assert [np.array_equal(y, normalize()) for y in loader] == [True] * 4
    """
    python.run(PRELUDE, *TORCH_ORDERS[order], code, OMP_NUM_THREADS=3)


@needs_threads
@each_installation
def test_fastnorm_shares_the_threads_of_torch(python):
    pytest.importorskip("torch")
    code = "assert threads_started() == 0 and fastnorm.get_num_threads() == 3"
    python.run(PRELUDE, "import fastnorm", USE_TORCH, code, OMP_NUM_THREADS=3)


@needs_threads
@each_installation
def test_a_child_may_be_the_first_to_import_fastnorm(python):
    """No fork handler is registered yet, but the child inherits torch's dead threads."""
    pytest.importorskip("torch")
    code = """
        import multiprocessing

        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert np.array_equal(pool.apply(normalize), normalize())
    """
    python.run(PRELUDE, USE_TORCH, code, OMP_NUM_THREADS=3)


@needs_threads
@each_installation
def test_a_child_may_use_torch_after_the_parent_used_only_fastnorm(python):
    pytest.importorskip("torch")
    code = """
        import signal
        import torch

        torch.set_num_threads(3)
        assert threads_started() == 2
        if not (child := os.fork()):
            signal.alarm(60)
            torch.from_numpy(x).exp()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert threads_started() == 2
    """
    python.run(PRELUDE, code, OMP_NUM_THREADS=3)


@needs_threads
@pytest.mark.parametrize(("variables", "expected"), [({}, 2), ({"OMP_NUM_THREADS": 3}, 6)])
def test_a_quota_caps_all_but_an_explicit_count(variables, expected):
    code = f"""
        import fastnorm
        from fastnorm._cpu import process
        from threadpoolctl import threadpool_limits

        process.cpu_quota = lambda: 2
        fastnorm.get_num_threads()
        threadpool_limits(6, "openmp")
        assert fastnorm.get_num_threads() == {expected}
        fastnorm.set_num_threads(4)
        assert fastnorm.get_num_threads() == 4
    """
    CHECKOUT.run(code, **variables)


def file_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(f"{text}\n"))
    return root


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b:c", {"a/cpu.max": "300000 100000", "a/b:c/cpu.max": "800000 100000"}, 3),
        ("0::/a", {"b/cpu.max": "100000 100000"}, None),
        ("0::/named/by/the/host", {"cpu.max": "400000 100000"}, 4),
        ("5:memory:/x\n4:cpu,cpuacct:/docker/1", version_1("cpu", 150000), 2),
        ("4:cpu:/a\n0::/", version_1("cpu/a", 400000) | version_1("cpu", -1), 4),
        ("4:cpuset:/", version_1("cpu", 100000), None),
    ],
)
def test_the_quota_of_control_groups(groups, files, expected, tmp_path):
    file_tree(tmp_path / "sys/fs/cgroup", files)
    assert process.cpu_quota(file_tree(tmp_path, {"proc/self/cgroup": groups})) == expected


@pytest.mark.parametrize(("flags", "expected"), [(0x400040, True), (0x400100, False)])
def test_the_fork_flag_follows_any_process_name(flags, expected, tmp_path):
    stat = f"7 (a) 64 64 \udcff (b) R 1 7 7 0 -1 {flags} 90 0"
    assert process.is_forked(file_tree(tmp_path, {"proc/self/stat": stat})) == expected


def test_a_system_without_proc(tmp_path):
    assert (process.cpu_quota(tmp_path), process.is_forked(tmp_path)) == (None, False)
