# Every size at which the CPU engine changes its ways, with what was measured, and on what.

# Tiles and chunks, in values
cdef enum:
    SMALL_TILE = 16384  # a tile's own steps take 0.2 us, which is 8% of this one's time (Ice Lake)
    # Stays in L2. Four times this leaves a 2000x64 table one thread: 41 us for 25 (Ice Lake).
    CHUNK = 32768
    # Samples up to this share tiles, which takes 0.13 of the time at 3x3, 0.7 at 100x3 (Skylake).
    SMALL_SAMPLE = 2048
    LAYERED_ROW = 256  # so that finding each rstd again for each row stays a small part

# Pivots
cdef enum:
    SAMPLE_VALUES = 32  # a pivot must be within 0.7 deviations of the mean: four standard errors
    SAMPLE_ROWS = 8  # at least, since a row's channels move together
    SAMPLED_VALUES = 2048  # below this, a sample costs about as much as summing again
    MOST_PICKS = 16  # vectors; from 4 to 64, the time is the same within 5% (Zen 5)

# The rows family
cdef enum:
    WHOLE_ROW = 8192  # values, so that a chunk's worth is the four rows that a fused loop takes
    # Of input. 12 and 24 KB are within 8%, and whole tiles cost large inputs 20% (Skylake).
    BLOCK_BYTES = 16384
    BLOCK_FOURS = 64  # bounds a block's sums on the stack
    SHORT_ROW = 128  # values. Four at once save 14% at 80, and cost 10% at 1,024 (Skylake).
    REUSING_ROWS = 8  # for each thread, so that copying the weights is under an eighth of the loads

# The columns family
cdef enum:
    BLOCK_ROWS = 8  # 2 take 10% longer, and 16 gain nothing (Zen 5)
    # Beyond the cache, AMD's prefetchers need an order near that of the addresses. 4 rows take 2%
    # longer than 8, and 2 rows 15% (Skylake).
    FAR_BLOCK_ROWS = 4
    NARROW_BYTES = 256  # rows up to this are summed in address order; 1,024 gain nothing (Skylake)
    FOLDED_ROWS = 64  # repay a doubling's copies; 4 to 256 are within 5% (Zen 5)
    GRADIENT_COLUMNS = 512  # whose eight arrays fit L1; 1,024 take up to 10% longer (Zen 5)

# Sums for the weights
cdef enum:
    MOST_TASKS = 256  # bounds the tables. On two threads, 8 to 4,096 are within 4% (Zen 5).
    TASK_VALUES = 65536  # take about 40 us, which outweighs merging a table from another core
    SHARING_ROWS = 16  # rows whose weights' sums move to float64 together; 4 cost 12% (Zen 5)

# Prefetching
cdef enum:
    CACHED_BYTES = 1 << 20  # of input. Prefetching what L2 holds costs up to 15% (Ice Lake).
    NEAR_BYTES = 4096  # how far ahead of new data; twice that gains nothing (Ice Lake)
    OVERLAPPED_BYTES = 1 << 20  # a tile up to this is fetched during the one before: 10% (Zen 5)
    OUTPUT_AHEAD = 256  # values. Fetching the output saves 10% of a layer norm in cache (Zen 5).

# Streaming
cdef enum:
    # Of all that a pass touches. Bypassing the cache costs 40% at 16 to 20 MiB, and saves 25%
    # beyond this (Zen 5).
    STREAMED_BYTES = 24 << 20
    CUT_BYTES = 2048  # Cutting costs 33% in stretches of 1,200, and saves 12% at 4,000 (Zen 5).
    CUTS_AHEAD = 2  # stretches; saves up to 3% (Zen 5)

# Strided arrays
cdef enum:
    SHORT_LOOP = 32  # As the line, a loop of 12 takes twice as long, and one of 48 0.85 (Zen 5).
    # Lines of x that must stay cached. At a stride of 4 KiB, 1,024 take 1.6 times as long (Zen 5).
    TRANSPOSED_STRETCH = 64

# Groups and windows, in positions
cdef enum:
    WHOLE_GROUP = 4096  # is scored while it is in L2, which saves gathering it again
    SHORT_STRETCH = 512  # The values and weights of four lanes fit L1.
    SCATTERED_AHEAD = 256  # Fetching shuffled keys' values this early saves 10 to 30% (Zen 3).
    LONG_WINDOW = 2048  # A longer one has a core, so that its working memory stays in L2.

# Requantizing
cdef enum:
    FOLDED_BELOW = 64  # values in a row: four of the widest vectors. Not measured.

# Working memory
cdef enum:
    KEPT_BYTES = 1 << 20  # enough for two threads. Only the pages that are touched cost anything.

# Threads
cdef enum:
    # A region costs 2 us. A layer norm of 24,000 values takes 7 to 8 us on one thread or on two.
    VALUES_PER_THREAD = 12288
    VALUES_PER_IDLER = 2048  # for each thread that wakes and has nothing to do

    # A region ends when all its threads have run, and on busy cores one waits for a time slice of
    # some milliseconds. An idle machine has such a wait now and then, so a few are forgiven. Beyond
    # those, the threads rest until their waits are a small share of the time that has passed.
    PATIENCE = 20_000_000
    # A rest goes on until this much is free again, since its threads sleep and take 0.2 ms to wake
    # (Skylake). With none, that wait alone would start the next rest.
    ROOM_TO_WAKE = 2_000_000
    REST_PER_WAIT = 64  # A process on each core then keeps about 0.9 of its serial rate.
    LONGEST_REST = 500_000_000  # how late a process may notice that the cores are free
    GAIN_DISCOUNT = 4  # on busy cores, what threads gain between waits is another program's loss
