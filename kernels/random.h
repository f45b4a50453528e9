/* The sampler's random numbers: a pure function of seed, position and token id, shared by both back
 * ends. The sample is the token with the largest logit / temperature - log(e), where
 * e = -log(1 - random_unit(...)) is exponential; that is an exact sample of the softmax. */
#ifndef GANNET_KERNELS_RANDOM_H
#define GANNET_KERNELS_RANDOM_H

#include <stdint.h>

#ifdef __CUDACC__
#define RANDOM_FUNCTION static __host__ __device__ __forceinline__
#else
#define RANDOM_FUNCTION static inline
#endif

/* The finalizers of SplitMix64 and MurmurHash3. */
RANDOM_FUNCTION uint64_t random_mix64(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
    return x ^ (x >> 31);
}

RANDOM_FUNCTION uint32_t random_mix32(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x85ebca6bU;
    x = (x ^ (x >> 13)) * 0xc2b2ae35U;
    return x ^ (x >> 16);
}

RANDOM_FUNCTION uint64_t random_key(uint64_t seed, int32_t position) {
    return random_mix64(random_mix64(seed) + 0x9e3779b97f4a7c15ULL * (uint64_t)(position + 1));
}

/* Uniform strictly inside (0, 1), and finest near 0, where the winning values lie. */
RANDOM_FUNCTION float random_unit(uint64_t key, int32_t token) {
    uint32_t bits = random_mix32((uint32_t)token ^ (uint32_t)key);
    bits = random_mix32(bits + (uint32_t)(key >> 32));
    return ((float)bits + 0.5F) * 0x1.fffffep-33F;
}

#endif
