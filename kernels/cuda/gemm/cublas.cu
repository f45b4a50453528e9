#include "kernels/cuda/gemm/cublas.cuh"

#include <algorithm>
#include <cstring>
#include <cublasLt.h>
#include <dlfcn.h>
#include <map>
#include <string>
#include <tuple>

#include "kernels/cuda/gemm/portable.cuh"

struct product_layouts {
    cublasLtMatrixLayoutOpaque_t matrix;
    cublasLtMatrixLayoutOpaque_t in;
    cublasLtMatrixLayoutOpaque_t out;
};

struct product_choice {
    cublasLtMatmulAlgo_t algorithm;
    cublasStatus_t status;
};

struct product_table {
    std::map<int, product_choice> buckets; /* by the most rows that each takes */
    bool is_taken_over;
};

struct products {
    decltype(&cublasLtCreate) create;
    decltype(&cublasLtDestroy) destroy;
    decltype(&cublasLtGetStatusString) status_string;
    decltype(&cublasLtMatmulDescInit_internal) init_operation;
    decltype(&cublasLtMatmulDescSetAttribute) set_operation;
    decltype(&cublasLtMatrixLayoutInit_internal) init_layout;
    decltype(&cublasLtMatmulPreferenceInit_internal) init_preference;
    decltype(&cublasLtMatmulPreferenceSetAttribute) set_preference;
    decltype(&cublasLtMatmulAlgoGetHeuristic) choose;
    decltype(&cublasLtMatmul) multiply;

    enum dtype type;
    cublasLtHandle_t handle;
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatmulPreferenceOpaque_t preference;
    std::map<std::tuple<int, int, enum dtype>, product_table> tables;
};

static bool load_library(products &p, struct error *error) {
    std::string name = "libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR);
    /* Symbols resolve as if it were linked, so that a preloaded library can wrap them. */
    void *library = dlopen(name.c_str(), RTLD_LAZY | RTLD_GLOBAL);
    auto find = [&](auto &function, const char *symbol) {
        function = reinterpret_cast<decltype(+function)>(dlsym(RTLD_DEFAULT, symbol));
        return function != nullptr;
    };
    if (library != nullptr && find(p.create, "cublasLtCreate") &&
        find(p.destroy, "cublasLtDestroy") && find(p.status_string, "cublasLtGetStatusString") &&
        find(p.init_operation, "cublasLtMatmulDescInit_internal") &&
        find(p.set_operation, "cublasLtMatmulDescSetAttribute") &&
        find(p.init_layout, "cublasLtMatrixLayoutInit_internal") &&
        find(p.init_preference, "cublasLtMatmulPreferenceInit_internal") &&
        find(p.set_preference, "cublasLtMatmulPreferenceSetAttribute") &&
        find(p.choose, "cublasLtMatmulAlgoGetHeuristic") && find(p.multiply, "cublasLtMatmul")) {
        return true;
    }
    return error_set(error,
                     "cuBLASLt cannot be loaded (%s); install cuBLAS %d, or add its folder to "
                     "LD_LIBRARY_PATH",
                     dlerror(), CUBLAS_VER_MAJOR);
}

