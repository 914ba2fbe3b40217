/* Preloaded before libfaketime, which takes a deadline on the monotonic clock for one long past. Python's threads would
 * then spin while they wait for the interpreter, and a handover between two would take tenths of a second.
 * It would also read its file for every look at that clock. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <time.h>

#define EARLIEST_DATE 1000000000 /* seconds; no machine has been up for as long */

static int (*faked_wait)(pthread_cond_t *, pthread_mutex_t *, const struct timespec *);
static int (*faked_time)(clockid_t, struct timespec *), (*true_time)(clockid_t, struct timespec *);

__attribute__((constructor)) static void find_functions(void) {
    faked_wait = dlsym(RTLD_NEXT, "pthread_cond_timedwait");
    faked_time = dlsym(RTLD_NEXT, "clock_gettime");
    true_time = dlsym(dlopen("libc.so.6", RTLD_LAZY), "clock_gettime");
}

int clock_gettime(clockid_t clock, struct timespec *now) {
    if (!true_time) /* another library's constructor has come first */
        find_functions();
    return (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE ? faked_time : true_time)(clock, now);
}

int pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *mutex, const struct timespec *deadline) {
    if (deadline->tv_sec < EARLIEST_DATE)
        return pthread_cond_clockwait(condition, mutex, CLOCK_MONOTONIC, deadline);
    return faked_wait(condition, mutex, deadline);
}
