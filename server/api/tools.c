#include "server/api/tools.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

static void copy_member(cJSON *object, const char *key, const cJSON *value) {
    REQUIRE(value == NULL || cJSON_AddItemToObject(object, key, cJSON_Duplicate(value, true)));
}

void tools_add(struct chat *chat, struct tool tool) {
    if (chat->tools == NULL) {
        chat->tools = cJSON_CreateArray();
    }
    cJSON *item = cJSON_CreateObject();
    REQUIRE(cJSON_AddItemToArray(chat->tools, item));
    REQUIRE(cJSON_AddStringToObject(item, "type", "function") != NULL);
    cJSON *function = cJSON_AddObjectToObject(item, "function");
    REQUIRE(cJSON_AddStringToObject(function, "name", tool.name) != NULL);
    copy_member(function, "description", tool.description);
    copy_member(function, "parameters", tool.parameters);
    copy_member(function, "strict", tool.strict);
}

const char *tools_find_name(const cJSON *tool) {
    const cJSON *type = json_get(tool, "type");
    if (type != NULL && (!cJSON_IsString(type) || strcmp(type->valuestring, "function") != 0)) {
        return NULL;
    }
    const char *name = cJSON_GetStringValue(json_get(json_get(tool, "function"), "name"));
    return name != NULL && name[0] != '\0' ? name : NULL;
}

bool tools_read_mode(const char *word, struct tool_selection *selection) {
    static const char *const WORDS[] = {
        [TOOL_CHOICE_NONE] = "none",
        [TOOL_CHOICE_AUTO] = "auto",
        [TOOL_CHOICE_REQUIRED] = "required",
    };
    for (size_t i = 0; word != NULL && i < COUNT_OF(WORDS); i++) {
        if (strcmp(word, WORDS[i]) == 0) {
            selection->choice = (enum tool_choice)i;
            return true;
        }
    }
    return false;
}

void tools_allow(struct tool_selection *selection, const char *name) {
    selection->names = memory_grow(selection->names, &selection->capacity, selection->n_names + 1,
                                   sizeof(*selection->names));
    selection->names[selection->n_names++] = memory_format("%s", name);
}

void tools_force(struct tool_selection *selection, const char *name, struct chat *chat) {
    selection->choice = TOOL_CHOICE_REQUIRED;
    tools_allow(selection, name);
    chat->allows_many_calls = false;
}

void tools_free_selection(struct tool_selection *selection) {
    for (size_t i = 0; i < selection->n_names; i++) {
        free(selection->names[i]);
    }
    free(selection->names);
}

static int compare_names(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

/* Both lists can be long, so one is sorted. Equal names find the same entry of it. */
static char **find_selected(const struct tool_selection *selection, const char *name) {
    return bsearch(&name, selection->names, selection->n_names, sizeof(char *), compare_names);
}

static bool list_named(struct chat *chat, struct tool_selection *selection, struct error *error) {
    qsort(selection->names, selection->n_names, sizeof(char *), compare_names);
    bool *is_offered = memory_new(selection->n_names, sizeof(bool));
    cJSON *tool;
    cJSON_ArrayForEach(tool, chat->tools) {
        char **entry = find_selected(selection, tools_find_name(tool));
        if (entry != NULL) {
            is_offered[entry - selection->names] = true;
            REQUIRE(cJSON_AddItemReferenceToArray(chat->callable, tool));
        } else {
            chat->restricts_calls = true;
        }
    }
    bool ok = true;
    for (size_t i = 0; ok && i < selection->n_names; i++) {
        const char *name = selection->names[i];
        ok = is_offered[find_selected(selection, name) - selection->names] ||
             error_set_param(error, "tool_choice",
                             "tool_choice names \"%.64s\", which is not among the tools", name);
    }
    free(is_offered);
    return ok;
}

bool tools_select(struct chat *chat, struct tool_selection *selection, struct error *error) {
    bool has_choice = chat->tools != NULL && selection->choice != TOOL_CHOICE_NONE;
    chat->tool_choice = has_choice ? selection->choice : TOOL_CHOICE_NONE;
    chat->callable = has_choice ? cJSON_CreateArray() : NULL;
    if (selection->n_names > 0) {
        return list_named(chat, selection, error);
    }
    for (cJSON *tool = has_choice ? chat->tools->child : NULL; tool != NULL; tool = tool->next) {
        REQUIRE(cJSON_AddItemReferenceToArray(chat->callable, tool));
    }
    return has_choice || selection->choice != TOOL_CHOICE_REQUIRED ||
           error_set_param(error, "tool_choice",
                           "tool_choice is \"required\", but there are no tools");
}
