#include "text/jinja/task.h"

#include <stdlib.h>

#include "base/memory.h"

enum {
    BLOCK_BYTES = 64 << 10,
    ALIGNMENT_BYTES = 8,
    BYTES_PER_STEP = 64,
    MAX_MEMORY_MIB = 256,
    MAX_STEPS = 20000000,
    MAX_DEPTH = 512,
};

struct arena_block {
    struct arena_block *previous;
    size_t n_free;
    char bytes[];
};

bool jinja_attempt(struct task *task, void (*work)(struct task *task, void *context), void *context,
                   struct error *error) {
    task->error = error;
    if (setjmp(task->exit)) {
        return false;
    }
    work(task, context);
    return true;
}

void jinja_release(struct task *task) {
    while (task->blocks) {
        struct arena_block *block = task->blocks;
        task->blocks = block->previous;
        free(block);
    }
    buffer_free(&task->scratch);
}

void jinja_fail(struct task *task, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *message = memory_vformat(format, arguments);
    va_end(arguments);
    error_set(task->error, "%s", message);
    free(message);
    if (task->column > 0) {
        error_prefix(task->error, "line %d, column %d", task->line, task->column);
    } else if (task->line > 0) {
        error_prefix(task->error, "line %d", task->line);
    }
    longjmp(task->exit, 1);
}

void *jinja_allocate(struct task *task, size_t n_bytes) {
    jinja_spend(task, n_bytes / BYTES_PER_STEP);
    n_bytes = (n_bytes + ALIGNMENT_BYTES - 1) / ALIGNMENT_BYTES * ALIGNMENT_BYTES;
    if (!task->blocks || task->blocks->n_free < n_bytes) {
        size_t block_bytes = n_bytes > BLOCK_BYTES ? n_bytes : BLOCK_BYTES;
        task->n_bytes += block_bytes;
        if (task->n_bytes > (size_t)MAX_MEMORY_MIB << 20) {
            jinja_fail(task, "the template needs more than %d MiB of memory", MAX_MEMORY_MIB);
        }
        struct arena_block *block = memory_new(1, sizeof *block + block_bytes);
        block->previous = task->blocks;
        block->n_free = block_bytes;
        task->blocks = block;
    }
    task->blocks->n_free -= n_bytes;
    return task->blocks->bytes + task->blocks->n_free;
}

void jinja_spend(struct task *task, size_t n_steps) {
    size_t max_steps = task->max_steps > 0 ? task->max_steps : MAX_STEPS;
    if (n_steps > max_steps - task->n_steps) {
        jinja_fail(task, "the template takes more than %zu steps", max_steps);
    }
    if (task->cancel && atomic_load_explicit(task->cancel, memory_order_relaxed)) {
        jinja_fail(task, "rendering was cancelled");
    }
    task->n_steps += n_steps;
}

void jinja_enter(struct task *task) {
    jinja_spend(task, 1);
    if (++task->depth > MAX_DEPTH) {
        jinja_fail(task, "the template nests more than %d levels deep", MAX_DEPTH);
    }
}

void jinja_leave(struct task *task) {
    task->depth--;
}
