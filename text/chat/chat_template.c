#include "text/chat/chat_template.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/folder.h"
#include "base/log.h"
#include "base/memory.h"
#include "text/chat/chat_history.h"
#include "text/chat/tool_prompt.h"
#include "text/tokenizer/files/tokenizer_config.h"

/* transformers marks the end of a continued message with this and a space. */
#define END_MARK "CONTINUE_FINAL_MESSAGE_TAG"

enum {
    MAX_FILE_MIB = 1
};

enum use {
    USE_DEFAULT,
    USE_TOOLS,
    N_USES,
};

static const struct {
    const char *name;
    const char *file;
} USES[N_USES] = {
    {"default", FILE_CHAT_TEMPLATE},
    {"tool_use", FILE_TOOL_TEMPLATE},
};

/* What a conversation says by other means than its arguments. */
static const char *const RESERVED_NAMES[] = {"messages", "tools", "add_generation_prompt",
                                             "continue_final_message"};

/* Some templates build a control token around the role: '<|' + role + '|>'. */
static const char *const KNOWN_ROLES[] = {"system",   "developer", "user",  "assistant",  "tool",
                                          "function", "ipython",   "model", "observation"};
/* The members of an assistant's message that hold what the model wrote. */
static const char *const TEXT_KEYS[] = {"content", "reasoning", "reasoning_content", "thinking"};

struct template {
    bool is_stated;
    struct buffer source;
    struct jinja *jinja; /* if NULL, `refusal` says why */
    struct error refusal;
    struct template_traits traits;
};

struct chat_template {
    cJSON *special_tokens;
    struct template templates[N_USES];
};

static bool compile(struct template *template, struct error *error) {
    if (template->source.length == 0) {
        return error_set(error, "the template is empty");
    }
    template->jinja = jinja_compile(template->source.data, template->source.length, error);
    return template->jinja != NULL;
}

static bool load_file(struct template *template, const char *path, struct error *error) {
    template->is_stated = true;
    return file_read(path, MAX_FILE_MIB, &template->source, error) && compile(template, error);
}

/* `entry` is a string, or a list of {name, template}. */
static const cJSON *find_text(const cJSON *entry, enum use use) {
    if (!cJSON_IsArray(entry)) {
        return use == USE_DEFAULT ? entry : NULL;
    }
    const cJSON *found = NULL;
    for (const cJSON *item = entry->child; item != NULL; item = item->next) {
        const char *name = cJSON_GetStringValue(json_get(item, "name"));
        if (name != NULL && strcmp(name, USES[use].name) == 0) {
            found = json_get(item, "template");
        }
    }
    return found;
}

/* Succeeds, and compiles nothing, if the model has no template for this use. */
static bool load_own(struct template *template, enum use use, const char *folder,
                     const cJSON *config, struct error *error) {
    if (folder_has(folder, USES[use].file)) {
        char *path = memory_format("%s/%s", folder, USES[use].file);
        bool ok = load_file(template, path, error) || error_prefix(error, "%s", USES[use].file);
        free(path);
        return ok;
    }
    if (folder_has(folder, USES[USE_DEFAULT].file) || folder_has(folder, USES[USE_TOOLS].file)) {
        return true;
    }
    const cJSON *entry = json_get(config, "chat_template");
    const cJSON *text = find_text(entry, use);
    if (text == NULL) {
        return entry == NULL || use != USE_DEFAULT ||
               error_set(error, FILE_TOKENIZER_CONFIG ": no template is named \"default\"");
    }
    template->is_stated = true;
    return (json_text(text, &template->source, error) && compile(template, error)) ||
           error_prefix(error, FILE_TOKENIZER_CONFIG);
}

static void disable(struct template *template, const struct error *cause) {
    error_set(&template->refusal,
              "the model's chat template cannot be used, so messages are refused unless "
              "--chat-template replaces it: %s",
              cause->message);
    log_warning("%s", template->refusal.message);
}

