#include "server/api/openai/responses_tools.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "server/api/tools.h"

enum {
    /* Each member repeats it, so it must not be long. */
    MAX_NAMESPACE_BYTES = 128
};

static const char *find_name(const cJSON *item, const char *key) {
    const char *name = cJSON_GetStringValue(json_get(item, key));
    return name != NULL && name[0] != '\0' ? name : NULL;
}

static char *join_names(const char *space, const char *name) {
    return space != NULL ? memory_format("%s" NAMESPACE_SEPARATOR "%s", space, name)
                         : memory_format("%s", name);
}

char *responses_tools_show_name(const cJSON *item) {
    const char *name = find_name(item, "name");
    return name != NULL ? join_names(find_name(item, "namespace"), name) : NULL;
}

static bool is_callable(const cJSON *tool) {
    return fields_has_type(tool, "function") || fields_has_type(tool, "custom");
}

/* ---- Tools ---- */

/* Its grammar is told to the model, and not enforced. */
static cJSON *make_custom_parameters(const cJSON *tool) {
    cJSON *parameters = cJSON_Parse("{\"type\": \"object\", \"properties\": {\"input\": {\"type\": "
                                    "\"string\"}}, \"required\": [\"input\"]}");
    const char *grammar = find_name(json_get(tool, "format"), "definition");
    if (grammar != NULL) {
        char *hint = memory_format("Text in this grammar:\n%s", grammar);
        cJSON *input = (cJSON *)json_get(json_get(parameters, "properties"), "input");
        REQUIRE(cJSON_AddStringToObject(input, "description", hint) != NULL);
        free(hint);
    }
    return parameters;
}

static bool add_callable(struct responses_tools *tools, const cJSON *tool, const char *space,
                         struct chat *chat, struct error *error) {
    const char *name = find_name(tool, "name");
    if (name == NULL) {
        return error_set(error, "a tool must have its name beside its type, as in {\"type\": "
                                "\"function\", \"name\": ...}");
    }
    if (!fields_check_tool_count(++tools->n_shown, error)) {
        return false;
    }
    struct tool_alias alias = {join_names(space, name), 0, fields_has_type(tool, "custom")};
    cJSON *custom = alias.is_custom ? make_custom_parameters(tool) : NULL;
    tools_add(chat, (struct tool){alias.shown_name, json_get(tool, "description"),
                                  alias.is_custom ? custom : json_get(tool, "parameters"),
                                  json_get(tool, "strict")});
    cJSON_Delete(custom);
    if (space == NULL && !alias.is_custom) {
        free(alias.shown_name);
        return true;
    }
    alias.n_prefix_bytes = strlen(alias.shown_name) - strlen(name);
    tools->n_name_bytes += strlen(alias.shown_name);
    tools->aliases = memory_grow(tools->aliases, &tools->capacity, tools->n_aliases + 1,
                                 sizeof(*tools->aliases));
    tools->aliases[tools->n_aliases++] = alias;
    return true;
}

static bool add_namespace(struct responses_tools *tools, const cJSON *tool, struct chat *chat,
                          struct error *error) {
    const char *space = find_name(tool, "name");
    const cJSON *members = json_get(tool, "tools");
    if (space == NULL || strlen(space) > MAX_NAMESPACE_BYTES || !cJSON_IsArray(members)) {
        return error_set(error, "a namespace needs a name of at most %d bytes, and tools",
                         MAX_NAMESPACE_BYTES);
    }
    for (const cJSON *member = members->child; member != NULL; member = member->next) {
        if (!is_callable(member)) {
            return error_set(error, "a namespace may hold only function and custom tools");
        }
        if (!add_callable(tools, member, space, chat, error)) {
            return false;
        }
    }
    return true;
}

static bool add_tool(struct responses_tools *tools, const cJSON *tool, struct chat *chat,
                     struct warnings *warnings, struct error *error) {
    const char *type = find_name(tool, "type");
    if (type == NULL) {
        return error_set(error, "a tool must be an object with a type");
    }
    if (is_callable(tool)) {
        return add_callable(tools, tool, NULL, chat, error);
    }
    if (strcmp(type, "namespace") == 0) {
        return add_namespace(tools, tool, chat, error);
    }
    fields_warn(warnings, "hosted tool dropped", type, strlen(type));
    return true;
}

