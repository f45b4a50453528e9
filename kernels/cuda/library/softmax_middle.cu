/* Softmax along the middle axis of [outer, length, inner]. A cluster owns a tile of neighbouring
 * inner columns, so that a warp's accesses coalesce, and shares its length out. It reads the tile
 * twice, the second time backwards and mostly from cache. Bound by memory bandwidth. */
#include "kernels/cuda/library/softmax_row.cuh"

constexpr int N_THREADS = 256;
constexpr int IN_FLIGHT = 4;

/* A thread has V columns: a whole vector, or one where the sizes or the alignment forbid that. */
template <reuse REUSE, int V, class T>
static DEVICE void load_lines(floats<V> (&values)[IN_FLIGHT], const T *column,
                              const gannet_softmax_middle_args &a, int length, int first,
                              int stride) {
#pragma unroll
    for (int j = 0, line = first; j < IN_FLIGHT; j++, line += stride) {
        const T *from = column + (size_t)line * a.inner;
        if constexpr (V == 1) {
            values[j].at[0] = line < length ? (float)*from : 0.0F;
        } else {
            values[j] = widen(line < length ? load_aligned<REUSE>(from) : vector_bits<T>{});
        }
    }
#pragma unroll
    for (int j = 0, line = first; j < IN_FLIGHT; j++, line += stride) {
#pragma unroll
        for (int i = 0; i < V; i++) {
            values[j].at[i] = fmaf(values[j].at[i], a.scale, line < length ? 0.0F : -INFINITY);
        }
    }
}

/* Merges each column's normalizers over the cluster's threads, which stand n_across to a line. */
template <int V> static DEVICE void merge_columns(normalizer (&own)[V], int n_across) {
    __shared__ normalizer parts[V][N_THREADS];
    const int across = threadIdx.x % n_across;
    for (int n_left = N_THREADS;; n_left /= 2) {
#pragma unroll
        for (int i = 0; i < V; i++) {
            if ((int)threadIdx.x < n_left) {
                parts[i][threadIdx.x] = own[i];
            }
        }
        if (n_left == n_across) {
            break;
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < V; i++) {
            if ((int)threadIdx.x < n_left / 2) {
                own[i] = normalizer::merge(own[i], parts[i][threadIdx.x + n_left / 2]);
            }
        }
    }
    cluster::sync();
#pragma unroll
    for (int i = 0; i < V; i++) {
        own[i] = *cluster::in_block(&parts[i][across], 0);
    }
    for (int rank = 1; rank < cluster::n_blocks(); rank++) {
#pragma unroll
        for (int i = 0; i < V; i++) {
            own[i] = normalizer::merge(own[i], *cluster::in_block(&parts[i][across], rank));
        }
    }
}

template <class T, int V>
static __global__ void __launch_bounds__(N_THREADS, 3)
    middle_kernel(const __grid_constant__ gannet_softmax_middle_args a, int n_across,
                  unsigned n_tiles) {
    take_turn();
    const int n_down = N_THREADS / n_across * cluster::n_blocks();
    const int down = (cluster::rank() * N_THREADS + threadIdx.x) / n_across;
    const int column = (cluster::index() % n_tiles * n_across + threadIdx.x % n_across) * V;
    const int length = column < a.inner ? a.length : 0;
    const size_t start = (size_t)(cluster::index() / n_tiles) * a.length * a.inner + column;
    const int stride = IN_FLIGHT * n_down;

    floats<V> values[IN_FLIGHT];
    normalizer columns[V];
#pragma unroll
    for (int i = 0; i < V; i++) {
        columns[i] = normalizer::empty();
    }
    int first = down;
    for (; first < length; first += stride) {
        load_lines<reuse::NORMAL>(values, (const T *)a.x + start, a, length, first, n_down);
#pragma unroll
        for (int i = 0; i < V; i++) {
            columns[i].add(floats<IN_FLIGHT>{
                {values[0].at[i], values[1].at[i], values[2].at[i], values[3].at[i]}});
        }
    }
    merge_columns(columns, n_across);
    cluster::take_leave();
    softmax_output outputs[V];
#pragma unroll
    for (int i = 0; i < V; i++) {
        outputs[i] = softmax_output(columns[i], a.is_log);
    }
    for (first -= stride; first >= 0; first -= stride) {
        load_lines<reuse::NEVER>(values, (const T *)a.x + start, a, length, first, n_down);
#pragma unroll
        for (int j = 0, line = first; j < IN_FLIGHT && line < length; j++, line += n_down) {
            T *to = (T *)a.out + start + (size_t)line * a.inner;
#pragma unroll
            for (int i = 0; i < V; i++) {
                values[j].at[i] = outputs[i].of(values[j].at[i]);
            }
            if constexpr (V == 1) {
                *to = (T)values[j].at[0];
            } else {
                store_floats(to, values[j]);
            }
        }
    }
    cluster::await_all();
}

template <class T, int V> static void launch_middle(queue &q, const gannet_softmax_middle_args &a) {
    constexpr int LINE_BYTES = 128;
    constexpr int MAX_CLUSTER_BLOCKS = 8;
    constexpr int THREAD_LINES = 16;
    /* A tile narrows, down to a cache line, until a thread has few enough lines for them to stay in
     * cache between the passes; after that it grows into a cluster. */
    const int n_vectors = a.inner / V;
    const int least_across = V > 1 ? LINE_BYTES / VECTOR_BYTES : WARP_LANES;
    int n_across = N_THREADS;
    while (n_across / 2 >= n_vectors ||
           (n_across > least_across && a.length > N_THREADS / n_across * THREAD_LINES)) {
        n_across /= 2;
    }
    int n_blocks = 1;
    while (q.gpu.runs_hopper_code && n_blocks < MAX_CLUSTER_BLOCKS &&
           a.length > n_blocks * N_THREADS / n_across * THREAD_LINES) {
        n_blocks *= 2;
    }
    unsigned n_tiles = divide_up(n_vectors, n_across);
    launch(q, middle_kernel<T, V>, {dim3(a.outer * n_tiles * n_blocks), N_THREADS, 0, n_blocks}, a,
           n_across, n_tiles);
}

void softmax_middle(queue &q, const gannet_softmax_middle_args &args) {
    with_softmax_type(args.type, [&](auto element) {
        using T = decltype(element);
        bool is_aligned = args.inner % VECTOR<T> == 0 &&
                          ((uintptr_t)args.x | (uintptr_t)args.out) % VECTOR_BYTES == 0;
        (is_aligned ? launch_middle<T, VECTOR<T>> : launch_middle<T, 1>)(q, args);
    });
}
