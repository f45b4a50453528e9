#include "tests/support/op_lora.h"

#include <math.h>

static const float *upload_random(struct rig *rig, const void **to, size_t count, float deviation) {
    enum dtype type = rig->device->activation_type;
    const float *values = rig_values(rig, count, 0, deviation, type);
    void *memory = rig_untouched(rig, count * dtype_bytes(type));
    rig_write(rig, memory, type, values, count);
    *to = memory;
    return values;
}

void op_lora_attach(struct rig *rig, struct op_lora *lora, struct linear *linear) {
    const struct weight *matrix = &linear->matrix;
    REQUIRE(lora->n_adapted < MAX_ADAPTED);
    linear->lora.n_parts = matrix->n_parts;
    for (int i = 0, end = 0; i < matrix->n_parts; i++) {
        end += matrix->parts[i].n_rows;
        linear->lora.part_ends[i] = end;
    }
    size_t n_ranks = (size_t)lora->n_adapters * lora->rank;
    /* One matrix in three has most of its scale in A, so that A x lies beyond FP16's range. */
    float gain = lora->n_adapted % 3 == 1 ? 0x1p15F : 1;
    int index = lora->n_adapted++;
    lora->adapted[index].linear = linear;
    lora->adapted[index].a =
        upload_random(rig, &linear->lora.a, n_ranks * matrix->n_parts * matrix->n_columns,
                      gain / sqrtf((float)matrix->n_columns));
    lora->adapted[index].b = upload_random(rig, &linear->lora.b, n_ranks * matrix->n_rows,
                                           0.5F / gain / sqrtf((float)lora->rank));
}

static void add_part(const struct op_lora *lora, int index, int part, const double *x,
                     double *out) {
    const struct linear *linear = lora->adapted[index].linear;
    size_t n_columns = linear->matrix.n_columns;
    size_t adapter = lora->chosen;
    const float *a =
        lora->adapted[index].a + (adapter * linear->lora.n_parts + part) * lora->rank * n_columns;
    const float *b = lora->adapted[index].b + adapter * linear->matrix.n_rows * lora->rank;
    for (int k = 0; k < lora->rank; k++) {
        double shrunk = 0;
        for (size_t i = 0; i < n_columns; i++) {
            shrunk += a[k * n_columns + i] * x[i];
        }
        const int *ends = linear->lora.part_ends;
        for (int row = part > 0 ? ends[part - 1] : 0; row < ends[part]; row++) {
            out[row] += b[(size_t)row * lora->rank + k] * shrunk;
        }
    }
}

void op_lora_add(const struct op_lora *lora, const struct weight *matrix, const double *x,
                 double *out) {
    for (int i = 0; lora->chosen != NO_ADAPTER && i < lora->n_adapted; i++) {
        const struct linear *linear = lora->adapted[i].linear;
        for (int part = 0; &linear->matrix == matrix && part < linear->lora.n_parts; part++) {
            add_part(lora, i, part, x, out);
        }
    }
}
