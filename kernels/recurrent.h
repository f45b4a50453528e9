/* Gated DeltaNet, the recurrent mixer: its weights, its state and its view of a step.
 *
 * The projection gives each token q, k, v and z, and for each value head b and a. Every channel of
 * q, k and v passes a causal convolution over time and then SiLU. In each head, q and k are divided
 * by sqrt(sum of squares + 1e-6), and q by sqrt(key_size) too. With S [key_size, value_size] in
 * FP32, value head h, which reads key head h / (n_value_heads / n_key_heads), then does
 *
 *     S *= exp(-exp(a_log) * softplus(a + dt_bias))
 *     S += outer(k, sigmoid(b) * (v - k S))
 *     out = output_norm(q S) * silu(z)
 *
 * Prefill, decode and replay run this one recurrence token by token, so a token's bits do not
 * depend on how its sequence was cut into steps. */
#ifndef GANNET_KERNELS_RECURRENT_H
#define GANNET_KERNELS_RECURRENT_H

#include "kernels/weights.h"

enum {
    MAX_DRAFT_TOKENS = 7,
    STATE_ALIGNMENT = 256,
    NO_STATE = -1,
};

struct recurrent_shape {
    int n_key_heads;
    int n_value_heads; /* a multiple of n_key_heads */
    int key_size;
    int value_size;
    int n_taps;
};

struct recurrent_weights {
    struct norm norm;
    struct linear projection; /* all of q, of k, of v and of z */
    struct linear gates;      /* plain, [2 * n_value_heads, hidden]: all of b, and then of a */
    /* The rows of both go by key head instead: q, k, its heads' v and their z; their b and a. */
    bool is_grouped;
    struct weight
        convolution;     /* [channels, n_taps]: all of q, of k and of v; the last tap is now */
    struct weight a_log; /* these two are [n_value_heads], and precise */
    struct weight dt_bias;
    struct norm output_norm; /* [value_size] */
};

/* One layer's part of every state. A state holds S, the convolution's last inputs, and a journal of
 * later tokens' inputs, in a layout of the device's own; copying its bytes copies it. */
struct state_layer {
    void *data;
    size_t stride; /* in bytes, from one state to the next: a multiple of STATE_ALIGNMENT */
};

/* All of one sequence's rows in a step. A run of no rows is padding.
 *
 * S cannot be rewound, so the rows of draft tokens are tentative: they give outputs, but `to` gets
 * the state before them, with their inputs in its journal. The next run replays from the journal
 * those that were accepted. Tokens that are certain may stay in the journal too: a run in place
 * that leaves all of them there does not write S. A state that one run writes is not named by any
 * other of that step. */
struct state_run {
    int32_t first_row;
    int32_t n_rows;
    int32_t from;       /* NO_STATE starts a sequence */
    int32_t to;         /* may be `from` */
    int32_t n_replayed; /* the first so many of `from`'s journal, which come before the rows */
    /* Its last tokens, counting replayed ones: at most MAX_DRAFT_TOKENS, in a run of
     * 1 + MAX_DRAFT_TOKENS rows or less. */
    int32_t n_tentative;
    /* A third state, or NO_STATE. It gets the state after `saved_after` tokens, counting replayed
     * ones: at least 1, and none of them tentative. */
    int32_t saved;
    int32_t saved_after;
};

static inline int recurrent_channels(struct recurrent_shape shape) {
    return 2 * shape.n_key_heads * shape.key_size + shape.n_value_heads * shape.value_size;
}

/* What one layer needs of a state. */
static inline size_t recurrent_state_bytes(struct recurrent_shape shape,
                                           enum dtype activation_type) {
    size_t n_inputs = (size_t)(shape.n_taps - 1 + MAX_DRAFT_TOKENS) * recurrent_channels(shape) +
                      (size_t)MAX_DRAFT_TOKENS * 2 * shape.n_value_heads;
    size_t n_bytes = sizeof(float) * shape.n_value_heads * shape.key_size * shape.value_size +
                     n_inputs * dtype_bytes(activation_type);
    return (n_bytes + STATE_ALIGNMENT - 1) / STATE_ALIGNMENT * STATE_ALIGNMENT;
}

#endif
