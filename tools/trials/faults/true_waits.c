/* Preloaded before libfaketime, which takes a deadline on the monotonic clock for one long past. Python's threads would
 * then spin while they wait for the interpreter, and a handover between two would take tenths of a second. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>

#define EARLIEST_DATE 1000000000 /* seconds; no machine has been up for as long */

static int (*faked_wait)(pthread_cond_t *, pthread_mutex_t *, const struct timespec *);

__attribute__((constructor)) static void find_faked_wait(void) {
    faked_wait = dlsym(RTLD_NEXT, "pthread_cond_timedwait");
}

int pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *mutex, const struct timespec *deadline) {
    if (deadline->tv_sec < EARLIEST_DATE)
        return pthread_cond_clockwait(condition, mutex, CLOCK_MONOTONIC, deadline);
    return faked_wait(condition, mutex, deadline);
}
