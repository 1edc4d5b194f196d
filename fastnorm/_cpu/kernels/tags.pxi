# Tags that pick a kernel's specialization: job.pxd's formats, then its passes.
# Only their types matter, so they travel as NULL pointers. Needs nothing from its includer.

cdef struct Float16:
    char unused


cdef struct BFloat16:
    char unused


cdef struct Real:
    char unused


cdef struct ActivatedFloat16:
    char unused


cdef struct ActivatedBFloat16:
    char unused


cdef struct ActivatedReal:
    char unused


cdef struct Masked:
    char unused


cdef struct Gapped:
    char unused


cdef struct Bytes:
    char unused


cdef struct Shorts:
    char unused


cdef struct Ints:
    char unused


cdef struct Mixed:
    char unused


cdef struct CentredSums:
    char unused


cdef struct Apply:
    char unused


cdef struct GradientSums:
    char unused


cdef struct Gradient:
    char unused


ctypedef fused pass_t:
    CentredSums
    Apply
    GradientSums
    Gradient
