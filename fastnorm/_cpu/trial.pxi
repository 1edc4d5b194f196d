# GCC's OpenMP ends the process if it cannot start a thread, so threads are tried here first.
# It needs nothing from its includer.

from libc.stdint cimport intptr_t
from libc.stdlib cimport free, malloc


cdef extern from "<pthread.h>" nogil:
    """
    #include <sched.h>
    #ifdef __linux__
    #include <sys/syscall.h>
    #define own_task() syscall(SYS_gettid)
    #define is_task_left(task) (syscall(SYS_tgkill, getpid(), task, 0) == 0)
    #else
    #define own_task() 0
    #define is_task_left(task) 0
    #endif
    """
    ctypedef struct pthread_t:
        pass
    ctypedef struct pthread_attr_t:
        pass
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef void* (*Start)(void*) noexcept nogil
    int pthread_attr_init(pthread_attr_t*)
    int pthread_attr_setstacksize(pthread_attr_t*, size_t)
    int pthread_attr_destroy(pthread_attr_t*)
    int pthread_mutex_init(pthread_mutex_t*, void*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)
    int pthread_mutex_destroy(pthread_mutex_t*)
    int pthread_create(pthread_t*, const pthread_attr_t*, Start, void*)
    int pthread_join(pthread_t, void**)
    int sched_yield()
    intptr_t own_task()
    bint is_task_left(intptr_t)


cdef void* pass_gate(void* gate) noexcept nogil:
    pthread_mutex_lock(<pthread_mutex_t*>gate)
    pthread_mutex_unlock(<pthread_mutex_t*>gate)
    return <void*>own_task()


cdef bint can_start_threads(int count, size_t stack) noexcept nogil:
    """Whether so many more can live at once. A `stack` of 0 bytes is the system's default."""
    cdef pthread_t* threads = <pthread_t*>malloc(count * sizeof(pthread_t))
    cdef pthread_attr_t attributes
    cdef pthread_mutex_t gate
    cdef void* task
    cdef int living = 0, i
    if threads == NULL:
        return False
    pthread_attr_init(&attributes)
    if stack:
        pthread_attr_setstacksize(&attributes, stack)
    pthread_mutex_init(&gate, NULL)
    pthread_mutex_lock(&gate)
    while living < count and pthread_create(threads + living, &attributes, pass_gate, &gate) == 0:
        living += 1
    pthread_mutex_unlock(&gate)
    for i in range(living):
        pthread_join(threads[i], &task)
        while is_task_left(<intptr_t>task):  # It counts against the limit on processes till then.
            sched_yield()
    pthread_mutex_destroy(&gate)
    pthread_attr_destroy(&attributes)
    free(threads)
    return living == count
