/* The merge of a head's parts, by the decode kernel's last block to finish one. */
#ifndef GANNET_KERNELS_CUDA_ATTENTION_DECODE_MERGE_CUH
#define GANNET_KERNELS_CUDA_ATTENTION_DECODE_MERGE_CUH

#include "kernels/cuda/attention/decode_pipeline.cuh"

/* True if this block stored the last of its heads' parts. It may then read them all. */
template <class Shape> static DEVICE bool arrive(const attention_problem &p, const decode_work &w) {
    __shared__ bool is_last;
    const int first = w.span_index * p.heads.n_query + w.first_head;
    named_barrier_sync(CONSUMERS, CONSUMER_THREADS);
    if (threadIdx.x == 0) {
        const int n_others = w.last_part - max(w.first_part, w.n_shared);
        int n_before;
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(n_before)
                     : "l"(p.plan.arrivals + first + w.first_slice), "r"(n_others)
                     : "memory");
        is_last = n_before == n_others;
    }
    named_barrier_sync(CONSUMERS, CONSUMER_THREADS);
    if (!is_last || w.n_shared == 0) {
        return is_last;
    }
    /* All of the prefill kernel's blocks have started, and none waits for this kernel. */
    if ((int)threadIdx.x < w.n_heads) {
        int32_t *arrivals = p.plan.shared_arrivals + first + threadIdx.x;
        int count;
        do {
            asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                         : "=r"(count)
                         : "l"(arrivals)
                         : "memory");
        } while (count < w.n_shared * Shape::SLICES);
        *arrivals = 0;
    }
    named_barrier_sync(CONSUMERS, CONSUMER_THREADS);
    return true;
}

constexpr int MERGED_COLUMNS = 8;

/* Consecutive parts of one thread's columns. Past the end, the last comes again as one that is
 * wholly masked. */
struct part_batch {
    static constexpr int N = 6;
    float2 norms[N];
    float4 values[N][2];

    DEVICE void fetch(const float2 *all_norms, const float *all_values, int size, int first,
                      int n_parts) {
#pragma unroll
        for (int i = 0; i < N; i++) {
            const int part = min(first + i, n_parts - 1);
            const float4 *from = (const float4 *)(all_values + part * size);
            norms[i] = __ldcg(all_norms + part);
            values[i][0] = __ldcg(from);
            values[i][1] = __ldcg(from + 1);
        }
    }

    DEVICE void merge_into(row_state &total, floats<MERGED_COLUMNS> &sums, int n_left) const {
#pragma unroll
        for (int i = 0; i < N && (i % 3 != 0 || i < n_left); i++) {
            const merge_factors factors =
                merge_segment(total, {i < n_left ? norms[i].x : -INFINITY, norms[i].y});
#pragma unroll
            for (int j = 0; j < MERGED_COLUMNS; j++) {
                sums.at[j] = factors.apply(sums.at[j], (&values[i][j / 4].x)[j % 4]);
            }
        }
    }
};

/* One thread merges its columns of one head, each batch while the next is on its way. */
template <class T>
static DEVICE void merge_columns(const attention_problem &p, const decode_work &w, int head,
                                 int column) {
    const int size = p.heads.size;
    const int n_parts = w.last_part - w.first_part + 1;
    const size_t first = first_partial(p, w.span_index, head) + w.first_part;
    const size_t start = ((size_t)w.row * p.heads.n_query + head) * size + column;
    auto fetch = [&](part_batch &batch, int part) {
        if (part < n_parts) {
            batch.fetch(p.plan.partial_norms + first, p.plan.partial_values + first * size + column,
                        size, part, n_parts);
        }
    };
    part_batch batches[2] = {};
    fetch(batches[0], 0);
    const auto gates = fetch_gates<T, MERGED_COLUMNS>(p, start);
    row_state total;
    floats<MERGED_COLUMNS> sums = {};
#pragma unroll 1
    for (int part = 0; part < n_parts; part += 2 * part_batch::N) {
        fetch(batches[1], part + part_batch::N);
        batches[0].merge_into(total, sums, n_parts - part);
        fetch(batches[0], part + 2 * part_batch::N);
        batches[1].merge_into(total, sums, n_parts - part - part_batch::N);
    }
    store_output(p, start, sums, output_factor(p, total, head), gates);
}

template <class T, class Shape>
static DEVICE void merge_parts(const attention_problem &p, const decode_work &w) {
    constexpr int HEAD_THREADS = Shape::VALUE_SLICES * Shape::D / MERGED_COLUMNS;
    const int column = w.first_slice * Shape::D + threadIdx.x % HEAD_THREADS * MERGED_COLUMNS;
#pragma unroll 1
    for (int head = threadIdx.x / HEAD_THREADS; head < w.n_heads && column < p.heads.size;
         head += CONSUMER_THREADS / HEAD_THREADS) {
        merge_columns<T>(p, w, w.first_head + head, column);
    }
}

#endif
