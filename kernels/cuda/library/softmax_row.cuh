/* One row of a softmax in memory: its masks, and how it is cut for 16-byte accesses.
 *
 * The cut follows the output's alignment. A row is a lead of single elements, whole vectors of
 * valid elements, one vector's worth of single elements where the valid ones end, and a fill that
 * is written without being read. The first threads of a row take one single element each. */
#ifndef GANNET_KERNELS_CUDA_LIBRARY_SOFTMAX_ROW_CUH
#define GANNET_KERNELS_CUDA_LIBRARY_SOFTMAX_ROW_CUH

#include "kernels/cuda/library/softmax.cuh"
#include "kernels/cuda/sample/softmax_math.cuh"

constexpr int VECTOR_BYTES = 16;
template <class T> constexpr int VECTOR = VECTOR_BYTES / sizeof(T);
template <class T> using vector_bits = packed<T, VECTOR<T>>;
template <class T> using vector_floats = floats<VECTOR<T>>;

/* Whether L2 should hold on to a vector for a later read. */
enum class reuse {
    NORMAL,
    SOON,
    NEVER
};

template <reuse REUSE, class T> DEVICE vector_bits<T> load_aligned(const T *from) {
    vector_bits<T> bits;
    uint4 words;
    if constexpr (REUSE == reuse::SOON) {
        asm volatile("{\n"
                     ".reg .b64 policy;\n"
                     "createpolicy.fractional.L2::evict_last.b64 policy;\n"
                     "ld.global.L2::cache_hint.v4.u32 {%0,%1,%2,%3}, [%4], policy;\n"
                     "}"
                     : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                     : "l"(from));
    } else {
        words = REUSE == reuse::NEVER ? __ldcs((const uint4 *)from) : __ldca((const uint4 *)from);
    }
    memcpy(&bits, &words, sizeof bits);
    return bits;
}

/* Takes a vector out of the two aligned ones that it straddles. At the ends of a row those would
 * reach outside it, so there it goes element by element. */
template <class T> DEVICE vector_bits<T> load_straddling(const T *from, bool is_end) {
    vector_bits<T> bits;
    if (is_end) {
        T elements[VECTOR<T>];
#pragma unroll
        for (int i = 0; i < VECTOR<T>; i++) {
            elements[i] = from[i];
        }
        memcpy(&bits, elements, sizeof bits);
        return bits;
    }
    unsigned skip = (uintptr_t)from % VECTOR_BYTES;
    const uint4 *aligned = (const uint4 *)((const char *)from - skip);
    uint4 low = __ldca(aligned);
    uint4 high = __ldca(aligned + 1);
    uint32_t words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 6; i++) {
        words[i] = skip & 8 ? words[i + 2] : words[i];
    }
#pragma unroll
    for (int i = 0; i < 5; i++) {
        words[i] = skip & 4 ? words[i + 1] : words[i];
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        bits.words[i] = __funnelshift_r(words[i], words[i + 1], skip % 4 * 8);
    }
    return bits;
}

