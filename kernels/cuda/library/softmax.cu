/* Softmax along the last axis, bound by memory bandwidth.
 *
 * A row is read once and written once if it fits on chip: in the registers of part of a warp, of a
 * block or of a Hopper cluster, and beyond those in shared memory. A longer row is read twice, the
 * second time backwards, so that it meets what L2 still holds of the first. */
#include <algorithm>

#include "kernels/cuda/library/softmax_row.cuh"
#include "kernels/cuda/ptx/barriers.cuh"
#include "kernels/cuda/ptx/tma.cuh"

constexpr int SHORT_THREADS = 128;
constexpr int MAX_THREADS = 512;
constexpr int THREAD_VALUES = 32;
constexpr int MAX_CLUSTER_BLOCKS = 16;
constexpr int MAX_TEAM_WARPS = MAX_CLUSTER_BLOCKS * MAX_THREADS / WARP_LANES;

/* The threads that own a row, and meet once. A cluster's warps send one another their normalizers
 * under an mbarrier, since the cluster's own barrier would also wait for a fence. */
struct team {
    struct mailbox {
        float4 slots[MAX_TEAM_WARPS];
        uint64_t barrier;
    };

    mailbox &own_mailbox;
    const int n_threads = cluster::n_blocks() * blockDim.x;
    const int thread = cluster::rank() * blockDim.x + threadIdx.x;

    DEVICE explicit team(mailbox &shared) : own_mailbox(shared) {
#if HOPPER_CODE
        if (cluster::n_blocks() > 1 && threadIdx.x == 0) {
            barrier_init(shared_address(&shared.barrier), 1);
            publish_barriers();
        }
        __syncwarp();
        cluster::announce();
#endif
    }