bool responses_tools_add(struct responses_tools *tools, const cJSON *array, struct chat *chat,
                         struct warnings *warnings, struct error *error) {
    if (array != NULL && !cJSON_IsArray(array)) {
        return error_set_param(error, "tools", "tools must be an array");
    }
    int index = 0;
    const cJSON *tool;
    cJSON_ArrayForEach(tool, array) {
        if (!add_tool(tools, tool, chat, warnings, error)) {
            error_prefix(error, "tools[%d]", index);
            return error_blame(error, "tools");
        }
        index++;
    }
    return true;
}

/* ---- The choice ---- */

/* Hosted tools in the list are dropped here too. */
static bool read_allowed(const cJSON *choice, struct tool_selection *selection) {
    const cJSON *tool;
    cJSON_ArrayForEach(tool, json_get(choice, "tools")) {
        char *name = is_callable(tool) ? responses_tools_show_name(tool) : NULL;
        if (name != NULL) {
            tools_allow(selection, name);
        }
        free(name);
    }
    return tools_read_mode(find_name(choice, "mode"), selection) &&
           selection->choice != TOOL_CHOICE_NONE && selection->n_names > 0;
}

static bool read_choice(const cJSON *choice, struct tool_selection *selection, struct chat *chat,
                        struct error *error) {
    if (tools_read_mode(choice != NULL ? cJSON_GetStringValue(choice) : "auto", selection)) {
        return true;
    }
    if (fields_has_type(choice, "allowed_tools")) {
        return read_allowed(choice, selection) ||
               error_set_param(
                   error, "tool_choice",
                   "allowed_tools needs a mode, \"auto\" or \"required\", and tools: at "
                   "least one {\"type\": \"function\", \"name\": ...}");
    }
    char *name = is_callable(choice) ? responses_tools_show_name(choice) : NULL;
    if (name == NULL) {
        return error_set_param(error, "tool_choice",
                               "tool_choice must be \"auto\", \"none\", \"required\" or {\"type\": "
                               "\"function\", \"name\": ...}; a hosted tool cannot be forced");
    }
    tools_force(selection, name, chat);
    free(name);
    return true;
}

static void print_listed(const cJSON *listed, struct buffer *out) {
    cJSON *kept = cJSON_CreateArray();
    cJSON *tool;
    cJSON_ArrayForEach(tool, listed) {
        if (is_callable(tool) || fields_has_type(tool, "namespace")) {
            REQUIRE(cJSON_AddItemReferenceToArray(kept, tool));
        }
    }
    json_write_tree(out, kept);
    cJSON_Delete(kept);
}

static int compare_aliases(const void *left, const void *right) {
    return strcmp(((const struct tool_alias *)left)->shown_name,
                  ((const struct tool_alias *)right)->shown_name);
}

bool responses_tools_choose(struct responses_tools *tools, const cJSON *listed, const cJSON *choice,
                            struct chat *chat, struct error *error) {
    if (tools->n_aliases > 0) {
        qsort(tools->aliases, tools->n_aliases, sizeof(*tools->aliases), compare_aliases);
    }
    print_listed(listed, &tools->listed);
    if (choice != NULL) {
        json_write_tree(&tools->choice, choice);
    } else {
        buffer_append_text(&tools->choice, "\"auto\"");
    }
    struct tool_selection selection = {0};
    bool ok = read_choice(choice, &selection, chat, error) && tools_select(chat, &selection, error);
    tools_free_selection(&selection);
    return ok;
}

/* ---- Calls ---- */

struct tool_alias responses_tools_find(const struct responses_tools *tools,
                                       struct json_slice name) {
    if (tools->n_aliases == 0) {
        return (struct tool_alias){0};
    }
    struct tool_alias key = {.shown_name = memory_format("%.*s", (int)(name.end - name.start),
                                                         name.buffer->data + name.start)};
    const struct tool_alias *found =
        bsearch(&key, tools->aliases, tools->n_aliases, sizeof(key), compare_aliases);
    free(key.shown_name);
    return found != NULL ? *found : (struct tool_alias){0};
}

size_t responses_tools_count_bytes(const struct responses_tools *tools) {
    return tools->capacity * sizeof(*tools->aliases) + tools->n_name_bytes +
           tools->listed.capacity + tools->choice.capacity;
}

void responses_tools_free(struct responses_tools *tools) {
    for (size_t i = 0; i < tools->n_aliases; i++) {
        free(tools->aliases[i].shown_name);
    }
    free(tools->aliases);
    buffer_free(&tools->listed);
    buffer_free(&tools->choice);
}
