"""A checksum of memory, which shows writes that autograd's version counter does not see.

Each word is mixed with a key for its place, and the results are added up, in any order.
"""

from libc.stdint cimport uint64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from fastnorm._cpu.threads cimport parallel_for, threads_for

import torch

cdef extern from "checksum.h" nogil:
    uint64_t mixed_sum(const uint64_t* words, Py_ssize_t start, Py_ssize_t stop)


cdef struct Scan:
    const uint64_t* words
    uint64_t* sums  # one for each thread


cdef void add_up(void* context, Py_ssize_t start, Py_ssize_t stop, int thread) noexcept nogil:
    cdef Scan* job = <Scan*>context
    job.sums[thread] += mixed_sum(job.words, start, stop)


cdef of_host(uintptr_t address, Py_ssize_t size):
    cdef Py_ssize_t count = size // 8
    cdef int thread, threads = threads_for(size // 4, count)
    cdef uint64_t total = 0
    cdef Scan job = Scan(<const uint64_t*>address, <uint64_t*>calloc(threads, sizeof(uint64_t)))
    if job.sums == NULL:
        raise MemoryError
    with nogil:
        memcpy(&total, job.words + count, size % 8)
        parallel_for(add_up, &job, count, threads)
    for thread in range(threads):
        total += job.sums[thread]
    free(job.sums)
    return total


def by_operators(storage):
    """For a GPU. It waits for the device, and works in pieces, so that it needs little memory."""
    size, device = storage.nbytes(), storage.device
    element = torch.uint8 if size % 4 else torch.int32
    total, start, step = 0, 1, 0x4F1BBCDCBFA53E0B
    for piece in torch.empty(0, dtype=element, device=device).set_(storage).split(1 << 22):
        words = torch.arange(start, start + len(piece), device=device).mul_(step).add_(piece)
        for _ in range(2):
            words.bitwise_xor_(words >> 31).mul_(step)
        total, start = total + words.sum(), start + len(piece)
    return int(total)


def checksum(storage):
    """Its size and a sum of all of it, or None if that cannot be taken."""
    size, address, device = storage.nbytes(), storage.data_ptr(), storage.device.type
    if size and address and device == "cpu" and address % 8 == 0:
        return size, of_host(address, size)
    if size and address and device == "cuda" and not torch.cuda.is_current_stream_capturing():
        return size, by_operators(storage)
    return None
