/* Softmax along the last axis, bound by memory bandwidth.
 *
 * A row is read once and written once if it fits on chip: in the registers of part of a warp, of a
 * block or of a Hopper cluster, or in their shared memory. A longer row is read twice, the second
 * time backwards, so that it meets what L2 still holds of the first. */
#include "kernels/cuda/library/softmax_row.cuh"
#include "kernels/cuda/ptx/mma.cuh"

constexpr int SHORT_THREADS = 128;
constexpr int MAX_THREADS = 512;
constexpr int MAX_CLUSTER_BLOCKS = 16;
constexpr int MAX_TEAM_WARPS = MAX_CLUSTER_BLOCKS * MAX_THREADS / WARP_LANES;

static DEVICE normalizer merge_team(normalizer own) {
    __shared__ normalizer slots[MAX_TEAM_WARPS];
    cluster::await_all();
    return cluster_reduce(own, normalizer::empty(), slots, normalizer::merge);
}

template <int N> static DEVICE void take_max(float &maximum, const floats<N> &values) {
#pragma unroll
    for (int i = 0; i < N; i++) {
        maximum = fmaxf(maximum, values.at[i]);
    }
}

/* Sums exp(value - shift), and keeps that in the value's place unless logs are wanted. */
template <bool IS_LOG, int N>
static DEVICE void take_exp(float &sum, floats<N> &values, float shift) {
#pragma unroll
    for (int i = 0; i < N; i++) {
        float weight = fast_exp(values.at[i] - shift);
        sum += weight;
        values.at[i] = IS_LOG ? values.at[i] - shift : weight;
    }
}

template <int N> static DEVICE floats<N> affine(floats<N> values, float factor, float offset) {
#pragma unroll
    for (int i = 0; i < N; i++) {
        values.at[i] = fmaf(values.at[i], factor, offset);
    }
    return values;
}

/* One thread's share of a row, in registers. */
template <class T, int N_VALUES, bool IS_GENERAL, bool HAS_SINGLES> struct held_values {
    static constexpr int N = N_VALUES / VECTOR<T>;
    const softmax_row<T, IS_GENERAL> &row;
    int thread;
    int n_threads;
    vector_floats<T> vectors[N];
    floats<2> singles;

    /* Returns their maximum. */
    DEVICE float load() {
        singles = HAS_SINGLES ? row.load_singles(thread) : floats<2>{-INFINITY, -INFINITY};
        /* A mask is read again for the next head, so x gives way to it. */
        row.template load<IS_GENERAL ? reuse::NEVER : reuse::NORMAL>(vectors, thread, n_threads);
        float maximum = -INFINITY;
        each([&](auto &values) { take_max(maximum, values); });
        return maximum;
    }

    template <class Visit> DEVICE void each(Visit visit) {
        if (HAS_SINGLES) {
            visit(singles);
        }
#pragma unroll
        for (auto &values : vectors) {
            visit(values);
        }
    }

    DEVICE float sum_exp(float shift, bool is_log) {
        float sum = 0.0F;
        if (is_log) {
            each([&](auto &values) { take_exp<true>(sum, values, shift); });
        } else {
            each([&](auto &values) { take_exp<false>(sum, values, shift); });
        }
        return sum;
    }

    DEVICE void store(float factor, float offset, bool is_log) const {
#pragma unroll
        for (int j = 0; j < N; j++) {
            row.store(affine(vectors[j], factor, offset), thread + j * n_threads);
        }
        if (HAS_SINGLES) {
            row.store_singles(affine(singles, factor, offset), is_log ? -INFINITY : 0.0F, thread);
        }
    }
};

/* A row belongs to LANES lanes. The shortest are bound by the instructions around their values. */
template <class T, int LANES, int N_VALUES, bool IS_GENERAL, bool HAS_SINGLES = true>
static __global__ void __launch_bounds__(SHORT_THREADS)
    short_kernel(const __grid_constant__ gannet_softmax_args a, unsigned n_rows) {
    take_turn();
    const softmax_row<T, IS_GENERAL> row(
        a, n_rows, blockIdx.x * (SHORT_THREADS / LANES) + threadIdx.x / LANES);
    held_values<T, N_VALUES, IS_GENERAL, HAS_SINGLES> own = {
        row, (int)(threadIdx.x % LANES), LANES, {}, {}};
    const float maximum = lanes_max(own.load(), LANES);
    const normalizer all = {maximum,
                            lanes_sum(own.sum_exp(finite_shift(maximum), a.is_log), LANES)};
    own.store(a.is_log ? 1.0F : all.inverse_sum(), a.is_log ? -all.log_sum() : 0.0F, a.is_log);
}