struct chat_template *chat_template_open(const char *folder, const char *override_path,
                                         struct error *error) {
    struct chat_template *chat = memory_new(1, sizeof(*chat));
    struct template *usual = &chat->templates[USE_DEFAULT];
    error_set(&usual->refusal, "the model has no chat template: send a prompt in place of "
                               "messages, or start the server with --chat-template FILE");
    chat->special_tokens = cJSON_CreateObject();
    REQUIRE(chat->special_tokens != NULL);
    struct tokenizer_config config;
    bool ok = tokenizer_config_read_named_tokens(folder, &config, chat->special_tokens, error);
    if (override_path != NULL) {
        if (!ok || !load_file(usual, override_path, error)) {
            error_prefix(error, ok ? "chat template %s" : "%s", ok ? override_path : folder);
            chat_template_close(chat);
            chat = NULL;
        }
    } else if (!ok) {
        disable(usual, error);
    } else {
        for (enum use use = 0; use < N_USES; use++) {
            if (!load_own(&chat->templates[use], use, folder, config.settings, error)) {
                disable(&chat->templates[use], error);
            }
        }
    }
    tokenizer_config_free(&config);
    for (enum use use = 0; chat != NULL && use < N_USES; use++) {
        struct template *template = &chat->templates[use];
        if (template->jinja != NULL) {
            template->traits =
                template_traits_probe(template->jinja, template->source.data, chat->special_tokens);
        }
    }
    return chat;
}

void chat_template_close(struct chat_template *chat) {
    for (enum use use = 0; use < N_USES; use++) {
        jinja_free(chat->templates[use].jinja);
        buffer_free(&chat->templates[use].source);
    }
    cJSON_Delete(chat->special_tokens);
    free(chat);
}

static const struct template *pick(const struct chat_template *chat, bool has_tools) {
    return &chat->templates[has_tools && chat->templates[USE_TOOLS].is_stated ? USE_TOOLS
                                                                              : USE_DEFAULT];
}

const char *chat_template_source(const struct chat_template *chat, bool has_tools) {
    const struct template *template = pick(chat, has_tools);
    return template->jinja != NULL ? template->source.data : NULL;
}

const struct tool_format *chat_template_tool_format(const struct chat_template *chat) {
    return pick(chat, true)->traits.tools;
}

const char *chat_template_token(const struct chat_template *chat, const char *name) {
    return cJSON_GetStringValue(json_get(chat->special_tokens, name));
}

bool chat_template_fit(const struct chat_template *chat, cJSON *messages, struct tool_use *use,
                       struct error *error) {
    const struct template *template = pick(chat, use->tools != NULL);
    if (template->jinja == NULL) {
        *error = template->refusal;
        return false;
    }
    if (use->tools != NULL && template->traits.tools == NULL) {
        if (use->choice != TOOL_CHOICE_NONE) {
            return error_set_param(error, "tools",
                                   "the chat template writes tool calls in a format that is not "
                                   "recognised; send no tools, or start the server with "
                                   "--chat-template FILE");
        }
        use->tools = NULL; /* if they were shown, nothing could keep the model from a call */
        return chat_template_fit(chat, messages, use, error);
    }
    return chat_history_fit(&template->traits, messages, use->tools, error);
}

static bool check_conversation(const struct conversation *conversation, struct error *error) {
    if (conversation->continues_last && conversation->add_generation_prompt) {
        return error_set_param(error, "continue_final_message",
                               "`continue_final_message` needs `add_generation_prompt` false");
    }
    for (size_t i = 0; i < COUNT_OF(RESERVED_NAMES); i++) {
        if (cJSON_GetObjectItemCaseSensitive(conversation->arguments, RESERVED_NAMES[i]) != NULL) {
            return error_set_param(error, "chat_template_kwargs",
                                   "`%s` belongs in the request, not in `chat_template_kwargs`",
                                   RESERVED_NAMES[i]);
        }
    }
    return true;
}

/* Borrows `value`, which cJSON takes as writable but only points to. */
static void add_variable(cJSON *variables, const char *name, const cJSON *value) {
    REQUIRE(value != NULL ? cJSON_AddItemReferenceToObject(variables, name, (cJSON *)value)
                          : cJSON_AddNullToObject(variables, name) != NULL);
}

static void add_members(cJSON *variables, const cJSON *object) {
    for (const cJSON *member = object ? object->child : NULL; member; member = member->next) {
        add_variable(variables, member->string, member);
    }
}

