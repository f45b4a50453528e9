/* Sequences on shuffled pages, and steps made of their tokens, for the op tests. */
#ifndef GANNET_TESTS_SUPPORT_OP_BATCH_H
#define GANNET_TESTS_SUPPORT_OP_BATCH_H

#include "tests/support/op_rig.h"

/* Consecutive tokens of a sequence. */
struct piece {
    int sequence;
    int position;
    int n_rows;
};

/* The sequences' pages, with a few that belong to nobody. */
struct paging {
    struct heads heads;
    struct kv_layer kv;
    int32_t *tables;
    const int32_t *device_tables;
    int *table_starts; /* by sequence */
    /* The pages in use are the cache's last ones, and no other is ever touched. */
    int first_page;
    void *used;
    size_t n_used_elements;
    size_t n_used_bytes;
};

/* The pages in use, on the host. */
struct pages {
    float *values;
    float *scales; /* only in FP8: one for each head */
    unsigned char *bytes;
};

enum paging_flag {
    /* Also gives pages to the positions before each piece. */
    PAGING_WHOLE = 1,
    /* Puts all the pages past element 2^31. */
    PAGING_FAR = 2,
};

/* Piece i is the end of sequence i. The pages come poisoned. */
struct paging paging_open(struct rig *rig, struct heads heads, const struct piece *pieces,
                          int n_pieces, unsigned flags);
/* In FP8, heads of NaN take turns with the kinds of stale bytes and scales. */
void paging_write(struct rig *rig, const struct paging *paging, const float *values);
struct pages paging_read(struct rig *rig, const struct paging *paging);
void pages_free(struct pages *pages);
/* The element of the values where a head starts; the values' heads follow the keys'. */
size_t paging_offset(const struct paging *paging, int sequence, int position, int head);

/* A batch on the device with nothing in it yet. */
struct batch batch_open(struct rig *rig, const struct paging *paging, int n_rows, int n_spans,
                        bool has_long_spans);
/* Makes each piece a span, and the rest padding. `tokens` is optional, and goes by row. */
void batch_write(struct rig *rig, const struct batch *batch, const struct paging *paging,
                 const struct piece *pieces, int n_pieces, const int32_t *tokens);

#endif
