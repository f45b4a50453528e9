/* Preloaded, it makes cuBLASLt's products wrong by the share that SKEW gives. With SKEWED_CALL=n
 * only the algorithm of the n-th call is wrong, from then on. Whenever the file that
 * STRAY_FILE names appears, it is removed and one product reads from an unmapped address. */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    ALGORITHM_BYTES = 64,
    UNMAPPED_ADDRESS = 4096,
};

typedef int matmul(void *handle, void *operation, const float *alpha, const void *a, void *a_layout,
                   const void *b, void *b_layout, const float *beta, const void *c, void *c_layout,
                   void *d, void *d_layout, const void *algorithm, void *workspace,
                   size_t workspace_bytes, void *stream);

static bool is_skewed(const void *algorithm) {
    static long n_calls;
    static char skewed[ALGORITHM_BYTES];
    const char *chosen = getenv("SKEWED_CALL");
    if (chosen && ++n_calls == strtol(chosen, NULL, 0)) {
        memcpy(skewed, algorithm, sizeof skewed);
    }
    return !chosen || memcmp(skewed, algorithm, sizeof skewed) == 0;
}

// NOLINTNEXTLINE(readability-identifier-naming,readability-function-size): cuBLASLt's own
int cublasLtMatmul(void *handle, void *operation, const float *alpha, const void *a, void *a_layout,
                   const void *b, void *b_layout, const float *beta, const void *c, void *c_layout,
                   void *d, void *d_layout, const void *algorithm, void *workspace,
                   size_t workspace_bytes, void *stream) {
    matmul *real = (matmul *)dlsym(RTLD_NEXT, "cublasLtMatmul");
    const char *skew = getenv("SKEW");
    float scale = skew && is_skewed(algorithm) ? *alpha * (1 + strtof(skew, NULL)) : *alpha;
    const char *stray = getenv("STRAY_FILE");
    if (stray && unlink(stray) == 0) {
        b = (const void *)UNMAPPED_ADDRESS; // NOLINT(performance-no-int-to-ptr)
    }
    return real(handle, operation, &scale, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout,
                algorithm, workspace, workspace_bytes, stream);
}
