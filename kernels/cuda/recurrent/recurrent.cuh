/* Gated DeltaNet (kernels/recurrent.h) after its two GEMMs, in three kernels: the convolution, the
 * recurrence, and the gated norm. A token is one of the step's rows, or one that a run replays. */
#ifndef GANNET_KERNELS_CUDA_RECURRENT_RECURRENT_CUH
#define GANNET_KERNELS_CUDA_RECURRENT_RECURRENT_CUH

#include "kernels/cuda/rowwise/rows.cuh"
#include "kernels/cuda/runtime/arena.cuh"

constexpr int RECURRENT_SIZE = 128; /* of a key and of a value */
constexpr int CONVOLUTION_TAPS = 4;
constexpr int CONVOLUTION_HISTORY = CONVOLUTION_TAPS - 1;
constexpr int SHORT_RUN_ROWS = 1 + MAX_DRAFT_TOKENS;

/* Scratch memory, which all layers share. */
struct recurrent_scratch {
    void *projected;    /* [rows, channels and z] */
    void *raw_gates;    /* [rows, 2 * n_value_heads] */
    float *inputs;      /* [tokens, channels]: q and k normed, and v */
    float2 *gates;      /* [tokens, n_value_heads]: the decay, and sigmoid(b) */
    int first_replayed; /* among the tokens; each run has MAX_DRAFT_TOKENS from there on */
};

struct recurrent_problem {
    enum dtype type;
    recurrent_shape shape;
    bool is_grouped;
    struct batch batch;
    const void *convolution;
    const float *a_log;
    const float *dt_bias;
    norm_weights output_norm;
    state_layer states;
    recurrent_scratch scratch;
    int gates_stride;
    void *out;
    /* All kernels before the two GEMMs have ended, so the scratch memory for replayed tokens may be
     * written while those run. */
    bool is_settled;

    /* Heads are counted as all of q, of k, of v and of z. */
    __host__ __device__ int n_convolved_heads() const {
        return 2 * shape.n_key_heads + shape.n_value_heads;
    }

    __host__ __device__ int n_channels() const {
        return n_convolved_heads() * RECURRENT_SIZE;
    }

    __host__ __device__ int projected_width() const {
        return n_channels() + shape.n_value_heads * RECURRENT_SIZE;
    }

    /* Value heads for each key head. */
    __device__ int group() const {
        return shape.n_value_heads / shape.n_key_heads;
    }

    /* Where a head starts in a row of the projection. */
    __device__ int projected_column(int head) const {
        const int value_head = head - 2 * shape.n_key_heads;
        if (is_grouped && value_head < 0) {
            head = head % shape.n_key_heads * (2 + 2 * group()) + head / shape.n_key_heads;
        } else if (is_grouped) {
            const int own = value_head % shape.n_value_heads;
            head = own / group() * (2 + 2 * group()) + 2 +
                   value_head / shape.n_value_heads * group() + own % group();
        }
        return head * RECURRENT_SIZE;
    }

    /* A state is S, as the recurrence's threads hold it; the convolution's inputs, oldest first and
     * going on into the journal; and the journal's b and a, side by side. */
    __device__ float *matrices_of(int state) const {
        return (float *)((char *)states.data + state * states.stride);
    }

    template <class T> __device__ T *inputs_of(int state) const {
        return (T *)(matrices_of(state) + shape.n_value_heads * RECURRENT_SIZE * RECURRENT_SIZE);
    }

    template <class T> __device__ T *journal_gates_of(int state) const {
        return inputs_of<T>(state) + (CONVOLUTION_HISTORY + MAX_DRAFT_TOKENS) * n_channels();
    }

    /* Where the scratch memory has token t of run `index`. */
    __device__ size_t token_of(const state_run &run, int index, int t) const {
        return t < run.n_replayed ? scratch.first_replayed + index * MAX_DRAFT_TOKENS + t
                                  : run.first_row + t - run.n_replayed;
    }
};

/* Between the rows of raw_gates, for a GEMM that stores whole vectors. */
inline int recurrent_gates_stride(recurrent_shape shape) {
    return round_up(2 * shape.n_value_heads, ROW_VECTOR);
}

recurrent_scratch recurrent_place(const workload &w, enum dtype type, arena &memory);
/* Takes `projected` and `raw_gates` to `out`. */
void recurrent_run(queue &q, const recurrent_problem &problem);
void recurrent_convolve(queue &q, const recurrent_problem &problem);

#endif
