/* The inputs' rows repeat, so that a few rows from tiled_product judge a product of any height.
 *
 * Rounding to 16 bits would hide nearly every change in the order of a sum. So the matrix's two
 * halves along K are equal, and in every other row of inputs they are large and opposite. Such a
 * row's exact product is zero, and what comes out is the rounding errors alone. */
#include "kernels/cuda/gemm/cublas_check.cuh"

#include <algorithm>
#include <chrono>

#include "kernels/cuda/gemm/portable.cuh"
#include "kernels/cuda/ptx/numbers.cuh"
#include "kernels/random.h"

extern "C" {
#include "base/log.h"
}

/* Odd, so that each row falls on every place in a tile. */
constexpr int PERIOD = 7;
/* Lifts the rounding errors into FP16's normal range. Other rows' sums are near sqrt(K) / 3. */
constexpr float CANCELLING_GAIN = 256;
constexpr int N_THREADS = 256;
constexpr int BLOCK_COLUMNS = 8 * N_THREADS;
constexpr size_t ARRAY_ALIGNMENT = 256;

enum class role {
    MATRIX,
    INPUTS,
    OUTPUTS
};

struct extent {
    int n_rows;
    int n_columns;
    int stride;

    launch_shape blocks() const {
        return {dim3(n_rows, divide_up(n_columns, BLOCK_COLUMNS)), N_THREADS};
    }
};

template <class Body> static DEVICE void for_own_columns(const extent &size, Body body) {
    const int end = min(size.n_columns, (int)(blockIdx.y + 1) * BLOCK_COLUMNS);
#pragma unroll 4
    for (int column = blockIdx.y * BLOCK_COLUMNS + threadIdx.x; column < end; column += N_THREADS) {
        body(column);
    }
}

template <class T> static __global__ void fill_kernel(T *array, extent size, role kind) {
    take_turn();
    const unsigned row = kind == role::MATRIX ? blockIdx.x : blockIdx.x % PERIOD;
    const bool cancels = kind == role::INPUTS && row % 2 == 0;
    const bool repeats = kind == role::MATRIX || cancels;
    const uint32_t key = random_mix32(4 * row + (unsigned)kind + 1);
    const int half = size.n_columns / 2;
    for_own_columns(size, [&](int column) {
        bool is_copy = repeats && column >= half;
        float value = (float)(int32_t)random_mix32(key + column - (is_copy ? half : 0)) * 0x1p-31F;
        float gain = !cancels ? 1 : is_copy ? -CANCELLING_GAIN : CANCELLING_GAIN;
        array[(size_t)blockIdx.x * size.stride + column] = (T)(value * gain);
    });
}

/* Anything that is not finite differs. */
template <class T>
static __global__ void compare_kernel(const T *got, const T *wanted, extent size, int *bad_rows) {
    take_turn();
    bool differs = false;
    for_own_columns(size, [&](int column) {
        float value = (float)got[(size_t)blockIdx.x * size.stride + column];
        differs |= value != (float)wanted[(size_t)(blockIdx.x % PERIOD) * size.stride + column];
        differs |= !isfinite(value);
    });
    if (__syncthreads_or(differs) && threadIdx.x == 0) {
        *bad_rows = size.n_rows;
    }
}

/* Offsets in the scratch memory, which starts with an int for each shape: a row count at which it
 * differs, or 0. */
struct places {
    size_t matrix;
    size_t in;
    size_t out;
    size_t wanted;
    size_t end = 0;

    places(const product_shape &shape, size_t n_shapes) {
        auto take = [&](size_t n_rows, size_t row_bytes) {
            size_t start = end;
            end += round_up(round_up<size_t>(n_rows, ROW_ALIGNMENT) * row_bytes, ARRAY_ALIGNMENT);
            return start;
        };
        take(n_shapes, sizeof(int));
        matrix = take(shape.n_outputs, shape.n_inputs * sizeof(uint16_t));
        in = take(shape.max_rows, shape.n_inputs * sizeof(uint16_t));
        out = take(shape.max_rows, shape.stride * dtype_bytes(shape.out_type));
        wanted = take(PERIOD, shape.stride * dtype_bytes(shape.out_type));
    }
};

size_t product_check_bytes(const std::vector<product_shape> &shapes) {
    size_t n_bytes = ARRAY_ALIGNMENT;
    for (const product_shape &shape : shapes) {
        n_bytes = std::max(n_bytes, places(shape, shapes.size()).end);
    }
    return n_bytes;
}

struct trial {
    product_shape shape;
    std::vector<int> row_counts; /* one for each algorithm */
    const char *refusal = nullptr;
};

struct checker {
    struct products *products;
    queue &q;
    enum dtype type;
    char *scratch;
    size_t n_shapes;
};