    DEVICE normalizer merge(normalizer value) const {
        float4 *slots = own_mailbox.slots;
#if HOPPER_CODE
        if (cluster::n_blocks() > 1) {
            const int lane = threadIdx.x % WARP_LANES;
            const uint32_t barrier = shared_address(&own_mailbox.barrier);
            value = lanes_reduce(value, WARP_LANES, normalizer::merge);
            cluster::await_all();
            if (threadIdx.x == 0) {
                barrier_expect(barrier, n_threads / WARP_LANES * sizeof(float4));
            }
            if (lane < cluster::n_blocks()) {
                send_to_block(shared_address(slots + thread / WARP_LANES), {value.max, value.sum},
                              barrier, lane);
            }
            barrier_wait(barrier, 0);
            value = normalizer::empty();
            for (int i = lane; i < n_threads / WARP_LANES; i += WARP_LANES) {
                value = normalizer::merge(value, {slots[i].x, slots[i].y});
            }
            return lanes_reduce(value, WARP_LANES, normalizer::merge);
        }
#endif
        return cluster_reduce(value, normalizer::empty(), (normalizer *)slots, normalizer::merge);
    }
};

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

    /* For values that sum_exp took against this thread's own maximum. */
    DEVICE void store(const softmax_output &output, float maximum) const {
        const float gap = maximum - output.shift;
        store(output.is_log ? 1.0F : fast_exp(gap) * output.scale,
              output.is_log ? gap - output.scale : 0.0F, output.is_log);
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

/* A block owns a row. Each thread takes exp against its own maximum, so one reduction and one exp
 * an element are enough. */
template <class T, bool IS_GENERAL>
static __global__ void __launch_bounds__(MAX_THREADS)
    block_kernel(const __grid_constant__ gannet_softmax_args a, unsigned n_rows) {
    __shared__ normalizer slots[MAX_THREADS / WARP_LANES];
    take_turn();
    const softmax_row<T, IS_GENERAL> row(a, n_rows, blockIdx.x);
    held_values<T, THREAD_VALUES, IS_GENERAL, true> own = {
        row, (int)threadIdx.x, (int)blockDim.x, {}, {}};
    const float maximum = own.load();
    const normalizer part = {maximum, own.sum_exp(finite_shift(maximum), a.is_log)};
    own.store({cluster_reduce(part, normalizer::empty(), slots, normalizer::merge), (bool)a.is_log},
              maximum);
}

/* A team's blocks load, meet and store in step, and would leave memory idle between. So each
 * brings its share of a later row into L2. */
template <class T, bool IS_GENERAL>
static DEVICE void prefetch_row([[maybe_unused]] const gannet_softmax_args &a,
                                [[maybe_unused]] unsigned n_rows, [[maybe_unused]] int rows_ahead) {
#if HOPPER_CODE
    if (threadIdx.x != 0) {
        return;
    }
    const softmax_row<T, IS_GENERAL> row(a, n_rows, cluster::index() + rows_ahead);
    const int share = divide_up(row.n_valid_vectors, cluster::n_blocks());
    const int first = cluster::rank() * share;
    /* The last is left out, as an array that is not aligned is rounded up. */
    const int n_vectors = min(share, row.n_valid_vectors - 1 - first);
    for (const T *from : {row.x, row.additive}) {
        if (from != nullptr && n_vectors > 0) {
            const uintptr_t start = round_up<uintptr_t>((uintptr_t)(from + row.lead), VECTOR_BYTES);
            tma_prefetch_bytes((const uint4 *)start + first, n_vectors * VECTOR_BYTES);
        }
    }
#endif
}

/* A team owns a row, and treats what its registers hold as a block would. Without IS_GENERAL the
 * rest is staged in shared memory, unwidened, and takes a second exp. */
template <class T, int N_VALUES, bool IS_GENERAL>
static __global__ void __maxnreg__(IS_GENERAL ? 128 : N_VALUES + 32)
    team_kernel(const __grid_constant__ gannet_softmax_args a, unsigned n_rows, int rows_ahead) {
    __shared__ team::mailbox mailbox;
    extern __shared__ uint4 stage[];
    const team all(mailbox);
    take_turn();
    const softmax_row<T, IS_GENERAL> row(a, n_rows, cluster::index());
    held_values<T, N_VALUES, IS_GENERAL, true> own = {row, all.thread, all.n_threads, {}, {}};
    auto each_staged = [&](int end, auto visit) {
        auto *place = (vector_bits<T> *)stage + threadIdx.x;
#pragma unroll 2
        for (int at = all.thread + own.N * all.n_threads; !IS_GENERAL && at < end;
             at += all.n_threads, place += blockDim.x) {
            visit(at, place);
        }
    };
    auto read_staged = [&](int at, const vector_bits<T> *place) {
        vector_floats<T> values[1];
        row.apply_masks(values, {at < row.n_valid_vectors ? *place : vector_bits<T>{}}, at, 0);
        return values[0];
    };
    each_staged(row.n_valid_vectors, [&](int at, auto *place) {
        copy_chunk(shared_address(place), row.x + row.lead + at * VECTOR<T>, true);
    });
    copies_commit();
    prefetch_row<T, IS_GENERAL>(a, n_rows, rows_ahead);
    const float maximum = own.load();
    normalizer part = {maximum, own.sum_exp(finite_shift(maximum), a.is_log)};
    copies_wait<0>();
    each_staged(row.n_valid_vectors,
                [&](int at, auto *place) { part.add(read_staged(at, place)); });

    const softmax_output output(all.merge(part), a.is_log);
    own.store(output, maximum);
    each_staged(row.n_vectors,
                [&](int at, auto *place) { row.store(output.of(read_staged(at, place)), at); });
}

/* A team owns a row, and uses the online normalizer. Its threads meet between the passes. */
template <class T, bool IS_GENERAL>
static __global__ void __launch_bounds__(MAX_THREADS, 2)
    two_pass_kernel(const __grid_constant__ gannet_softmax_args a, unsigned n_rows) {
    constexpr int N = IS_GENERAL ? 2 : 4;
    __shared__ team::mailbox mailbox;
    const team all(mailbox);
    take_turn();
    const softmax_row<T, IS_GENERAL> row(a, n_rows, cluster::index());
    const floats<2> singles = row.load_singles(all.thread);
    const int stride = N * all.n_threads;
    vector_floats<T> values[N];
    normalizer own = normalizer::empty();
    for (int first = all.thread; first < row.n_valid_vectors; first += stride) {
        row.template load<reuse::SOON>(values, first, all.n_threads);
        floats<N * VECTOR<T>> joined;
        memcpy(&joined, values, sizeof joined);
        own.add(joined);
    }
    own.add(singles);
    const softmax_output output(all.merge(own), a.is_log);

    for (int first = (row.n_vectors - 1) / stride * stride + all.thread; first >= 0;
         first -= stride) {
        row.template load<reuse::NEVER>(values, first, all.n_threads);
#pragma unroll
        for (int j = 0; j < N; j++) {
            row.store(output.of(values[j]), first + j * all.n_threads);
        }
    }
    row.store_singles(output.of(singles), a.is_log ? -INFINITY : 0.0F, all.thread);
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

struct team_shape {
    int thread_values;
    int n_held; /* in a block's registers */
};

/* Fewer values a thread end a row sooner, and more keep more rows on chip. In FP32, twice the usual
 * count and their masks would spill. */
template <class T> static team_shape choose_general_shape(int block_values, bool fills_gpu) {
    const bool doubles =
        block_values > MAX_THREADS * THREAD_VALUES || (fills_gpu && sizeof(T) < sizeof(float));
    return {doubles ? 2 * THREAD_VALUES : THREAD_VALUES, block_values};
}

/* Small blocks that stage most of their values fill an SM most evenly. */
template <class T> static team_shape choose_staging_shape(int block_values, bool fills_gpu) {
    constexpr int STAGING_THREADS = 256;
    constexpr int MOST_STAGED_BYTES = 48 * 1024;
    const int n_wanted = (fills_gpu ? STAGING_THREADS : MAX_THREADS) * THREAD_VALUES;
    return {THREAD_VALUES, std::max(std::min(n_wanted, block_values),
                                    block_values - MOST_STAGED_BYTES / (int)sizeof(T))};
}

template <class T, bool IS_GENERAL>
static void launch_rows(queue &q, const gannet_softmax_args &a) {
    constexpr int BLOCK_VALUES = 8192;
    constexpr int STAGING_BLOCK_BYTES = 64 * 1024;
    constexpr int PREFETCH_BYTES = 4 << 20;
    const unsigned n_rows = (unsigned)a.n_batches * a.n_heads * a.n_queries;
    const int n_values = a.length / VECTOR<T> * VECTOR<T>;
    if (n_values <= WARP_LANES * THREAD_VALUES) {
        launch_short<T, IS_GENERAL>(q, a, n_rows, n_values);
        return;
    }
    const int n_blocks = count_team_blocks(
        q.gpu, n_rows, n_values, IS_GENERAL ? BLOCK_VALUES : STAGING_BLOCK_BYTES / sizeof(T));
    const dim3 grid(n_rows * n_blocks);
    if (n_blocks == 1 && n_values <= BLOCK_VALUES) {
        launch(q, block_kernel<T, IS_GENERAL>,
               {grid, round_up(divide_up(n_values, THREAD_VALUES), WARP_LANES)}, a, n_rows);
        return;
    }
    const int block_values = divide_up(n_values, n_blocks);
    const auto [thread_values, n_held] =
        (IS_GENERAL ? choose_general_shape<T>
                    : choose_staging_shape<T>)(block_values, grid.x > (unsigned)q.gpu.n_sms);
    const int n_threads = round_up(divide_up(n_held, thread_values), WARP_LANES);
    if (n_threads > MAX_THREADS) {
        launch(q, two_pass_kernel<T, IS_GENERAL>, {grid, MAX_THREADS, 0, n_blocks}, a, n_rows);
        return;
    }
    const int n_staged = std::max(0, block_values - n_threads * thread_values);
    const int staged_bytes = round_up(n_staged, n_threads * VECTOR<T>) * sizeof(T);
    const int row_bytes = a.length * sizeof(T) * (a.additive_mask != nullptr ? 2 : 1);
    launch(q,
           thread_values == THREAD_VALUES ? team_kernel<T, THREAD_VALUES, IS_GENERAL>
                                          : team_kernel<T, 2 * THREAD_VALUES, true>,
           {grid, n_threads, staged_bytes, n_blocks}, a, n_rows,
           divide_up(PREFETCH_BYTES, row_bytes));
}

void softmax_rows(queue &q, const gannet_softmax_args &args) {
    bool is_general = args.additive_mask != nullptr || args.bit_mask != nullptr ||
                      ((uintptr_t)args.x ^ (uintptr_t)args.out) % VECTOR_BYTES != 0;
    with_softmax_type(args.type, [&](auto element) {
        using T = decltype(element);
        (is_general ? launch_rows<T, true> : launch_rows<T, false>)(q, args);
    });
}
