/* The OpenMP calls that threads.pyx makes, with serial stand-ins for a compiler without it. */
#pragma once

#ifdef _OPENMP
#include <omp.h>
#define OPENMP_VERSION _OPENMP
#define end_idle_threads() omp_pause_resource_all(omp_pause_soft)
#else
#define OPENMP_VERSION 0
#define omp_get_max_threads() 1
#define omp_get_num_threads() 1
#define omp_get_thread_num() 0
#define omp_get_level() 0
#define end_idle_threads() 0
#endif

/* Cython's own parallel block would drop a GIL that the caller holds, and then take it again. */
static void run_on_team(void (*member)(void *), void *argument, int team) {
#ifdef _OPENMP
#pragma omp parallel num_threads(team)
#endif
    member(argument);
}

#ifdef __GLIBC__
/* Each Linux wheel brings its own renamed copy of libgomp, which knows only its own parallel
   regions. So every copy is asked. LLVM's runtime is not: asking starts it, and the second of
   its copies to start ends the process. */
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <string.h>

enum { MOST_RUNTIMES = 16 };

typedef struct {
    unsigned long long libraries_loaded; /* when the runtimes were listed */
    int count;
    int (*get_level[MOST_RUNTIMES])(void);
} Runtimes;

typedef struct {
    int skip;
    char path[PATH_MAX];
} Search;

static int read_libraries_loaded(struct dl_phdr_info *library, size_t size, void *result) {
    *(unsigned long long *)result = library->dlpi_adds;
    return 1;
}

static int find_libgomp(struct dl_phdr_info *library, size_t size, void *data) {
    Search *search = data;
    if (!strstr(library->dlpi_name, "/libgomp") || search->skip-- > 0) return 0;
    snprintf(search->path, sizeof search->path, "%s", library->dlpi_name);
    return 1;
}

/* dlopen could deadlock inside dl_iterate_phdr, so each library gets a search of its own. */
static void list_runtimes(Runtimes *runtimes) {
    runtimes->count = 0;
    for (int i = 0; i < MOST_RUNTIMES; i++) {
        Search search = {.skip = i};
        if (!dl_iterate_phdr(find_libgomp, &search)) return;
        void *library = dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD); /* which keeps it loaded */
        void *get_level = library ? dlsym(library, "omp_get_level") : NULL;
        if (get_level) runtimes->get_level[runtimes->count++] = get_level;
    }
}

static int in_any_libgomp_region(void) {
    static __thread Runtimes runtimes;
    unsigned long long libraries_loaded = 0;
    dl_iterate_phdr(read_libraries_loaded, &libraries_loaded);
    if (libraries_loaded != runtimes.libraries_loaded) {
        runtimes.libraries_loaded = libraries_loaded;
        list_runtimes(&runtimes);
    }
    for (int i = 0; i < runtimes.count; i++) {
        if (runtimes.get_level[i]() > 0) return 1;
    }
    return 0;
}
#else
#define in_any_libgomp_region() 0
#endif
