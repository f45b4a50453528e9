/* Numbers in a range, compared digit by digit with its ends, and multiples.
 *
 * Each end is written as a decimal that reads back as the same double. Rounding keeps order, so a
 * text between those decimals is in range both exactly and after a parser has rounded it. */
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "text/grammar/schema/schema_node.h"

enum {
    /* On each side of the point, unless the range needs more. It stops a model that loops. */
    MAX_DIGITS = 24,
    /* The least double has 323 zeros after its point, and any has at most 17 digits that count. */
    DECIMAL_BYTES = 352,
    DIGIT_STEPS = 32,
    PRINT_STEPS = 32, /* to print a double and read it back, and more for each digit */
    PRINTED_DIGIT_STEPS = 4,
};

static const double LEAST_WRITTEN = 1e-24;
static const double ABOVE_WRITTEN = 1e25;

/* With two digits of exponent, every text that is not zero lies between these. */
static const double LEAST_SCALED = 1e-200;
static const double GREATEST_SCALED = 1e200;

/* Not negative. Its digits have no point, and end at the last of the fraction that is not zero. */
struct decimal {
    char digits[DECIMAL_BYTES];
    int n_whole;
    int n_digits;
};

/* The texts with `n_whole` digits before the point that lie between two ends. */
struct span {
    struct rules *rules;
    const struct decimal *low;
    const struct decimal *high;
    int n_whole;
    int max_fraction;
};

static bool reads_back(struct compiler *compiler, const char *text, double value) {
    schema_spend(compiler, PRINT_STEPS + PRINTED_DIGIT_STEPS * strlen(text));
    return strtod(text, NULL) == value;
}

static struct decimal decimal_of(struct compiler *compiler, double value) {
    struct decimal decimal = {0};
    char *text = decimal.digits;
    /* The fewest places that read back, skipping those that can only be zeros. */
    int n_places = value > 0 && value < 1 ? (int)-log10(value) : 0;
    do {
        snprintf(text, DECIMAL_BYTES, "%.*f", n_places++, value);
    } while (!reads_back(compiler, text, value));
    decimal.n_whole = (int)strcspn(text, ".");
    if (text[decimal.n_whole] == '.') {
        memmove(text + decimal.n_whole, text + decimal.n_whole + 1, (size_t)n_places);
    }
    decimal.n_digits = (int)strlen(text);
    return decimal;
}

static int digit_at(const struct decimal *decimal, int place) {
    return place < decimal->n_digits ? decimal->digits[place] - '0' : 0;
}

static term digit_from(struct rules *rules, int first, int last) {
    struct character_range range = {(uint32_t)('0' + first), (uint32_t)('0' + last)};
    return first <= last ? rules_character(rules, &range, 1, SPELLING_PLAIN) : TERM_NOTHING;
}

static term any_digits(struct rules *rules, int min_count, int max_count) {
    return schema_repeat(rules, digit_from(rules, 0, 9), min_count, max_count);
}

static term any_fraction(const struct span *span) {
    term digits = any_digits(span->rules, 1, span->max_fraction);
    return schema_optional(span->rules,
                           rules_join(span->rules, schema_literal(span->rules, "."), digits));
}

static term any_rest(const struct span *span, int place) {
    int n_left = span->n_whole - place;
    if (n_left < 0) {
        return any_digits(span->rules, 0, span->max_fraction + n_left);
    }
    return rules_join(span->rules, any_digits(span->rules, n_left, n_left), any_fraction(span));
}

/* What may follow `place` digits, which so far equal those of the ends that they are "at". */
static term rest_from(const struct span *span, int place, bool at_low, bool at_high) {
    struct rules *rules = span->rules;
    at_low = at_low && place < span->low->n_digits;
    if (!at_low && !at_high && place > 0) {
        return any_rest(span, place);
    }
    term ending = place >= span->n_whole && !at_low ? TERM_EMPTY : TERM_NOTHING;
    if (place == span->n_whole + span->max_fraction) {
        return ending;
    }
    int least = at_low ? digit_at(span->low, place) : place == 0;
    int most = at_high ? digit_at(span->high, place) : 9;
    term next = rules_join(rules, digit_from(rules, least + at_low, most - at_high),
                           any_rest(span, place + 1));
    if (at_low) {
        term rest = rest_from(span, place + 1, true, at_high && least == most);
        next = rules_either(rules, next, rules_join(rules, digit_from(rules, least, least), rest));
    }
    if (at_high && !(at_low && least == most)) {
        term rest = rest_from(span, place + 1, false, true);
        next = rules_either(rules, next, rules_join(rules, digit_from(rules, most, most), rest));
    }
    if (place == span->n_whole) {
        next = rules_join(rules, schema_literal(rules, "."), next);
    }
    return rules_either(rules, ending, next);
}

