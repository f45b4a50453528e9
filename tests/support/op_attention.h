/* Attention against an FP64 reference. Each case's rows are then computed again in odd chunks, as
 * one-row spans in batches of several sizes, with shared prefixes, and from a graph, and must
 * keep their bits. */
#ifndef GANNET_TESTS_SUPPORT_OP_ATTENTION_H
#define GANNET_TESTS_SUPPORT_OP_ATTENTION_H

#include "tests/support/op_rig.h"

enum {
    MAX_LISTED = 12
};

enum bias {
    BIAS_NONE,
    BIAS_SHARED,
    BIAS_BY_HEAD,
};

struct attention_case {
    struct op_case base;
    struct heads heads;
    /* The first position and the rows of each span. A position with no rows is a padding span, and
     * two zeros end the list. */
    int spans[MAX_LISTED][2];
    int n_random; /* further one-row spans, at positions below `random_below` */
    int random_below;
    int window;
    enum bias bias;
    float deviation; /* of Q and K; 0 stands for 1 */
    float value_mean;
    float scale; /* 0 stands for 1 / sqrt(size) */
    bool is_far;
    bool has_sinks;
    bool has_gate;
};

/* For rig_run, with a struct attention_case. */
void attention_run_case(struct rig *rig, const void *test_case);

#endif