/* Without IS_GENERAL there is no additive or bit mask, and x is aligned as the output is. */
template <class T, bool IS_GENERAL> struct softmax_row {
    static constexpr int V = VECTOR<T>;
    const T *x;
    T *out;
    const T *additive = nullptr;
    const uint32_t *allowed = nullptr;
    float scale;
    int length;
    int n_valid;
    int lead;
    int n_valid_vectors;
    int n_vectors;

    /* A row past the last is empty. */
    DEVICE softmax_row(const gannet_softmax_args &a, unsigned n_rows, unsigned row) {
        length = row < n_rows ? a.length : 0;
        row = min(row, n_rows - 1);
        x = (const T *)a.x + (size_t)row * a.length;
        out = (T *)a.out + (size_t)row * a.length;
        scale = a.scale;
        n_valid = a.valid_lengths != nullptr ? min(a.valid_lengths[row], length) : length;
        if (a.is_causal) {
            n_valid = min(n_valid, a.length - a.n_queries + (int)(row % a.n_queries) + 1);
        }
        if (IS_GENERAL) {
            size_t mask_row = row / (a.n_heads * a.n_queries) * a.n_queries + row % a.n_queries;
            if (a.additive_mask != nullptr) {
                additive = (const T *)a.additive_mask + mask_row * a.length;
            }
            if (a.bit_mask != nullptr) {
                allowed = a.bit_mask + mask_row * divide_up(a.length, 32);
            }
        }
        lead = min(length, (int)(-(uintptr_t)out % VECTOR_BYTES / sizeof(T)));
        n_valid_vectors = (unsigned)(max(n_valid, lead) - lead) / V;
        n_vectors = (unsigned)(length - lead) / V;
    }

    /* Vectors first, first + stride and so on; those that are not valid are left alone. */
    template <reuse REUSE, int N>
    DEVICE void load_bits(vector_bits<T> (&bits)[N], const T *from, int first, int stride) const {
        from += lead;
        if (!IS_GENERAL || (uintptr_t)from % VECTOR_BYTES == 0) {
#pragma unroll
            for (int j = 0, at = first; j < N; j++, at += stride) {
                if (at < n_valid_vectors) {
                    bits[j] = load_aligned<REUSE>(from + at * V);
                }
            }
        } else if constexpr (IS_GENERAL) {
#pragma unroll
            for (int j = 0, at = first; j < N; j++, at += stride) {
                if (at < n_valid_vectors) {
                    bits[j] = load_straddling(from + at * V, at == 0 || at == n_valid_vectors - 1);
                }
            }
        }
    }

    DEVICE void apply_bit_mask(vector_floats<T> &values, int key) const {
        uint32_t bits = __funnelshift_r(allowed[key / 32], allowed[(key + V - 1) / 32], key % 32);
#pragma unroll
        for (int i = 0; i < V; i++) {
            values.at[i] = bits >> i & 1 ? values.at[i] : -INFINITY;
        }
    }

    /* x * scale + mask for N vectors, all loads in flight together; -inf where not valid. */
    template <reuse REUSE, int N>
    DEVICE void load(vector_floats<T> (&values)[N], int first, int stride) const {
        vector_bits<T> bits[N] = {};
        load_bits<REUSE>(bits, x, first, stride);
        apply_masks(values, bits, first, stride);
    }

    template <int N>
    DEVICE void apply_masks(vector_floats<T> (&values)[N], const vector_bits<T> (&bits)[N],
                            int first, int stride) const {
        vector_bits<T> mask_bits[N] = {};
        if (IS_GENERAL && additive != nullptr) {
            load_bits<reuse::NORMAL>(mask_bits, additive, first, stride);
        }
#pragma unroll
        for (int j = 0, at = first; j < N; j++, at += stride) {
            vector_floats<T> mask = widen(mask_bits[j]);
            float hidden = at < n_valid_vectors ? 0.0F : -INFINITY;
            values[j] = widen(bits[j]);
#pragma unroll
            for (int i = 0; i < V; i++) {
                float addend = IS_GENERAL && at < n_valid_vectors ? mask.at[i] : hidden;
                values[j].at[i] = fmaf(values[j].at[i], scale, addend);
            }
        }
        if (IS_GENERAL && allowed != nullptr) {
#pragma unroll
            for (int j = 0, at = first; j < N; j++, at += stride) {
                if (at < n_valid_vectors) {
                    apply_bit_mask(values[j], lead + at * V);
                }
            }
        }
    }

    DEVICE void store(const vector_floats<T> &values, int at) const {
        if (at < n_vectors && at != n_valid_vectors) {
            vector_bits<T> bits = narrow<T>(values);
            *(vector_bits<T> *)(out + lead + at * V) = bits;
        }
    }

    /* A thread's key in the lead (0) or where the valid keys end (1); the length if it has none. */
    DEVICE int single_key(int which, int thread) const {
        if (which == 0) {
            return thread < lead ? thread : length;
        }
        return thread < V ? lead + n_valid_vectors * V + thread : length;
    }

    DEVICE floats<2> load_singles(int thread) const {
        floats<2> values = {-INFINITY, -INFINITY};
#pragma unroll
        for (int which = 0; which < 2; which++) {
            int key = single_key(which, thread);
            if (key < n_valid && (allowed == nullptr || allowed[key / 32] >> key % 32 & 1)) {
                float mask = additive != nullptr ? (float)additive[key] : 0.0F;
                values.at[which] = fmaf((float)x[key], scale, mask);
            }
        }
        return values;
    }

    DEVICE void store_singles(const floats<2> &values, float fill, int thread) const {
#pragma unroll
        for (int which = 0; which < 2; which++) {
            if (int key = single_key(which, thread); key < length) {
                out[key] = (T)values.at[which];
            }
        }
        int key = lead + n_vectors * V + thread;
        if (n_vectors > n_valid_vectors && key < length) {
            out[key] = (T)fill;
        }
    }
};

#endif
