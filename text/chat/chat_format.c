#include "text/chat/chat_format.h"

#include <ctype.h>
#include <string.h>

static bool holds(struct text_view text, const char *part) {
    return memmem(text.data, text.length, part, strlen(part)) != NULL;
}

static bool ends_in(struct text_view text, const char *end) {
    while (text.length > 0 && isspace((unsigned char)text.data[text.length - 1])) {
        text.length--;
    }
    size_t length = strlen(end);
    return text.length >= length && memcmp(text.data + text.length - length, end, length) == 0;
}

static enum tool_call_format find_tools(struct text_view source) {
    if (holds(source, MARKER_MISTRAL)) {
        return TOOL_CALLS_MISTRAL;
    }
    if (holds(source, MARKER_HERMES)) {
        /* Qwen3-Coder and GLM put XML between the same tags. */
        bool is_xml = holds(source, "<function=") || holds(source, "<arg_key>");
        bool is_json = holds(source, "\"arguments\":") || holds(source, "\\\"arguments\\\":");
        return is_json && !is_xml ? TOOL_CALLS_HERMES : TOOL_CALLS_NONE;
    }
    /* Llama's calls have no marker, but their results have a role of their own. */
    if (holds(source, "ipython") && holds(source, "\"parameters\":")) {
        return TOOL_CALLS_LLAMA;
    }
    return TOOL_CALLS_NONE;
}

/* Only the prompt's very end counts, because a message may mention the markers. */
static enum reasoning find_reasoning(struct text_view source, struct text_view prompt,
                                     bool is_continued) {
    if (!holds(source, MARKER_THINK) && !holds(source, MARKER_THINK_END)) {
        return REASONING_NONE;
    }
    if (!is_continued && ends_in(prompt, MARKER_THINK_END)) {
        return REASONING_NONE;
    }
    return ends_in(prompt, MARKER_THINK) ? REASONING_BEGUN : REASONING_POSSIBLE;
}

struct chat_format chat_format_find(struct text_view source, struct text_view prompt,
                                    bool is_continued) {
    return (struct chat_format){
        .tools = find_tools(source),
        .reasoning = find_reasoning(source, prompt, is_continued),
        .marks_arguments = holds(source, MARKER_MISTRAL_ARGUMENTS),
    };
}
