# What the front end hands to a back end for groups, weights and windows. The arithmetic is float64.
#
# x is a set of *series* along one axis. The positions along that axis are taken in `order`, which
# brings those of one key together, and are cut into *stretches*. A call's *items* are each stretch
# of each series, and no item's result depends on which others run beside it.

from libc.stdint cimport int64_t

cdef enum:
    MOST_LEVELS = 64  # Each but one has two or more turns, so no memory holds an array with more.

# The arrays of a SeriesCall. The mask is bytes, and the table holds Tallies. The remainders are
# float64: what 64-bit integers lose on their way there.
cdef enum:
    VALUES, RESULTS, VALID, WEIGHTS, REMAINDERS, TABLE, ARRAYS


# _codes.py repeats these values.
cdef enum Pass:
    TALLY  # writes each item's Tally to the table
    TALLY_AND_SCORE  # scores each item by its own Tally, with no table
    SCORE  # by the table
    STANDARDIZE  # likewise, but `var` holds the factor itself
    UNSTANDARDIZE  # x * var + pivot
    WINDOWS


# The moments of `x * scale - pivot - rest`, which are exact at any mean and any magnitude. The
# scale is 1, or 2^∓600 if the largest value lies beyond 2^±400. Only a constant has a variance
# of 0. Very unequal weights can leave it subnormal, and that gives NaN.
cdef struct Tally:
    double scale, pivot, rest, mean, var, count


cdef struct Stretch:
    int64_t first, stop  # the positions that it tallies or scores
    int64_t low, high  # those that it may read: for windows, its whole group
    int64_t row  # of the table
    int64_t is_keyless  # Its results are NaN.


cdef struct Level:
    Py_ssize_t size
    Py_ssize_t step[6]  # in bytes, for each array


# A window is the `before` positions before the scored one, that one, and the `after` after it.
#
# The scored positions are cut into blocks of a window's length. Each window is then a *tail*, which
# ends `after` past its block's start, and the *head* beyond that. Tails are summed backwards and
# heads forwards, each around its own first value, so nothing is ever subtracted out.
#
# A stretch is one or more blocks, unless the window is long. All its windows then share a *core* of
# whole stretches, whose Tally is in the table, and their tails start from that.
cdef struct Window:
    Py_ssize_t before, after
    Py_ssize_t core_start, core_stop  # from a stretch's first position; equal if there is none
    double least  # A window with fewer values gives NaN.


# An array that is NULL is absent, and none is empty. The results may be the very memory of the
# values, except for WINDOWS. On a GPU all arrays are aligned.
cdef struct SeriesCall:
    char* data[6]
    Py_ssize_t along[6]  # in bytes, to the next position, or to the table's next row
    int types[6]
    const Stretch* stretches
    const int64_t* order  # NULL if the positions are in order already
    Py_ssize_t length, items  # of a series, and of the call
    Pass does
    bint skips_nan
    double ddof
    Window window
    int rank, stretch_level  # The turns of that level are the stretches.
    Level levels[MOST_LEVELS]  # innermost in x first