/* A cluster owns a row. Each thread takes exp against its own maximum, so one reduction and one exp
 * an element are enough. */
template <class T, int N_VALUES, bool IS_GENERAL>
static __global__ void __launch_bounds__(MAX_THREADS)
    resident_kernel(const __grid_constant__ gannet_softmax_args a, unsigned n_rows) {
    cluster::announce();
    take_turn();
    const softmax_row<T, IS_GENERAL> row(a, n_rows, cluster::index());
    held_values<T, N_VALUES, IS_GENERAL, true> own = {
        row,
        (int)(cluster::rank() * blockDim.x + threadIdx.x),
        (int)(cluster::n_blocks() * blockDim.x),
        {},
        {}};
    const float maximum = own.load();
    const normalizer all = merge_team({maximum, own.sum_exp(finite_shift(maximum), a.is_log)});
    const float gap = maximum - finite_shift(all.max);
    own.store(a.is_log ? 1.0F : fast_exp(gap) * all.inverse_sum(),
              a.is_log ? gap - all.log_sum() : 0.0F, a.is_log);
}

/* Where two_pass_kernel reads its vectors. Shared memory holds values unwidened and needs few
 * registers, so more blocks have loads on their way while one waits for its cluster. */
enum class source {
    SHARED,
    GLOBAL,
    GLOBAL_GENERAL
};

constexpr int PASS_VECTORS = 2;

/* A cluster owns a row, and uses the online normalizer. Its threads meet once, between the passes.
 */
template <class T, source SOURCE>
static __global__ void __launch_bounds__(MAX_THREADS, SOURCE == source::SHARED ? 3 : 2)
    two_pass_kernel(const __grid_constant__ gannet_softmax_args a, unsigned n_rows) {
    constexpr int N = SOURCE == source::GLOBAL ? 2 * PASS_VECTORS : PASS_VECTORS;
    extern __shared__ uint4 stage[];
    vector_bits<T> *own_stage = (vector_bits<T> *)stage + threadIdx.x;
    const int n_threads = cluster::n_blocks() * blockDim.x;
    const int thread = cluster::rank() * blockDim.x + threadIdx.x;
    cluster::announce();
    take_turn();
    const softmax_row<T, SOURCE == source::GLOBAL_GENERAL> row(a, n_rows, cluster::index());
    if (SOURCE == source::SHARED) {
        for (int j = 0, at = thread; at < row.n_valid_vectors; j++, at += n_threads) {
            copy_chunk(shared_address(own_stage + j * blockDim.x),
                       row.x + row.lead + at * VECTOR<T>, true);
        }
        copies_commit();
    }
    const floats<2> singles = row.load_singles(thread);
    copies_wait<0>();

    vector_floats<T> values[N];
    auto load = [&](auto hint, int round) {
        int first = round * N * n_threads + thread;
        if constexpr (SOURCE == source::SHARED) {
            vector_bits<T> bits[N] = {};
#pragma unroll
            for (int j = 0; j < N; j++) {
                if (first + j * n_threads < row.n_valid_vectors) {
                    bits[j] = own_stage[(round * N + j) * blockDim.x];
                }
            }
            row.apply_masks(values, bits, first, n_threads);
        } else {
            row.template load<hint>(values, first, n_threads);
        }
    };
    normalizer own = normalizer::empty();
    for (int round = 0; round * N * n_threads + thread < row.n_valid_vectors; round++) {
        load(std::integral_constant<reuse, reuse::SOON>{}, round);
        floats<N * VECTOR<T>> all;
        memcpy(&all, values, sizeof all);
        own.add(all);
    }
    own.add(singles);
    const softmax_output output(merge_team(own), a.is_log);

    for (int round = (row.n_vectors - 1) / (N * n_threads); round >= 0; round--) {
        load(std::integral_constant<reuse, reuse::NEVER>{}, round);
#pragma unroll
        for (int j = 0; j < N; j++) {
            row.store(output.of(values[j]), (round * N + j) * n_threads + thread);
        }
    }
    row.store_singles(output.of(singles), a.is_log ? -INFINITY : 0.0F, thread);
}

