#include "tests/support/op_batch.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "tests/support/op_fp8.h"

enum {
    SPARE_PAGES = 2
};

/* One more than it needs, as in a pool whose pages are sized for a wider cache group. */
static size_t runs_in_page(struct heads heads) {
    return 2 * heads.n_kv + 1;
}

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
    size_t page_elements = runs_in_page(heads) * PAGE_TOKENS * heads.size;
    size_t page_bytes = kv_run_bytes(rig->device->kv_type, heads.size) * runs_in_page(heads);
    paging.first_page = flags & PAGING_FAR ? (int)((1UL << 31) / page_elements) + 1 : 0;
    paging.kv.n_pages = paging.first_page + n_used;
    paging.kv.page_stride = page_bytes;
    paging.kv.data = rig_untouched(rig, paging.kv.n_pages * page_bytes);
    paging.used = (char *)paging.kv.data + paging.first_page * page_bytes;
    paging.n_used_elements = n_used * page_elements;
    paging.n_used_bytes = n_used * page_bytes;
    rig_poison(rig, paging.used, paging.n_used_bytes);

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

static void vary_stale_heads(char *run, const float *values, size_t size) {
    static const float SCALES[] = {NAN, 1, INFINITY, 0, -3e38F};
    for (size_t token = 0; token < PAGE_TOKENS; token++) {
        if (isnan(values[token * size])) {
            memset(run + token * size, token % 3 == 0 ? 0x7e : POISON, size);
            dtype_convert(run + PAGE_TOKENS * size + token * sizeof(uint16_t), DTYPE_BF16,
                          &SCALES[token % COUNT_OF(SCALES)], DTYPE_F32, 1);
        }
    }
}

void paging_write(struct rig *rig, const struct paging *paging, const float *values) {
    if (rig->device->kv_type != DTYPE_F8) {
        rig_write(rig, paging->used, rig->device->kv_type, values, paging->n_used_elements);
        return;
    }
    int size = paging->heads.size;
    char *bytes = memory_new(paging->n_used_bytes, 1);
    for (size_t at = 0; at < paging->n_used_bytes; at += kv_run_bytes(DTYPE_F8, size)) {
        fp8_encode_run(bytes + at, values, size);
        vary_stale_heads(bytes + at, values, size);
        values += (size_t)PAGE_TOKENS * size;
    }
    rig_copy(rig, paging->used, bytes, paging->n_used_bytes);
    free(bytes);
}

struct pages paging_read(struct rig *rig, const struct paging *paging) {
    enum dtype type = rig->device->kv_type;
    int size = paging->heads.size;
    struct pages pages = {.values = memory_resize(NULL, paging->n_used_elements, sizeof(float)),
                          .bytes = memory_new(paging->n_used_bytes, 1)};
    rig_copy(rig, pages.bytes, paging->used, paging->n_used_bytes);
    if (type != DTYPE_F8) {
        dtype_convert(pages.values, DTYPE_F32, pages.bytes, type, paging->n_used_elements);
        return pages;
    }
    size_t n_heads = paging->n_used_elements / size;
    pages.scales = memory_new(n_heads, sizeof(float));
    const char *run = (const char *)pages.bytes;
    for (size_t head = 0; head < n_heads; head += PAGE_TOKENS, run += kv_run_bytes(type, size)) {
        fp8_decode_run(pages.values + head * size, pages.scales + head, run, size);
    }
    return pages;
}

void pages_free(struct pages *pages) {
    free(pages->values);
    free(pages->scales);
    free(pages->bytes);
}

static int32_t page_of(const struct paging *paging, int sequence, int position) {
    return paging->tables[paging->table_starts[sequence] + position / PAGE_TOKENS];
}

size_t paging_offset(const struct paging *paging, int sequence, int position, int head) {
    size_t page = page_of(paging, sequence, position) - paging->first_page;
    return ((page * runs_in_page(paging->heads) + head) * PAGE_TOKENS + position % PAGE_TOKENS) *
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