static bool is_among(const char *text, const char *const *words, size_t n_words) {
    for (size_t i = 0; text != NULL && i < n_words; i++) {
        if (strcmp(text, words[i]) == 0) {
            return true;
        }
    }
    return false;
}

struct authors {
    const cJSON *special_tokens;
    bool continues_last;
    bool trusts_system;
};

static enum origin find_origin(const void *context, const struct origin_path *path) {
    const struct authors *authors = context;
    const cJSON *json = path->json;
    if (path->depth == 1) {
        /* A variable shares its string with the member that it borrows. */
        const cJSON *token = json_get(authors->special_tokens, json->string);
        return token && token->valuestring == json->valuestring ? ORIGIN_TEMPLATE : ORIGIN_REQUEST;
    }
    if (path->depth == 2 && strcmp(path->parent->json->string, "messages") == 0) {
        const char *role = cJSON_GetStringValue(json_get(json, "role"));
        if (authors->trusts_system && role != NULL && strcmp(role, "system") == 0) {
            return ORIGIN_TEMPLATE;
        }
        if (role == NULL || strcmp(role, "assistant") != 0) {
            return ORIGIN_REQUEST;
        }
        return authors->continues_last && json->next == NULL ? ORIGIN_CONTINUED : ORIGIN_ASSISTANT;
    }
    if (path->depth == 3 && strcmp(path->parent->parent->json->string, "messages") == 0) {
        if (json->string != NULL && strcmp(json->string, "role") == 0 &&
            is_among(cJSON_GetStringValue(json), KNOWN_ROLES, COUNT_OF(KNOWN_ROLES))) {
            return ORIGIN_TEMPLATE;
        }
        return is_among(json->string, TEXT_KEYS, COUNT_OF(TEXT_KEYS)) ? path->origin
                                                                      : ORIGIN_REQUEST;
    }
    return path->origin;
}

static bool render(const struct chat_template *chat, const struct template *template,
                   const struct conversation *conversation, struct rendered *out,
                   struct error *error) {
    /* Of two variables with one name the later counts. transformers passes missing tools and
     * documents as None, which a template can tell from undefined. */
    cJSON *variables = cJSON_CreateObject();
    add_variable(variables, "documents", NULL);
    add_members(variables, chat->special_tokens);
    add_members(variables, conversation->arguments);
    const char *effort =
        cJSON_GetStringValue(json_get(conversation->arguments, "reasoning_effort"));
    effort = effort != NULL ? template_traits_replace_effort(&template->traits, effort) : NULL;
    REQUIRE(effort == NULL || cJSON_AddStringToObject(variables, "reasoning_effort", effort));
    add_variable(variables, "messages", conversation->messages);
    add_variable(variables, "tools", conversation->tools);
    REQUIRE(cJSON_AddBoolToObject(variables, "add_generation_prompt",
                                  conversation->add_generation_prompt) != NULL);
    struct authors authors = {chat->special_tokens, conversation->continues_last,
                              conversation->trusts_system};
    struct render_options options = {
        {find_origin, &authors}, .cancel = conversation->cancel, .date = conversation->date};
    bool ok = jinja_render(template->jinja, variables, options, out, error);
    cJSON_Delete(variables);
    return ok || error_prefix(error, "chat template");
}

/* The last message's content, or the text of its last part that has any. */
static const cJSON *find_last_text(const cJSON *messages) {
    const cJSON *last = cJSON_GetArrayItem(messages, cJSON_GetArraySize(messages) - 1);
    const cJSON *text = json_get(last, "content");
    for (const cJSON *part = cJSON_IsArray(text) ? text->child : NULL; part; part = part->next) {
        if (json_get(part, "text") != NULL) {
            text = json_get(part, "text");
        }
    }
    return cJSON_IsString(text) ? text : NULL;
}

/* Cuts `text` at the last mark. A template that trimmed the mark's space would have trimmed the
 * message's too. */