/* A row of at most WARP_LANES * 32 values belongs to a run of lanes. */
template <class T, bool IS_GENERAL>
static void launch_short(queue &q, const gannet_softmax_args &a, unsigned n_rows, int n_values) {
    int lanes = 8; /* enough for the single elements */
    while (lanes < WARP_LANES && lanes * 16 < n_values) {
        lanes *= 2;
    }
    /* In the shortest rows, looking for single elements is a good part of the work. */
    const bool is_whole = !IS_GENERAL && n_values == a.length && a.valid_lengths == nullptr &&
                          !a.is_causal && (uintptr_t)a.out % VECTOR_BYTES == 0;
    auto at_lanes = [&](auto count) {
        constexpr int LANES = decltype(count)::value;
        return is_whole ? short_kernel<T, LANES, 16, false, false>
                        : short_kernel<T, LANES, 16, IS_GENERAL>;
    };
    launch(q,
           n_values > lanes * 16 ? short_kernel<T, WARP_LANES, 32, IS_GENERAL>
           : lanes == 8          ? at_lanes(std::integral_constant<int, 8>{})
           : lanes == 16         ? at_lanes(std::integral_constant<int, 16>{})
                                 : at_lanes(std::integral_constant<int, WARP_LANES>{}),
           {dim3(divide_up<unsigned>(n_rows, SHORT_THREADS / lanes)), SHORT_THREADS}, a, n_rows);
}

/* Enough blocks to hold the row, and more if there are too few rows to fill the GPU. */
static int count_team_blocks(const gpu_info &gpu, unsigned n_rows, int n_values, int block_values) {
    constexpr int LEAST_BLOCK_VALUES = 4096;
    /* Only a GPU near full size is sure to have that many SMs in one cluster. */
    const int max_blocks = gpu.n_sms >= 128 ? MAX_CLUSTER_BLOCKS : MAX_CLUSTER_BLOCKS / 2;
    int n_blocks = 1;
    while (gpu.runs_hopper_code && n_blocks < max_blocks) {
        bool is_sparse = n_rows < (unsigned)gpu.n_sms / n_blocks;
        if (n_values <= n_blocks * (is_sparse ? LEAST_BLOCK_VALUES : block_values)) {
            break;
        }
        n_blocks *= 2;
    }
    return n_blocks;
}

template <class T, bool IS_GENERAL>
static void launch_rows(queue &q, const gannet_softmax_args &a) {
    constexpr int BLOCK_VALUES = 8192;
    constexpr int STAGED_BYTES = 64 * 1024;
    constexpr int STAGED_THREADS = 256;
    const unsigned n_rows = (unsigned)a.n_batches * a.n_heads * a.n_queries;
    const int n_values = a.length / VECTOR<T> * VECTOR<T>;
    if (n_values <= WARP_LANES * 32) {
        launch_short<T, IS_GENERAL>(q, a, n_rows, n_values);
        return;
    }
    const bool stages = !IS_GENERAL && n_values > BLOCK_VALUES;
    const int n_blocks = count_team_blocks(q.gpu, n_rows, n_values,
                                           stages ? STAGED_BYTES / sizeof(T) : BLOCK_VALUES);
    const int block_values = divide_up(n_values, n_blocks);
    launch_shape shape = {dim3(n_rows * n_blocks), MAX_THREADS, 0, n_blocks};
    if (stages && block_values * sizeof(T) <= STAGED_BYTES) {
        shape.n_threads = STAGED_THREADS;
        shape.shared_bytes = round_up(block_values, STAGED_THREADS * VECTOR<T>) * sizeof(T);
        launch(q, two_pass_kernel<T, source::SHARED>, shape, a, n_rows);
    } else if (block_values <= MAX_THREADS * 64) {
        int thread_values = block_values <= MAX_THREADS * 32 ? 32 : 64;
        shape.n_threads = round_up(divide_up(block_values, thread_values), WARP_LANES);
        launch(q,
               thread_values == 32 ? resident_kernel<T, 32, IS_GENERAL>
                                   : resident_kernel<T, 64, IS_GENERAL>,
               shape, a, n_rows);
    } else {
        launch(q, two_pass_kernel < T, IS_GENERAL ? source::GLOBAL_GENERAL : source::GLOBAL >,
               shape, a, n_rows);
    }
}

void softmax_rows(queue &q, const gannet_softmax_args &args) {
    bool is_general = args.additive_mask != nullptr || args.bit_mask != nullptr ||
                      ((uintptr_t)args.x ^ (uintptr_t)args.out) % VECTOR_BYTES != 0;
    with_softmax_type(args.type, [&](auto element) {
        using T = decltype(element);
        (is_general ? launch_rows<T, true> : launch_rows<T, false>)(q, args);
    });
}
