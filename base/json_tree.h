/* How json_parse.c stores, and json.c reads back, what a cJSON tree cannot hold. */
#ifndef GANNET_BASE_JSON_TREE_H
#define GANNET_BASE_JSON_TREE_H

enum {
    /* The length of \uXXXX. */
    JSON_ESCAPE_BYTES = 6,
    /* In a string or key, JSON_ESCAPE_BYTES of this byte, which UTF-8 never holds, mean U+0000. */
    JSON_NUL_MASK = 0xFF,
};

/* A number keeps its spelling in `valuestring` if it is whole but written like 1.0 or 1e3, if it is
 * not finite, or if its size is at least this, where a double starts to skip integers. */
#define JSON_LEAST_LARGE_NUMBER 0x1p53

#endif
