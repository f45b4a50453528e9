/* The public structs that live in device memory, translated field by field as a kernel reads them.
 * Their layouts are fixed, while those of ops.h may change. */
#ifndef GANNET_KERNELS_CUDA_LIBRARY_RECORDS_CUH
#define GANNET_KERNELS_CUDA_LIBRARY_RECORDS_CUH

#include "include/gannet_kernels.h"
#include "kernels/cuda/ptx/numbers.cuh"

DEVICE row translate(const gannet_row &from) {
    row to = {};
    to.slot = from.slot < 0 ? NO_SLOT : from.slot;
    to.position = from.position;
    to.page = from.page;
    return to;
}

DEVICE span translate(const gannet_span &from) {
    span to = {};
    to.first_row = from.first_row;
    to.n_rows = from.n_rows;
    to.position = from.position;
    to.first_page = from.first_page;
    return to;
}

DEVICE sample_row translate(const gannet_sample_row &from) {
    sample_row to = {};
    to.sampling.seed = from.seed;
    to.sampling.repetition_penalty = from.repetition_penalty;
    to.sampling.frequency_penalty = from.frequency_penalty;
    to.sampling.presence_penalty = from.presence_penalty;
    to.sampling.temperature = from.temperature;
    to.sampling.top_k = from.top_k;
    to.sampling.top_p = from.top_p;
    to.sampling.min_p = from.min_p;
    to.sampling.n_top_logprobs = from.n_top_logprobs;
    to.slot = from.slot;
    to.position = from.position;
    to.n_prompt = from.n_prompt;
    to.scored_token = from.scored_token < 0 ? NO_TOKEN : from.scored_token;
    to.first_bias = from.first_bias;
    to.n_biases = from.n_biases;
    return to;
}

DEVICE token_bias translate(const gannet_token_bias &from) {
    token_bias to = {};
    to.token = from.token;
    to.bias = from.bias;
    return to;
}

#endif