template <class T> static void fill(queue &q, void *array, extent size, role kind) {
    launch(q, fill_kernel<T>, size.blocks(), (T *)array, size, kind);
}

template <class T, class Out> static void enqueue_trial(const checker &c, trial &t, int *bad_rows) {
    const product_shape &s = t.shape;
    const places at(s, c.n_shapes);
    char *matrix = c.scratch + at.matrix;
    char *in = c.scratch + at.in;
    Out *out = (Out *)(c.scratch + at.out);
    Out *wanted = (Out *)(c.scratch + at.wanted);
    fill<T>(c.q, matrix, {round_up<int>(s.n_outputs, ROW_ALIGNMENT), s.n_inputs, s.n_inputs},
            role::MATRIX);
    fill<T>(c.q, in, {round_up<int>(s.max_rows, ROW_ALIGNMENT), s.n_inputs, s.n_inputs},
            role::INPUTS);
    for (int adds = 0; adds <= (int)s.may_add; adds++) {
        auto prepare = [&](int n_rows, Out *to) {
            fill<Out>(c.q, to, {n_rows, s.n_outputs, s.stride}, role::OUTPUTS);
            product_output output = {to, s.out_type, s.stride, adds == 1};
            return product_problem{n_rows, s.n_outputs, s.n_inputs, matrix, in, output};
        };
        tiled_product(c.q, c.type, prepare(PERIOD, wanted));
        for (int n_rows : t.row_counts) {
            t.refusal = products_try(c.products, c.q, prepare(n_rows, out));
            if (t.refusal != nullptr) {
                return;
            }
            extent size = {n_rows, s.n_outputs, s.stride};
            launch(c.q, compare_kernel<Out>, size.blocks(), out, wanted, size, bad_rows);
        }
    }
}

/* Returns for each trial a row count at which it differs, or 0. */
static std::vector<int> run_trials(const checker &c, std::vector<trial> &trials) {
    std::vector<int> bad_rows(trials.size());
    const size_t n_bytes = bad_rows.size() * sizeof(int);
    c.q.check(cudaMemsetAsync(c.scratch, 0, n_bytes, c.q.stream));
    for (size_t i = 0; i < trials.size(); i++) {
        with_16_bit_type(c.type, [&](auto element) {
            using T = decltype(element);
            (trials[i].shape.out_type == DTYPE_F32
                 ? enqueue_trial<T, float>
                 : enqueue_trial<T, T>)(c, trials[i], (int *)c.scratch + i);
        });
    }
    c.q.check(
        cudaMemcpyAsync(bad_rows.data(), c.scratch, n_bytes, cudaMemcpyDeviceToHost, c.q.stream));
    c.q.check(cudaStreamSynchronize(c.q.stream));
    return bad_rows;
}

static void take_over(products *products, const trial &t, int bad_rows) {
    const product_shape &s = t.shape;
    if (t.refusal != nullptr) {
        log_warning("cuBLASLt refuses the %s product, %d by %d (%s); our own slower kernel takes "
                    "all its row counts",
                    s.name, s.n_outputs, s.n_inputs, t.refusal);
    } else {
        log_warning("cuBLASLt gives other bits for the %s product, %d by %d, at %d rows; our own "
                    "slower kernel takes all its row counts",
                    s.name, s.n_outputs, s.n_inputs, bad_rows);
    }
    products_take_over(products, s);
}

bool product_check(products *products, queue q, enum dtype type,
                   const std::vector<product_shape> &shapes, struct error *error) {
    using clock = std::chrono::steady_clock;
    using milliseconds = std::chrono::duration<double, std::milli>;
    if (shapes.empty()) {
        return true;
    }
    const auto start = clock::now();
    std::vector<trial> trials;
    size_t n_algorithms = 0;
    for (const product_shape &shape : shapes) {
        trials.push_back({shape, products_choose(products, shape)});
        n_algorithms += trials.back().row_counts.size();
    }
    const auto chosen = clock::now();
    checker c = {products, q, type, nullptr, shapes.size()};
    std::vector<int> bad_rows;
    q.check(cudaMalloc(&c.scratch, product_check_bytes(shapes)));
    if (q.failure == nullptr) {
        bad_rows = run_trials(c, trials);
        q.check(cudaFree(c.scratch));
    }
    if (q.failure != nullptr) {
        return error_set(error, "checking cuBLASLt's products: %s", q.failure);
    }
    for (size_t i = 0; i < trials.size(); i++) {
        if (trials[i].refusal != nullptr || bad_rows[i] != 0) {
            take_over(products, trials[i], bad_rows[i]);
        }
    }
    log_info("checked %zu cuBLASLt algorithms for %zu products: %.0f ms to choose, %.0f ms to run",
             n_algorithms, shapes.size(), milliseconds(chosen - start).count(),
             milliseconds(clock::now() - chosen).count());
    return true;
}
