#include "base/folder.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"

bool folder_has(const char *folder, const char *name) {
    char *path = memory_format("%s/%s", folder, name);
    bool exists = access(path, F_OK) == 0;
    free(path);
    return exists;
}
