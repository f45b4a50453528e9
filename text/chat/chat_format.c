#include "text/chat/chat_format.h"

#include <ctype.h>
#include <string.h>

#include "base/memory.h"

const struct reasoning_markers THINK_TAGS = {.open = "<think>", .close = "</think>"};
static const struct reasoning_markers MISTRAL = {.open = "[THINK]", .close = "[/THINK]"};
static const struct reasoning_markers GEMMA = {.open = "<|channel>thought", .close = "<channel|>"};

const struct reasoning_markers *chat_format_find_markers(const char *source,
                                                         const struct tool_format *tools) {
    static const struct reasoning_markers *const ALL[] = {&GEMMA, &MISTRAL, &THINK_TAGS};
    if (tools != NULL && tools->channels != NULL) {
        return tools->channels;
    }
    for (size_t i = 0; i < COUNT_OF(ALL); i++) {
        if (strstr(source, ALL[i]->open) != NULL || strstr(source, ALL[i]->close) != NULL) {
            return ALL[i];
        }
    }
    return NULL;
}

static bool ends_in(struct text_view text, const char *end) {
    while (text.length > 0 && isspace((unsigned char)text.data[text.length - 1])) {
        text.length--;
    }
    size_t length = strlen(end);
    return text.length >= length && memcmp(text.data + text.length - length, end, length) == 0;
}

/* Only the prompt's very end counts, because a message may mention the markers. */
enum reasoning chat_format_find_reasoning(const struct reasoning_markers *markers,
                                          struct text_view end, bool is_continued) {
    if (markers == NULL || (!is_continued && ends_in(end, markers->close)) ||
        (markers->before_content != NULL && ends_in(end, markers->before_content))) {
        return REASONING_NONE;
    }
    return ends_in(end, markers->open) ? REASONING_BEGUN : REASONING_POSSIBLE;
}
