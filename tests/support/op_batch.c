#include "tests/support/op_batch.h"

enum {
    SPARE_PAGES = 2
};

static int pages_until(const struct piece *piece) {
    return (piece->position + piece->n_rows + PAGE_TOKENS - 1) / PAGE_TOKENS;
}

static int first_owned_page(const struct piece *piece, unsigned flags) {
    return flags & PAGING_WHOLE ? 0 : piece->position / PAGE_TOKENS;
}

static int *shuffled(struct rig *rig, int count) {
    int *order = rig_host(rig, count, sizeof *order);
    for (int i = 0; i < count; i++) {
        int other = rig_below(rig, i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    return order;
}

struct paging paging_open(struct rig *rig, struct heads heads, const struct piece *pieces,
                          int n_pieces, unsigned flags) {
    struct paging paging = {.heads = heads, .table_starts = rig_host(rig, n_pieces, sizeof(int))};
    int n_entries = 0;
    int n_used = SPARE_PAGES;
    for (int i = 0; i < n_pieces; i++) {
        paging.table_starts[i] = n_entries;
        n_entries += pages_until(&pieces[i]);
        n_used += pages_until(&pieces[i]) - first_owned_page(&pieces[i], flags);
    }
    size_t page_elements = (size_t)2 * heads.n_kv * PAGE_TOKENS * heads.size;
    size_t page_bytes = page_elements * dtype_bytes(rig->device->kv_type);
    paging.first_page = flags & PAGING_FAR ? (int)((1UL << 31) / page_elements) + 1 : 0;
    paging.kv.n_pages = paging.first_page + n_used;
    paging.kv.data = rig_untouched(rig, paging.kv.n_pages * page_bytes);
    paging.used = (char *)paging.kv.data + paging.first_page * page_bytes;
    paging.n_used_elements = n_used * page_elements;
    rig_poison(rig, paging.used, n_used * page_bytes);

    const int *order = shuffled(rig, n_used);
    int n_given = SPARE_PAGES;
    paging.tables = rig_host(rig, n_entries, sizeof *paging.tables);
    for (int i = 0; i < n_pieces; i++) {
        for (int page = 0; page < pages_until(&pieces[i]); page++) {
            int index = page < first_owned_page(&pieces[i], flags) ? 0 : n_given++;
            paging.tables[paging.table_starts[i] + page] = paging.first_page + order[index];
        }
    }
    paging.device_tables = rig_upload(rig, paging.tables, n_entries * sizeof *paging.tables);
    return paging;
}

static int32_t page_of(const struct paging *paging, int sequence, int position) {
    return paging->tables[paging->table_starts[sequence] + position / PAGE_TOKENS];
}

size_t paging_offset(const struct paging *paging, int sequence, int position, int head) {
    size_t page = page_of(paging, sequence, position) - paging->first_page;
    return ((page * 2 * paging->heads.n_kv + head) * PAGE_TOKENS + position % PAGE_TOKENS) *
           paging->heads.size;
}

struct batch batch_open(struct rig *rig, const struct paging *paging, int n_rows, int n_spans,
                        bool has_long_spans) {
    return (struct batch){
        .n_rows = n_rows,
        .n_spans = n_spans,
        .has_long_spans = has_long_spans,
        .rows = rig_untouched(rig, n_rows * sizeof(struct row)),
        .spans = rig_untouched(rig, n_spans * sizeof(struct span)),
        .pages = paging->device_tables,
    };
}

void batch_write(struct rig *rig, const struct batch *batch, const struct paging *paging,
                 const struct piece *pieces, int n_pieces, const int32_t *tokens) {
    struct row *rows = rig_host(rig, batch->n_rows, sizeof *rows);
    struct span *spans = rig_host(rig, batch->n_spans, sizeof *spans);
    int n_rows = 0;
    for (int i = 0; i < n_pieces; i++) {
        const struct piece *piece = &pieces[i];
        REQUIRE(i < batch->n_spans && n_rows + piece->n_rows <= batch->n_rows);
        if (piece->n_rows > 0) {
            spans[i] = (struct span){n_rows, piece->n_rows, piece->position,
                                     paging->table_starts[piece->sequence]};
        }
        for (int at = piece->position; at < piece->position + piece->n_rows; at++, n_rows++) {
            rows[n_rows] = (struct row){tokens ? tokens[n_rows] : 0, piece->sequence, at,
                                        page_of(paging, piece->sequence, at)};
        }
    }
    for (; n_rows < batch->n_rows; n_rows++) {
        rows[n_rows] = (struct row){.slot = NO_SLOT, .page = paging->first_page};
    }
    rig_copy(rig, (void *)batch->rows, rows, batch->n_rows * sizeof *rows);
    rig_copy(rig, (void *)batch->spans, spans, batch->n_spans * sizeof *spans);
}
