#include "base/folder.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"

bool folder_has(const char *folder, const char *name) {
    char *path = memory_format("%s/%s", folder, name);
    bool exists = access(path, F_OK) == 0;
    free(path);
    return exists;
}

void file_names_add(struct file_names *list, const char *name) {
    list->names = (char **)memory_grow((void *)list->names, &list->capacity, list->count + 1,
                                       sizeof *list->names);
    list->names[list->count++] = memory_format("%s", name);
}

void file_names_free(struct file_names *list) {
    for (size_t i = 0; i < list->count; i++) {
        free(list->names[i]);
    }
    free((void *)list->names);
    *list = (struct file_names){0};
}

struct file_names folder_list(const char *folder) {
    struct file_names list = {0};
    struct dirent **entries = NULL;
    int n_entries = scandir(folder, &entries, NULL, alphasort);
    for (int i = 0; i < n_entries; i++) {
        const char *name = entries[i]->d_name;
        if (name[0] != '.' && folder_has(folder, name)) {
            file_names_add(&list, name);
        }
        free(entries[i]);
    }
    free((void *)entries);
    return list;
}

bool file_read(const char *path, int max_mib, struct buffer *out, struct error *error) {
    const size_t max_bytes = (size_t)max_mib << 20;
    FILE *file = fopen(path, "rbe");
    if (!file) {
        return error_set(error, "%s", strerror(errno));
    }
    while (!feof(file) && !ferror(file) && out->length <= max_bytes) {
        char chunk[1 << 16];
        buffer_append(out, chunk, fread(chunk, 1, sizeof chunk, file));
    }
    bool ok = !ferror(file) || error_set(error, "%s", strerror(errno));
    (void)fclose(file);
    return ok && (out->length <= max_bytes ||
                  error_set(error, "the file is larger than %d MiB", max_mib));
}

char *file_read_word(const char *path) {
    FILE *file = fopen(path, "re");
    if (!file) {
        return NULL;
    }
    char text[4096];
    /* The first call skips a BOM. */
    bool has_word = fscanf(file, "\xEF\xBB\xBF") != EOF && fscanf(file, "%4095s", text) == 1;
    (void)fclose(file);
    return has_word ? memory_format("%s", text) : NULL;
}
