#include "kernels/cuda/product.cuh"

#include <cublasLt.h>
#include <dlfcn.h>
#include <map>
#include <string>
#include <tuple>

struct product_plan {
    cublasLtMatrixLayoutOpaque_t matrix;
    cublasLtMatrixLayoutOpaque_t in;
    cublasLtMatrixLayoutOpaque_t out;
    cublasLtMatmulAlgo_t algorithm;
    cublasStatus_t status;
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
    std::map<std::tuple<int, int, int, int, enum dtype>, product_plan> plans;
};

static bool load_library(products &p, struct error *error) {
    std::string name = "libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR);
    void *library = dlopen(name.c_str(), RTLD_LAZY);
    auto find = [&](auto &function, const char *symbol) {
        function = reinterpret_cast<decltype(+function)>(dlsym(library, symbol));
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

static const product_plan &plan_for(products &p, const product_problem &problem) {
    int n_rows = round_up<int>(problem.n_rows, ROW_ALIGNMENT);
    int n_outputs = round_up<int>(problem.n_outputs, ROW_ALIGNMENT);
    int n_inputs = problem.n_inputs;
    auto [entry, is_new] =
        p.plans.try_emplace({n_rows, n_outputs, n_inputs, problem.out.stride, problem.out.type});
    product_plan &plan = entry->second;
    if (is_new) {
        cudaDataType type = cuda_type(p.type);
        p.init_layout(&plan.matrix, sizeof plan.matrix, type, n_inputs, n_outputs, n_inputs);
        p.init_layout(&plan.in, sizeof plan.in, type, n_inputs, n_rows, n_inputs);
        p.init_layout(&plan.out, sizeof plan.out, cuda_type(problem.out.type), n_outputs, n_rows,
                      problem.out.stride);
        cublasLtMatmulHeuristicResult_t choice = {};
        int n_choices = 0;
        plan.status = p.choose(p.handle, &p.operation, &plan.matrix, &plan.in, &plan.out, &plan.out,
                               &p.preference, 1, &choice, &n_choices);
        if (plan.status == CUBLAS_STATUS_SUCCESS && n_choices == 0) {
            plan.status = CUBLAS_STATUS_NOT_SUPPORTED;
        }
        plan.algorithm = choice.algo;
    }
    return plan;
}

void products_run(products *p, queue &q, const product_problem &problem) {
    product_plan plan = plan_for(*p, problem);
    const float alpha = 1.0F;
    const float beta = problem.out.adds ? 1.0F : 0.0F;
    cublasStatus_t status = plan.status;
    if (status == CUBLAS_STATUS_SUCCESS) {
        status = p->multiply(p->handle, &p->operation, &alpha, problem.matrix, &plan.matrix,
                             problem.in, &plan.in, &beta, problem.out.data, &plan.out,
                             problem.out.data, &plan.out, &plan.algorithm, nullptr, 0, q.stream);
    }
    if (status != CUBLAS_STATUS_SUCCESS) {
        q.fail(p->status_string(status));
    }
}
