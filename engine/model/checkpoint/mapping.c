#include "engine/model/checkpoint/mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/memory.h"

/* An address range whose SIGBUS is ours. A signal handler takes no argument and no lock, so these
 * form a global list that only grows, and closed ones are used again. */
struct mapping_guard {
    atomic_bool is_taken;
    atomic_bool has_faulted;
    _Atomic(char *) start; /* NULL while closed */
    atomic_size_t n_bytes;
    struct mapping_guard *next;
};

static _Atomic(struct mapping_guard *) guards;
static struct sigaction earlier_action;

/* Returning runs the faulting load again: on zeros or, if the address is not ours, under the
 * earlier handler. */
static void on_bus_error(int number, siginfo_t *info, void *context) {
    (void)context;
    bool is_fault = info->si_code > 0;
    for (struct mapping_guard *guard = guards; is_fault && guard; guard = guard->next) {
        char *start = guard->start;
        if (start && (uintptr_t)info->si_addr - (uintptr_t)start < guard->n_bytes) {
            guard->has_faulted = true;
            if (mmap(start, guard->n_bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
                     0) != MAP_FAILED) {
                return;
            }
        }
    }
    sigaction(number, &earlier_action, NULL);
    if (!is_fault) {
        (void)raise(number);
    }
}

static void install_handler(void) {
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO};
    REQUIRE(sigaction(SIGBUS, &action, &earlier_action) == 0);
}

static struct mapping_guard *take_guard(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_handler);
    for (struct mapping_guard *guard = guards; guard; guard = guard->next) {
        if (!atomic_exchange(&guard->is_taken, true)) {
            return guard;
        }
    }
    struct mapping_guard *guard = memory_new(1, sizeof(*guard));
    guard->is_taken = true;
    do {
        guard->next = guards;
    } while (!atomic_compare_exchange_weak(&guards, &guard->next, guard));
    return guard;
}

static bool map(struct file_mapping *mapping, size_t n_bytes, int flags, int descriptor,
                struct error *error) {
    if (n_bytes == 0) {
        return true;
    }
    char *data = mmap(NULL, n_bytes, PROT_READ, MAP_PRIVATE | flags, descriptor, 0);
    if (data == MAP_FAILED) {
        return error_set(error, "cannot map it: %s", strerror(errno));
    }
    mapping->data = data;
    mapping->n_bytes = n_bytes;
    mapping->guard = take_guard();
    mapping->guard->has_faulted = false;
    mapping->guard->n_bytes = n_bytes;
    mapping->guard->start = data;
    return true;
}

bool mapping_open(struct file_mapping *mapping, const char *path, struct error *error) {
    *mapping = (struct file_mapping){.path = path};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) {
        return error_set(error, "%s", strerror(errno));
    }
    bool is_regular = fstat(descriptor, &mapping->status) == 0 && S_ISREG(mapping->status.st_mode);
    bool ok = is_regular ? map(mapping, (size_t)mapping->status.st_size, 0, descriptor, error)
                         : error_set(error, "not a regular file");
    close(descriptor);
    return ok;
}

bool mapping_open_blank(struct file_mapping *mapping, size_t n_bytes, struct error *error) {
    *mapping = (struct file_mapping){0};
    return map(mapping, n_bytes, MAP_ANONYMOUS | MAP_NORESERVE, -1, error);
}

static bool is_same_time(struct timespec a, struct timespec b) {
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

/* A writer can put the modification time back, as `cp -p` does, but not the change time. */
bool mapping_check(const struct file_mapping *mapping, struct error *error) {
    if (!mapping->path) {
        return true;
    }
    const struct stat *then = &mapping->status;
    struct stat now;
    if (stat(mapping->path, &now) != 0 || now.st_ino != then->st_ino ||
        now.st_size != then->st_size || !is_same_time(now.st_mtim, then->st_mtim) ||
        !is_same_time(now.st_ctim, then->st_ctim)) {
        return error_set(error, "the file changed while it was being loaded; start again once "
                                "nothing is writing to it");
    }
    return !mapping->guard || !mapping->guard->has_faulted ||
           error_set(error, "part of the file could not be read from its disk");
}

void mapping_close(struct file_mapping *mapping) {
    if (mapping->guard) {
        mapping->guard->start = NULL;
        munmap((void *)mapping->data, mapping->n_bytes);
        mapping->guard->is_taken = false;
    }
    *mapping = (struct file_mapping){0};
}