static term any_exponent(struct rules *rules) {
    static const struct character_range LETTERS[] = {{'e', 'e'}, {'E', 'E'}};
    static const struct character_range SIGNS[] = {{'+', '+'}, {'-', '-'}};
    term sign = schema_optional(rules, rules_character(rules, SIGNS, 2, SPELLING_PLAIN));
    return schema_enclose(rules, rules_character(rules, LETTERS, 2, SPELLING_PLAIN), sign,
                          any_digits(rules, 1, 2));
}

/* Texts with no sign. `least` is not negative. */
static term magnitudes(struct compiler *compiler, double least, double most, bool has_fraction) {
    struct rules *rules = compiler->rules;
    if (least > most) {
        return TERM_NOTHING;
    }
    /* Ends beyond the reach of MAX_DIGITS give the same texts as nearer ones, which print faster.
     */
    bool is_tiny = least > 0 && least < LEAST_WRITTEN && most >= 1;
    bool is_huge = most > ABOVE_WRITTEN && least <= 1;
    struct decimal low = decimal_of(compiler, is_tiny ? LEAST_WRITTEN : fabs(least));
    struct decimal high = decimal_of(compiler, is_huge ? ABOVE_WRITTEN : fabs(most));
    struct span span = {.rules = rules, .low = &low, .high = &high, .n_whole = low.n_whole};
    span.max_fraction = has_fraction ? (int)fmax(MAX_DIGITS, high.n_digits - high.n_whole) : 0;
    int max_whole = (int)fmax(MAX_DIGITS, low.n_whole + 1);
    schema_spend(compiler, DIGIT_STEPS * (size_t)(2 * max_whole + span.max_fraction));

    term result = rest_from(&span, 0, true, high.n_whole == low.n_whole);
    int longest_free = high.n_whole > max_whole ? max_whole : high.n_whole - 1;
    term longer = any_digits(rules, low.n_whole, longest_free - 1);
    longer = schema_enclose(rules, digit_from(rules, 1, 9), longer, any_fraction(&span));
    result = rules_either(rules, result, longer);
    if (high.n_whole > low.n_whole && high.n_whole <= max_whole) {
        span.n_whole = high.n_whole;
        result = rules_either(rules, result, rest_from(&span, 0, false, true));
    }
    if (has_fraction && least <= LEAST_SCALED && most >= GREATEST_SCALED) {
        result = rules_join(rules, result, schema_optional(rules, any_exponent(rules)));
    }
    return result;
}

/* A large bound may have been rounded outwards when it was read, so it gives way by one double.
 * That also makes an infinite one finite. */
static struct number_range surely_inside(struct number_range range) {
    return (struct number_range){
        fabs(range.min) >= SCHEMA_LEAST_INEXACT ? nextafter(range.min, INFINITY) : range.min,
        fabs(range.max) >= SCHEMA_LEAST_INEXACT ? nextafter(range.max, -INFINITY) : range.max,
    };
}

static void intersect(struct number_range *range, struct number_range other) {
    other = surely_inside(other);
    range->min = fmax(range->min, other.min);
    range->max = fmin(range->max, other.max);
}

static bool is_inexact(const cJSON *number) {
    return fabs(number->valuedouble) >= SCHEMA_LEAST_INEXACT;
}

/* Only an inexact number is sure to have kept its spelling, and only that tells two apart. */
static bool are_same(struct compiler *compiler, const cJSON *one, const cJSON *other) {
    return !is_inexact(one) || schema_is_same_text(compiler, one->valuestring, other->valuestring);
}