static bool cut_at_mark(struct buffer *text, const struct buffer *message, struct error *error) {
    const char *mark = NULL;
    const char *end = text->data + text->length;
    for (const char *at = text->data; (at = memmem(at, end - at, END_MARK, strlen(END_MARK)));) {
        mark = at++;
    }
    size_t n_leading = jinja_leading_space(message->data, message->length);
    const char *words = message->data + n_leading;
    size_t n_bytes = message->length - n_leading;
    n_bytes -= jinja_trailing_space(words, n_bytes);
    if (mark == NULL || memmem(text->data, text->length, words, n_bytes) == NULL) {
        return error_set_param(error, "continue_final_message",
                               "`continue_final_message` cannot be met: the chat template leaves "
                               "out all or part of the last message");
    }
    text->length = (size_t)(mark - text->data);
    if (mark[strlen(END_MARK)] != ' ') {
        text->length -= jinja_trailing_space(text->data, text->length);
    }
    text->data[text->length] = '\0';
    return true;
}

static bool render_unfinished(const struct chat_template *chat, const struct template *template,
                              struct conversation conversation, struct rendered *out,
                              struct error *error) {
    if (find_last_text(conversation.messages) == NULL) {
        return error_set_param(error, "continue_final_message",
                               "`continue_final_message` needs text in the last message");
    }
    cJSON *messages = cJSON_Duplicate(conversation.messages, true);
    REQUIRE(messages != NULL);
    cJSON *last_text = (cJSON *)find_last_text(messages);
    struct buffer message = {0};
    json_text(last_text, &message, error);
    char *marked = memory_format("%s" END_MARK " ", last_text->valuestring);
    REQUIRE(cJSON_SetValuestring(last_text, marked) != NULL);
    free(marked);
    conversation.messages = messages;
    bool ok = render(chat, template, &conversation, out, error) &&
              cut_at_mark(&out->text, &message, error);
    buffer_free(&message);
    cJSON_Delete(messages);
    return ok;
}

/* The example of a call went through a message, but its markers are no client's. */
static void trust_example(const struct tool_format *format, struct rendered *rendered) {
    struct buffer example = {0};
    tool_prompt_write_example(format, &example);
    const char *text = rendered->text.data;
    const char *found = memmem(text, rendered->text.length, example.data, example.length);
    if (found != NULL) {
        origin_clear(&rendered->origins, (size_t)(found - text),
                     (size_t)(found - text) + example.length);
    }
    buffer_free(&example);
}

/* Only the template and the assistant can open or close reasoning. */
static void describe_reply(const struct template_traits *traits, struct chat_prompt *prompt) {
    const struct buffer *text = &prompt->rendered.text;
    struct origin_runs runs = prompt->rendered.origins;
    size_t start = text->length;
    for (size_t i = 0; i < runs.count; i++) {
        if (runs.at[i].origin == ORIGIN_CONTINUED) {
            start = MIN(start, runs.at[i].start);
        }
    }
    size_t stop = start - jinja_trailing_space(text->data, start);
    size_t opening = stop;
    while (opening > 0 && stop - opening < MAX_REASONING_MARKER_BYTES &&
           origin_of_range(runs, opening - 1, opening) != ORIGIN_REQUEST) {
        opening--;
    }
    prompt->continued = (struct text_view){text->data + start, text->length - start};
    struct text_view end = {text->data + opening, stop - opening};
    prompt->format = (struct chat_format){
        .tools = traits->tools,
        .markers = traits->markers,
        .reasoning = chat_format_find_reasoning(traits->markers, end, prompt->continued.length > 0),
    };
}

bool chat_template_render(const struct chat_template *chat, const struct conversation *conversation,
                          struct chat_prompt *prompt, struct error *error) {
    const struct template *template = pick(chat, conversation->tools != NULL);
    *prompt = (struct chat_prompt){.source = {template->source.data, template->source.length}};
    if (template->jinja == NULL) {
        *error = template->refusal;
        return false;
    }
    struct rendered *out = &prompt->rendered;
    bool ok =
        check_conversation(conversation, error) &&
        (conversation->continues_last ? render_unfinished(chat, template, *conversation, out, error)
                                      : render(chat, template, conversation, out, error));
    const struct template_traits *traits = &template->traits;
    if (ok && conversation->tools != NULL && traits->tools != NULL && !traits->shows_tools) {
        trust_example(traits->tools, out);
    }
    if (ok) {
        describe_reply(traits, prompt);
    } else {
        chat_prompt_free(prompt);
    }
    return ok;
}
