# What an Options holds. Callers know only its size, so Settings may grow to fill it.
# From the includer: capi.pxd's names.

from libc.string cimport memset

cdef enum:
    INITIALIZED = 0x6e6f726d

# Bits that name the options which are set, or which a function has.
cdef enum:
    ACTIVATION = 1
    MASK = 2
    PER_SAMPLE = 4
    MOMENTS = 8
    BATCH_OPTIONS = ACTIVATION | MASK | MOMENTS
    GROUP_OPTIONS = BATCH_OPTIONS | PER_SAMPLE


cdef struct Settings:
    int seal
    int chosen
    int activation
    double negative_slope
    const unsigned char* mask
    const Py_ssize_t* mask_shape
    const long long* count
    const double* mean
    const double* var


assert sizeof(Settings) <= sizeof(Options)


cdef void init_options(Options* options) noexcept nogil:
    if options:
        memset(options, 0, sizeof(Options))
        (<Settings*>options).seal = INITIALIZED


cdef inline bint has_option(const Options* options, int option) noexcept nogil:
    return options != NULL and (<const Settings*>options).chosen & option != 0


cdef bint choose(Settings* settings, int option, bint wanted) noexcept nogil:
    """Note whether an option is set. False if there are no settings to note it in."""
    if settings:
        settings.chosen = (settings.chosen & ~option) | (option if wanted else 0)
    return settings != NULL


cdef void set_activation(Options* options, int activation, double negative_slope) noexcept nogil:
    cdef Settings* settings = <Settings*>options
    if choose(settings, ACTIVATION, activation != NO_ACTIVATION):
        settings.activation = activation
        settings.negative_slope = negative_slope


cdef void set_mask(
    Options* options, const unsigned char* mask, const Py_ssize_t* mask_shape
) noexcept nogil:
    cdef Settings* settings = <Settings*>options
    if choose(settings, MASK, mask != NULL):
        settings.mask = mask
        settings.mask_shape = mask_shape


cdef void set_per_sample_parameters(Options* options, bint per_sample) noexcept nogil:
    choose(<Settings*>options, PER_SAMPLE, per_sample)


cdef void set_moments(
    Options* options, const long long* count, const double* mean, const double* var
) noexcept nogil:
    cdef Settings* settings = <Settings*>options
    if choose(settings, MOMENTS, count != NULL or mean != NULL or var != NULL):
        settings.count = count
        settings.mean = mean
        settings.var = var
