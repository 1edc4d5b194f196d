"""How many threads a call gets, and the one parallel region. No other module runs OpenMP."""

from libc.limits cimport INT_MAX
from libc.stdint cimport int64_t, uint64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from fastnorm._cpu.thresholds cimport (
    GAIN_DISCOUNT, LONGEST_REST, PATIENCE, REST_PER_WAIT, ROOM_TO_WAKE, VALUES_PER_IDLER,
    VALUES_PER_THREAD,
)

import os

from fastnorm._cpu import process

include "trial.pxi"


cdef extern from "openmp.h" nogil:
    enum: OPENMP_VERSION
    int omp_get_max_threads()
    int omp_get_num_threads()
    int omp_get_thread_num()
    int omp_get_level()
    void run_on_team(void (*member)(void*) noexcept nogil, void* argument, int team)
    bint in_any_libgomp_region()
    void end_idle_threads()

cdef extern from "float_mode.h" nogil:
    uint64_t float_mode()
    void set_float_mode(uint64_t mode)

cdef extern from * nogil:
    """
    typedef struct { int64_t debt, dated, own_share; int rests, helpers; } Account;
    static __thread Account account;
    """
    # How a calling thread's regions have fared lately, in nanoseconds.
    ctypedef struct Account:
        int64_t debt  # what they have taken beyond one thread's time
        int64_t dated  # when the debt was that
        int64_t own_share  # the time of its work in the last one
        bint rests
        int helpers  # the threads that the runtime keeps for it since the last one
    Account account

cdef extern from "<pthread.h>":
    ctypedef void (*ForkHandler)() noexcept nogil
    int pthread_atfork(ForkHandler prepare, ForkHandler parent, ForkHandler child)

openmp_version = OPENMP_VERSION

cdef int requested = 0  # by set_num_threads; 0 follows OpenMP
cdef int quota = INT_MAX
if not os.environ.get("OMP_NUM_THREADS"):
    quota = min(process.cpu_quota() or INT_MAX, INT_MAX)
cdef size_t stack_bytes = process.openmp_stack_bytes()

# A fork copies libgomp's record of its threads but not the threads, so it would wait for ever.
cdef bint forked = process.is_forked()
cdef bint started = False  # a region, ever
cdef bint may_rest = True


cdef void before_fork() noexcept nogil:
    """Or another library's region in the child would wait for the threads that ours started."""
    if started and not forked:
        end_idle_threads()
        account.helpers = 0


cdef void note_fork() noexcept nogil:
    global forked
    forked = True


pthread_atfork(before_fork, NULL, note_fork)


cdef inline int team_size() noexcept nogil:
    cdef int threads = requested
    return threads or min(omp_get_max_threads(), quota)


cdef int available_threads() noexcept nogil:
    if not OPENMP_VERSION or forked or omp_get_level() > 0:
        return 1
    cdef int threads = team_size()
    return 1 if threads > 1 and in_any_libgomp_region() else threads


cdef int threads_for(Py_ssize_t values, Py_ssize_t parts) noexcept nogil:
    cdef Py_ssize_t useful = min(values // VALUES_PER_THREAD, parts)
    if useful < 2:
        return 1
    cdef int team = available_threads()
    # The whole team wakes even if some of it stays idle: libgomp ends the threads that a smaller
    # team leaves out, and the next large one, perhaps PyTorch's, has to create them again.
    return 1 if (team - useful) * VALUES_PER_IDLER > values // 2 else min(useful, team)


cdef struct Region:
    Body body
    void* context
    Py_ssize_t count
    int shares
    uint64_t mode  # the caller's, or flushing subnormals would make threads differ


cdef inline int64_t now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec * <int64_t>1_000_000_000 + time.tv_nsec


cdef inline bint rests_at(int64_t time) noexcept nogil:
    account.debt = max(account.debt - (time - account.dated) // REST_PER_WAIT, 0)
    account.dated = time
    account.rests = account.debt > PATIENCE - (ROOM_TO_WAKE if account.rests else 0)
    return account.rests and may_rest


cdef inline void owe(int64_t time) noexcept nogil:
    account.debt = min(account.debt + time, PATIENCE - ROOM_TO_WAKE + LONGEST_REST // REST_PER_WAIT)


cdef bint can_muster(int team) noexcept nogil:
    """If the system has no room for the team, the next try comes after the longest rest."""
    cdef int lacking = team - 1 - account.helpers
    if lacking > 0:
        if not can_start_threads(lacking, stack_bytes):
            owe(LONGEST_REST)
            return False
        account.dated = now()
    account.helpers = team - 1
    return True


cdef void parallel_for(Body body, void* context, Py_ssize_t count, int threads) noexcept nogil:
    global started
    cdef int team = team_size() if threads > 1 else 1
    if threads <= 1 or rests_at(now()) or not can_muster(team):
        body(context, 0, count, 0)
        return
    if not started:
        started = True
    cdef Region region = Region(body, context, count, threads, float_mode())
    run_on_team(run_shares, &region, team)
    cdef int64_t lost = now() - account.dated - account.own_share * threads
    owe(lost if lost > 0 else lost // GAIN_DISCOUNT)


cdef void run_shares(void* argument) noexcept nogil:
    """Run this thread's share, or several if the runtime gave fewer threads than asked."""
    cdef Region region = (<Region*>argument)[0]
    cdef Py_ssize_t size = region.count // region.shares, longer = region.count % region.shares
    cdef Py_ssize_t start
    cdef int share = omp_get_thread_num()
    cdef int64_t began = now() if share == 0 else 0
    cdef uint64_t own_mode = float_mode()
    set_float_mode(region.mode)
    while share < region.shares:
        start = share * size + min(share, longer)
        region.body(region.context, start, start + size + (share < longer), share)
        if share == 0:
            account.own_share = now() - began
        share += omp_get_num_threads()
    set_float_mode(own_mode)


def get_count():
    return available_threads()


def set_count(int threads):
    global requested
    requested = threads


def allow_rests(bint allowed):
    """For tests that must know how many threads run."""
    global may_rest
    may_rest = allowed


def is_resting():
    return rests_at(now())


def in_forked_child():
    return forked
