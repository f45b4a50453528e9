/* Decimal multiples, as the automaton whose state is the remainder so far. Its states are made as
 * derivatives reach them. A KIND_MULTIPLE node keeps the remainder in `min_count`, and the rest of
 * its state in `max_count`. */
#include "text/grammar/rules.h"
#include "text/grammar/terms.h"

enum {
    N_DIVISORS = MAX_DIVISOR + 1
};

struct division {
    int remainder;
    int divisor;
    int n_places; /* after the point, that are yet to come and need not be zero */
    bool is_past_point;
};

/* The remainder will be multiplied by ten for each place to come, so less of it matters. */
static int modulus_of(struct division division) {
    int modulus = division.divisor;
    for (int i = 0; i < division.n_places && (modulus % 2 == 0 || modulus % 5 == 0); i++) {
        modulus /= (modulus % 2 == 0 ? 2 : 1) * (modulus % 5 == 0 ? 5 : 1);
    }
    return modulus;
}

static term pack(struct rules *rules, struct division division) {
    division.remainder %= modulus_of(division);
    int phase = 2 * division.n_places + division.is_past_point;
    struct term_node shape = {.kind = KIND_MULTIPLE, .min_count = division.remainder};
    shape.max_count = phase * N_DIVISORS + division.divisor;
    return terms_intern(rules, shape);
}

static struct division unpack(const struct term_node *node) {
    int phase = node->max_count / N_DIVISORS;
    return (struct division){node->min_count, node->max_count % N_DIVISORS, phase / 2, phase % 2};
}

static struct byte_set digits_up_to(int last) {
    struct byte_set digits = {0};
    for (int digit = '0'; digit <= last; digit++) {
        byte_set_add(&digits, digit);
    }
    return digits;
}

term rules_multiple(struct rules *rules, int divisor, int n_places) {
    REQUIRE(divisor > 0 && divisor <= MAX_DIVISOR && n_places >= 0);
    return pack(rules, (struct division){.divisor = divisor, .n_places = n_places});
}

void terms_summarize_multiple(struct term_node *node) {
    struct division division = unpack(node);
    node->first = digits_up_to(division.is_past_point && division.n_places == 0 ? '0' : '9');
    if (!division.is_past_point && division.n_places > 0) {
        byte_set_add(&node->first, '.');
    }
    int scaled = division.remainder;
    for (int i = 0; i < division.n_places && scaled != 0; i++) {
        scaled = scaled * 10 % division.divisor;
    }
    node->may_be_empty = scaled == 0;
    /* The fewest digits that can make up what is missing, to steer the emptiness search. */
    node->distance = 0;
    for (int span = 1; scaled != 0 && division.divisor - scaled >= span; span *= 10) {
        scaled = scaled * 10 % division.divisor;
        node->distance++;
    }
}

term terms_derive_multiple(struct rules *rules, term from, int byte, struct byte_set *alike) {
    struct division division = unpack(terms_node(rules, from));
    struct byte_set same = {0};
    byte_set_add(&same, byte);
    if (byte == '.') {
        division.is_past_point = true;
    } else if (!division.is_past_point || division.n_places > 0) {
        division.remainder = (10 * division.remainder + byte - '0') % division.divisor;
        division.n_places -= division.is_past_point;
        same = modulus_of(division) == 1 ? digits_up_to('9') : same;
    }
    byte_set_keep(alike, &same, true);
    return pack(rules, division);
}
