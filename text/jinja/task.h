/* The context of one compilation or one rendering: an arena allocator, limits on memory, steps and
 * depth, and the strings that live in the arena. An error longjmps back to jinja_attempt, and leaks
 * nothing because all memory is the arena's. One thread. */
#ifndef GANNET_TEXT_JINJA_TASK_H
#define GANNET_TEXT_JINJA_TASK_H

#include <setjmp.h>
#include <stdatomic.h>

#include "base/buffer.h"
#include "base/error.h"
#include "text/jinja/origin.h"

enum {
    /* What a walk over text, a character at a time, spends. */
    DECODED_BYTES_PER_STEP = 2
};

struct task {
    struct arena_block *blocks;
    size_t n_bytes;
    size_t n_input_bytes; /* about the size of the variables as compact JSON */
    size_t n_steps;
    size_t max_steps; /* 0 for the usual cap */
    int depth;
    const atomic_bool *cancel; /* optional */
    const struct tm *date;
    /* Where a failure is said to be; 0 leaves that part out. */
    int line;
    int column;
    struct buffer scratch;
    struct error *error;
    jmp_buf exit;
};

/* The origins of a text in the arena, which every cut of that text shares. */
struct origin_map {
    const char *base; /* what the runs' offsets count from */
    struct origin_runs runs;
};

/* Valid UTF-8 that nobody changes, with no NUL promised after it. `data` is never NULL. */
struct span {
    const char *data;
    size_t length;
    const struct origin_map *origins; /* NULL if every byte is the template's */
};

/* Text that grows in the arena. A zeroed struct is empty. */
struct writer {
    char *data;
    size_t length;
    size_t capacity;
    struct origin_map *origins;
};

/* The arguments for "%.*s". */
#define SPAN_ARGUMENTS(span) (int)(span).length, (span).data

bool jinja_attempt(struct task *task, void (*work)(struct task *task, void *context), void *context,
                   struct error *error);
void jinja_release(struct task *task);
__attribute__((noreturn, format(printf, 2, 3))) void jinja_fail(struct task *task,
                                                                const char *format, ...);

/* Zeroed. */
void *jinja_allocate(struct task *task, size_t n_bytes) __attribute__((returns_nonnull));
void jinja_spend(struct task *task, size_t n_steps);
/* These bracket every recursion. */
void jinja_enter(struct task *task);
void jinja_leave(struct task *task);

/* Each byte keeps its origin. */
void jinja_write(struct task *task, struct writer *out, struct span text);
/* For text that stands for something else, as an escape does: what `out` has gained since `start`,
 * which must be the template's so far, takes this origin. */
void jinja_mark(struct task *task, struct writer *out, size_t start, enum origin origin);
/* The least trusted origin of any of its bytes. */
enum origin jinja_origin(struct span text);
void jinja_write_text(struct task *task, struct writer *out, const char *text);
void jinja_write_character(struct task *task, struct writer *out, int character);
struct span jinja_written(const struct writer *writer);

struct span jinja_span(const char *text);
struct span jinja_cut(struct span text, size_t start, size_t stop);
bool jinja_spells(struct span text, const char *word);
/* Reads the character at `*offset` and moves past it. */
int jinja_next_character(struct span text, size_t *offset);
/* As Python's str.isspace. */
bool jinja_is_space(int character);

enum side {
    SIDE_LEFT = 1,
    SIDE_RIGHT = 2,
    SIDE_BOTH = 3
};

/* Drops the characters in `set`, or white space if that is NULL. */
struct span jinja_strip(struct task *task, struct span text, const struct span *set,
                        enum side side);
/* The offset of the first match at or after `start`, or SIZE_MAX. */
size_t jinja_find(struct task *task, struct span text, struct span part, size_t start);

#endif
