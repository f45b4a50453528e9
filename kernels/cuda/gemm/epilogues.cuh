/* What the product for few rows does with its sums.
 *
 * A unit is two runs of eight matrix rows, and a thread holds, for each of its tokens, one sum from
 * each run. An ending places the runs so that sums which belong together meet in one thread:
 * `low_row` gives a unit's first run, and the second lies `distance` rows on. It reads its operands
 * with `fetch` while the product runs, and `store` is given them back with the sums. */
#ifndef GANNET_KERNELS_CUDA_GEMM_EPILOGUES_CUH
#define GANNET_KERNELS_CUDA_GEMM_EPILOGUES_CUH

#include "kernels/cuda/gemm/small_m.cuh"
#include "kernels/cuda/rowwise/row_math.cuh"

constexpr int RUN_ROWS = 8;
constexpr int UNIT_ROWS = 2 * RUN_ROWS;

template <class T> struct store_ending {
    product_output output;
    int n_outputs;
    int distance = RUN_ROWS;

    struct operands {
        T low;
        T high;
    };

    DEVICE int low_row(int unit) const {
        return unit * UNIT_ROWS;
    }

    DEVICE operands fetch(int token, int row) const {
        const T *old = (const T *)output.data + (size_t)token * output.stride + row;
        return {output.adds ? old[0] : T{},
                output.adds && row + RUN_ROWS < n_outputs ? old[RUN_ROWS] : T{}};
    }

    /* cuBLASLt rounds the product before it adds it. */
    DEVICE void store_one(int token, int row, float sum, T old) const {
        size_t at = (size_t)token * output.stride + row;
        if (row < n_outputs && output.type == DTYPE_F32) {
            ((float *)output.data)[at] = sum;
        } else if (row < n_outputs) {
            ((T *)output.data)[at] = (T)(output.adds ? __fadd_rn((float)(T)sum, (float)old) : sum);
        }
    }

    DEVICE void store(int token, int row, float2 sums, const operands &old) const {
        store_one(token, row, sums.x, old.low);
        store_one(token, row + RUN_ROWS, sums.y, old.high);
    }
};

template <class T> struct gate_ending {
    T *out;
    int distance; /* the intermediate size */

    struct operands {};

    DEVICE int low_row(int unit) const {
        return unit * RUN_ROWS;
    }

    DEVICE operands fetch(int, int) const {
        return {};
    }

    DEVICE void store(int token, int row, float2 sums, const operands &) const {
        sums = rounded<T>(sums);
        out[(size_t)token * distance + row] = (T)silu_gate(sums.x, sums.y);
    }
};

template <class T> struct qkv_ending {
    qkv_problem p;
    int distance; /* half a head */

    struct operands {
        row own;
        float2 turn;
        T low_bias;
        T high_bias;
    };

    DEVICE int low_row(int unit) const {
        return unit * RUN_ROWS + unit * RUN_ROWS / distance * distance;
    }

    DEVICE operands fetch(int token, int row) const {
        operands fetched = {p.rows[token], {}, {}, {}};
        if (p.rotations != nullptr) {
            fetched.turn = p.rotations[token * distance + row % distance];
        }
        if (p.bias != nullptr) {
            fetched.low_bias = ((const T *)p.bias)[row];
            fetched.high_bias = ((const T *)p.bias)[row + distance];
        }
        return fetched;
    }

    DEVICE void store(int token, int row, float2 sums, const operands &fetched) const {
        if (fetched.own.slot == NO_SLOT) {
            return;
        }
        const int head = row / p.heads.size;
        sums = rounded<T>(sums);
        if (p.bias != nullptr) {
            sums = {__fadd_rn(sums.x, (float)fetched.low_bias),
                    __fadd_rn(sums.y, (float)fetched.high_bias)};
        }
        if (p.rotations != nullptr && head < p.heads.n_query + p.heads.n_kv) {
            rope_turn(sums.x, sums.y, fetched.turn);
        }
        T *out = head < p.heads.n_query
                     ? (T *)p.query + token * p.heads.n_query * p.heads.size + row
                     : (T *)p.cache + cache_offset(p.heads, fetched.own, head) + row % distance;
        out[0] = (T)sums.x;
        out[distance] = (T)sums.y;
    }
};

#endif