/* Column-major cuBLASLt sees our row-major product as out^T = matrix * in^T. */
static cublasStatus_t describe_operation(products &p) {
    const cublasOperation_t transpose = CUBLAS_OP_T;
    const uint64_t no_workspace = 0;
    const cublasStatus_t statuses[] = {
        p.init_operation(&p.operation, sizeof p.operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
        p.set_operation(&p.operation, CUBLASLT_MATMUL_DESC_TRANSA, &transpose, sizeof transpose),
        p.init_preference(&p.preference, sizeof p.preference),
        p.set_preference(&p.preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &no_workspace,
                         sizeof no_workspace),
    };
    for (cublasStatus_t status : statuses) {
        if (status != CUBLAS_STATUS_SUCCESS) {
            return status;
        }
    }
    return p.create(&p.handle);
}

products *products_open(enum dtype type, struct error *error) {
    auto *p = new products();
    p->type = type;
    if (load_library(*p, error)) {
        cublasStatus_t status = describe_operation(*p);
        if (status == CUBLAS_STATUS_SUCCESS) {
            return p;
        }
        error_set(error, "cuBLASLt does not start: %s", p->status_string(status));
    }
    delete p;
    return nullptr;
}

void products_close(products *p) {
    if (p != nullptr) {
        p->destroy(p->handle);
        delete p;
    }
}

static cudaDataType cuda_type(enum dtype type) {
    return type == DTYPE_F32 ? CUDA_R_32F : type == DTYPE_F16 ? CUDA_R_16F : CUDA_R_16BF;
}

static product_layouts lay_out(const products &p, const product_problem &problem) {
    int n_rows = round_up<int>(problem.n_rows, ROW_ALIGNMENT);
    int n_outputs = round_up<int>(problem.n_outputs, ROW_ALIGNMENT);
    int n_inputs = problem.n_inputs;
    cudaDataType type = cuda_type(p.type);
    product_layouts layouts = {};
    p.init_layout(&layouts.matrix, sizeof layouts.matrix, type, n_inputs, n_outputs, n_inputs);
    p.init_layout(&layouts.in, sizeof layouts.in, type, n_inputs, n_rows, n_inputs);
    p.init_layout(&layouts.out, sizeof layouts.out, cuda_type(problem.out.type), n_outputs, n_rows,
                  problem.out.stride);
    return layouts;
}

/* Buckets are narrowest where steps are commonest: decoding, alone or beside 1,024 prompt rows. */
static int bucket_end(int n_rows) {
    constexpr struct {
        int up_to;
        int width;
    } RANGES[] = {{128, 8}, {256, 16}, {1024, 64}, {1280, 32}, {4096, 128}};
    constexpr int WIDEST = 1024;
    for (auto range : RANGES) {
        if (n_rows <= range.up_to) {
            return round_up(n_rows, range.width);
        }
    }
    return round_up(n_rows, WIDEST);
}

static product_choice choose_for(products &p, const product_shape &shape, int n_rows) {
    product_output out = {nullptr, shape.out_type, shape.stride, false};
    product_layouts layouts =
        lay_out(p, {n_rows, shape.n_outputs, shape.n_inputs, nullptr, nullptr, out});
    cublasLtMatmulHeuristicResult_t result = {};
    int n_results = 0;
    cublasStatus_t status =
        p.choose(p.handle, &p.operation, &layouts.matrix, &layouts.in, &layouts.out, &layouts.out,
                 &p.preference, 1, &result, &n_results);
    bool found_none = status == CUBLAS_STATUS_SUCCESS && n_results == 0;
    return {result.algo, found_none ? CUBLAS_STATUS_NOT_SUPPORTED : status};
}

static product_table &table_of(products &p, const product_shape &shape) {
    return p.tables[{shape.n_outputs, shape.n_inputs, shape.out_type}];
}

std::vector<int> products_choose(products *p, const product_shape &shape) {
    auto &buckets = table_of(*p, shape).buckets;
    const int max_rows = round_up<int>(shape.max_rows, ROW_ALIGNMENT);
    for (int n_rows = shape.min_rows; n_rows <= max_rows; n_rows++) {
        n_rows = std::min(bucket_end(n_rows), max_rows);
        buckets[n_rows] = choose_for(*p, shape, n_rows);
    }
    std::vector<int> row_counts;
    for (auto bucket = buckets.begin(); bucket != buckets.end(); ++bucket) {
        const product_choice &own = bucket->second;
        auto is_same = [&](const auto &other) {
            return other.second.status == own.status &&
                   memcmp(&other.second.algorithm, &own.algorithm, sizeof own.algorithm) == 0;
        };
        if (std::none_of(std::next(bucket), buckets.end(), is_same)) {
            row_counts.push_back(bucket->first);
        }
    }
    return row_counts;
}

void products_take_over(products *p, const product_shape &shape) {
    table_of(*p, shape).is_taken_over = true;
}

const char *products_try(products *p, queue &q, const product_problem &problem) {
    const product_table &table = p->tables[{problem.n_outputs, problem.n_inputs, problem.out.type}];
    if (table.is_taken_over) {
        tiled_product(q, p->type, problem);
        return nullptr;
    }
    auto bucket = table.buckets.lower_bound(problem.n_rows);
    if (bucket == table.buckets.end()) {
        return "a product was not checked at start";
    }
    const product_choice &choice = bucket->second;
    const float alpha = 1.0F;
    const float beta = problem.out.adds ? 1.0F : 0.0F;
    cublasStatus_t status = choice.status;
    if (status == CUBLAS_STATUS_SUCCESS) {
        product_layouts layouts = lay_out(*p, problem);
        status =
            p->multiply(p->handle, &p->operation, &alpha, problem.matrix, &layouts.matrix,
                        problem.in, &layouts.in, &beta, problem.out.data, &layouts.out,
                        problem.out.data, &layouts.out, &choice.algorithm, nullptr, 0, q.stream);
    }
    return status == CUBLAS_STATUS_SUCCESS ? nullptr : p->status_string(status);
}

void products_run(products *p, queue &q, const product_problem &problem) {
    if (const char *refusal = products_try(p, q, problem)) {
        q.fail(refusal);
    }
}
