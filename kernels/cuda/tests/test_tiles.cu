/* Every tile of every GEMM kernel must write the same bytes, and no others. The op suites judge the
 * values, but reach only the tiles that the chooser picks for their sizes on this GPU. */
#include <cstdio>
#include <random>

#include "kernels/cuda/gemm/tiles.cuh"

constexpr int MAX_INPUTS = 2048;
constexpr int MAX_ROWS = 2200;
constexpr int MAX_OUTPUTS = 3600;
constexpr int TALL_OUTPUTS = 2064;
/* As 16-bit values, this also holds the largest matrix with its slack. */
constexpr size_t OUT_BYTES = sizeof(float) * (MAX_ROWS + 1) * (TALL_OUTPUTS + LOGITS_ALIGNMENT);
static_assert(OUT_BYTES >= 2 * (MAX_OUTPUTS + SLACK_ROWS) * MAX_INPUTS);
constexpr int PADDED_ROWS = round_up<int>(MAX_ROWS, ROW_ALIGNMENT);

struct operands {
    queue q = {};
    std::mt19937 random;
    void *plain[2]; /* as weights, inputs, bias and residual, in each 16-bit type */
    void *bytes;    /* as FP8 weights and inputs */
    float *scales;
    float *shared_scales;
    char *outputs[2];
    unsigned *n_differing;

    void *upload(enum dtype type, size_t count, float mean, float deviation) {
        std::normal_distribution<float> normal(mean, deviation);
        std::vector<float> values(count);
        std::vector<char> narrow(count * dtype_bytes(type));
        for (float &value : values) {
            value = normal(random);
        }
        dtype_convert(narrow.data(), type, values.data(), DTYPE_F32, count);
        void *data = nullptr;
        q.check(cudaMalloc(&data, narrow.size()));
        q.check(cudaMemcpy(data, narrow.data(), narrow.size(), cudaMemcpyDefault));
        return data;
    }
};

static __global__ void compare_kernel(const uint32_t *a, const uint32_t *b, unsigned *n_differing) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < OUT_BYTES / 4;
         i += gridDim.x * blockDim.x) {
        if (a[i] != b[i]) {
            atomicAdd(n_differing, 1);
        }
    }
}

struct trial {
    operands &o;
    gemm_operands input;
    gemm_epilogue epilogue;
    int n_run = 0;
    int n_failed = 0;

    /* The first run is the one that all others must equal, and it must write something. */
    template <class Run> void judge(const char *name, Run run) {
        const void *before = o.plain[input.type == DTYPE_F16];
        epilogue.out = o.outputs[n_run > 0];
        unsigned n_differing = 0;
        o.q.check(cudaMemcpy(epilogue.out, before, OUT_BYTES, cudaMemcpyDefault));
        o.q.check(cudaMemset(o.n_differing, 0, sizeof n_differing));
        run();
        compare_kernel<<<512, 256>>>((const uint32_t *)epilogue.out,
                                     (const uint32_t *)(n_run > 0 ? o.outputs[0] : before),
                                     o.n_differing);
        o.q.check(cudaMemcpy(&n_differing, o.n_differing, sizeof n_differing, cudaMemcpyDefault));
        if (o.q.failure != nullptr || (n_differing > 0) == (n_run > 0)) {
            printf("FAILED %d x %d, %s, scales' stride %d, epilogue %d, tile %s: %u words differ; "
                   "%s\n",
                   input.n_rows, input.n_outputs, dtype_name(input.type),
                   input.matrix_scales.stride, epilogue.kind, name, n_differing,
                   o.q.failure != nullptr ? o.q.failure : "");
            n_failed++;
        }
        n_run++;
    }

    void run_hopper_tiles() {
        const bool is_fp8 = input.is_fp8();
        for (const costed_tile &listed : list_large_m_tiles(o.q.gpu, input)) {
            const large_m_tile &tile = listed.tile;
            char name[64];
            snprintf(name, sizeof name, "%d x %d in %d x %d", tile.n_warpgroups, tile.width,
                     tile.down, tile.across);
            with_16_bit_type(input.type, [&](auto element) {
                using T = decltype(element);
                judge(name, [&] {
                    (is_fp8 ? gemm_large_m_fp8<T> : gemm_large_m<T>)(o.q, input, epilogue, tile);
                });
            });
        }
        if (input.n_rows <= SMALL_M_ROWS) {
            judge("small M",
                  [&] { (is_fp8 ? gemm_small_m_fp8 : gemm_small_m)(o.q, input, epilogue); });
        }
    }

    void run_portable_tiles() {
        const bool takes_largest =
            input.format == WEIGHT_PLAIN && o.q.gpu.max_shared_bytes >= PORTABLE_LARGEST_BYTES;
        for (int tile = 0; tile < PORTABLE_256_BY_128 + takes_largest; tile++) {
            judge("portable", [&] { gemm_portable(o.q, input, epilogue, (portable_tile)tile); });
        }
    }
};

/* As blocks of 128 rows leave them after interleaving: two scales by turns for each 16 runs. */
static __global__ void share_scales_kernel(const float *scales, float *shared) {
    const float *row = scales + blockIdx.x * gridDim.y;
    shared[blockIdx.x * gridDim.y + blockIdx.y] = row[blockIdx.y / 16 * 16 + blockIdx.y % 2];
}