static term spell_constant(struct compiler *compiler, const cJSON *constant) {
    struct rules *rules = compiler->rules;
    if (is_inexact(constant)) {
        return schema_literal(rules, constant->valuestring);
    }
    double value = constant->valuedouble;
    char text[32];
    /* Enough digits for the whole part, so that an integer has no exponent. */
    int n_digits = snprintf(text, sizeof text, "%.0f", fabs(trunc(value)));
    do {
        snprintf(text, sizeof text, "%.*g", n_digits++, value);
    } while (!reads_back(compiler, text, value));
    return schema_literal(rules, text);
}

void schema_read_divisor(struct compiler *compiler, struct node *node, const cJSON *value) {
    double number = cJSON_GetNumberValue(value);
    if (!(number > 0 && isfinite(number))) {
        schema_fail(compiler, value, "it must be a number above 0");
        return;
    }
    struct decimal decimal = decimal_of(compiler, number);
    while (decimal.digits[decimal.n_digits - 1] == '0') {
        decimal.digits[--decimal.n_digits] = '\0';
    }
    long digits = strtol(decimal.digits, NULL, 10);
    if (digits > MAX_DIVISOR || number >= SCHEMA_LEAST_INEXACT) {
        schema_fail(compiler, node->source,
                    "multipleOf cannot be enforced from 2^53 on, or when its significant digits "
                    "make more than %d",
                    MAX_DIVISOR);
        return;
    }
    int exponent = decimal.n_whole - decimal.n_digits;
    if (exponent >= 0) {
        node->limits.types &= ~(unsigned)TYPE_FRACTION;
    }
    node->divisor = (struct divisor){number == 1 ? 0 : (int)digits, exponent};
}

static term multiples_of(struct rules *rules, struct divisor divisor) {
    term multiples =
        rules_multiple(rules, divisor.digits, divisor.exponent < 0 ? -divisor.exponent : 0);
    if (divisor.exponent > 0) {
        term zero = schema_literal(rules, "0");
        term zeros = rules_repeat(rules, zero, divisor.exponent, divisor.exponent);
        multiples = rules_either(rules, zero, rules_join(rules, multiples, zeros));
    }
    return rules_join(rules, schema_optional(rules, schema_literal(rules, "-")), multiples);
}

/* Leaves out the texts that a double would round, perhaps onto a multiple or off one. */
static term keep_exact(struct compiler *compiler, term numbers) {
    return rules_both(compiler->rules, numbers, schema_regex(compiler, "-?[0-9.]{1,15}"));
}

static term in_range(struct compiler *compiler, const struct conjunction *conjunction,
                     const struct limits *limits) {
    struct rules *rules = compiler->rules;
    const cJSON *constant = limits->constant;
    struct number_range range = {-DBL_MAX, DBL_MAX};
    for (int i = 0; i < conjunction->count; i++) {
        const struct node *node = conjunction->nodes[i];
        const cJSON *own = node->limits.constant;
        if (!own || !are_same(compiler, own, constant)) {
            intersect(&range, node->limits.value);
        }
        intersect(&range, node->format_range);
    }
    if (constant) {
        bool fits = range.min <= constant->valuedouble && constant->valuedouble <= range.max;
        return fits ? spell_constant(compiler, constant) : TERM_NOTHING;
    }
    bool has_fraction = limits->types & TYPE_FRACTION;
    term positive = magnitudes(compiler, fmax(range.min, 0), range.max, has_fraction);
    term negative = magnitudes(compiler, fmax(-range.max, DBL_TRUE_MIN), -range.min, has_fraction);
    return rules_either(rules, positive, rules_join(rules, schema_literal(rules, "-"), negative));
}

term schema_number(struct compiler *compiler, const struct conjunction *conjunction,
                   const struct limits *limits) {
    struct rules *rules = compiler->rules;
    term numbers = in_range(compiler, conjunction, limits);
    if (!limits->constant && !(limits->types & TYPE_INTEGER)) {
        numbers = rules_both(rules, keep_exact(compiler, numbers),
                             schema_regex(compiler, "-?[0-9]+\\.0*[1-9][0-9]*"));
    }
    for (int i = 0; i < conjunction->count; i++) {
        const struct node *node = conjunction->nodes[i];
        if (node->divisor.digits > 0) {
            term multiples = multiples_of(rules, node->divisor);
            if (node->is_indivisible || node->divisor.exponent < 0) {
                numbers = keep_exact(compiler, numbers);
            }
            numbers = (node->is_indivisible ? rules_except : rules_both)(rules, numbers, multiples);
        }
    }
    return numbers;
}