/* In BF16 every run of a matrix with blocks has a scale of its own. */
static gemm_operands describe(const operands &o, enum dtype type, enum weight_format format,
                              int3 size) {
    constexpr int INPUT_OFFSET = 1 << 20; /* so that the inputs are not the first weights */
    const bool has_blocks = format == WEIGHT_FP8_BLOCKS;
    gemm_operands input = {};
    input.type = type;
    input.format = format;
    input.n_rows = size.x;
    input.n_outputs = size.y;
    input.n_inputs = size.z;
    input.matrix = format == WEIGHT_PLAIN ? o.plain[type == DTYPE_F16] : o.bytes;
    input.in =
        (const char *)(o.q.gpu.runs_hopper_code ? input.matrix : o.plain[type == DTYPE_F16]) +
        INPUT_OFFSET;
    if (format != WEIGHT_PLAIN) {
        input.matrix_scales = {o.scales, has_blocks ? size.y / RUN_ROWS : 0};
        input.input_scales = {o.scales, has_blocks ? PADDED_ROWS : 0};
    }
    if (has_blocks && type == DTYPE_F16) {
        share_scales_kernel<<<dim3(size.z / FP8_BLOCK, size.y / RUN_ROWS), 1>>>(o.scales,
                                                                                o.shared_scales);
        input.matrix_scales.data = o.shared_scales;
    }
    return input;
}

static std::vector<gemm_epilogue> list_epilogues(const operands &o, const gemm_operands &input) {
    const void *bias = o.plain[input.type == DTYPE_F16];
    const int width = input.n_outputs;
    return {{EPILOGUE_STORE, nullptr, width},
            {EPILOGUE_ADD, nullptr, width},
            {EPILOGUE_ADD, nullptr, width, bias, 0.3F},
            {EPILOGUE_GELU, nullptr, width, bias},
            {EPILOGUE_LOGITS, nullptr, logits_stride(width), nullptr, 0.7F},
            {EPILOGUE_GATE, nullptr, width / 2},
            {EPILOGUE_GATE, nullptr, width / 2, bias}};
}

int main() {
    operands o;
    o.q.check(gpu_probe(&o.q.gpu));
    o.plain[0] = o.upload(DTYPE_BF16, OUT_BYTES / 2, 0, 0.2F);
    o.plain[1] = o.upload(DTYPE_F16, OUT_BYTES / 2, 0, 0.2F);
    o.bytes = o.upload(DTYPE_F8, (MAX_OUTPUTS + SLACK_ROWS) * MAX_INPUTS, 0, 2);
    o.scales = (float *)o.upload(DTYPE_F32, MAX_INPUTS / FP8_BLOCK * PADDED_ROWS, 0.1F, 0.02F);
    o.shared_scales =
        (float *)o.upload(DTYPE_F32, MAX_INPUTS / FP8_BLOCK * PADDED_ROWS, 0.1F, 0.02F);
    o.q.check(cudaMalloc(&o.outputs[0], OUT_BYTES));
    o.q.check(cudaMalloc(&o.outputs[1], OUT_BYTES));
    o.q.check(cudaMalloc(&o.n_differing, sizeof(unsigned)));
    int n_run = 0;
    int n_failed = 0;
    /* Rows, outputs and inputs: every count of panels in a stage, several rounds, and two bands. At
     * 77 and 93 rows some tiles have just enough stages. At 150 and 570 they come in threes. */
    const int3 sizes[] = {{5, MAX_OUTPUTS, MAX_INPUTS},
                          {47, 1040, MAX_INPUTS},
                          {47, 1040, 896},
                          {77, 1040, 1024},
                          {93, 1040, 1024},
                          {150, TALL_OUTPUTS, 1024},
                          {300, 1040, 896},
                          {570, 1040, 896},
                          {MAX_ROWS, TALL_OUTPUTS, 384}};
    for (int3 size : sizes) {
        for (int kind = 0; kind < 6 && o.q.failure == nullptr; kind++) {
            const enum weight_format formats[] = {WEIGHT_PLAIN, WEIGHT_FP8_ROWS, WEIGHT_FP8_BLOCKS};
            const gemm_operands input =
                describe(o, kind < 3 ? DTYPE_BF16 : DTYPE_F16, formats[kind % 3], size);
            for (const gemm_epilogue &epilogue : list_epilogues(o, input)) {
                trial t = {o, input, epilogue};
                /* Hopper rounds the inputs to FP8 too, which the portable kernel does not. */
                if (!o.q.gpu.runs_hopper_code || input.format == WEIGHT_PLAIN) {
                    t.run_portable_tiles();
                }
                if (o.q.gpu.runs_hopper_code) {
                    t.run_hopper_tiles();
                }
                n_run += t.n_run;
                n_failed += t.n_failed;
            }
        }
    }
    if (o.q.failure != nullptr) {
        printf("FAILED: %s\n", o.q.failure);
    }
    printf("%d passed, %d failed\n", n_run - n_failed, n_failed);
    return o.q.failure != nullptr || n_failed > 0;
}
