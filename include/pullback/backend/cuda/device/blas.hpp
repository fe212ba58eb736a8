// Dense products, on cuBLASLt.
#pragma once

#include <cublasLt.h>

#include <map>
#include <pullback/backend/cuda/device/runtime.hpp>

namespace pullback::cuda {

inline void check(cublasStatus_t status, std::string_view call) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuda", call, " failed: ", cublasLtGetStatusString(status));
}

namespace blas_detail {

/// False if the call is beyond cuBLASLt's limits.
inline bool is_supported(cublasStatus_t status, std::string_view call) {
  return status != CUBLAS_STATUS_NOT_SUPPORTED && (check(status, call), true);
}

PULLBACK_SHARED inline constinit std::atomic<bool> uses_tf32{false};

inline cudaDataType_t data_type(DType type) {
  return type == DType::Float64    ? CUDA_R_64F
         : type == DType::BFloat16 ? CUDA_R_16BF
         : type == DType::Float16  ? CUDA_R_16F
                                   : CUDA_R_32F;
}

/// All that the choice of an algorithm depends on.
struct Key {
  DenseProduct product;
  std::uint32_t a_alignment, b_alignment, c_alignment;
  bool is_tf32;

  friend auto operator<=>(const Key&, const Key&) = default;
};

/// The bytes, up to 256, that every matrix of a batch is aligned to.
inline std::uint32_t alignment_of(const std::byte* data, Index batch_stride, DType type) {
  const std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(data) | to_size(batch_stride * size_of(type)) | 256;
  return static_cast<std::uint32_t>(bits & ~(bits - 1));
}

/// cuBLAS is column-major, and sees a row-major matrix as its transpose. So it is asked for c^T = b^T a^T.
struct Plan {
  cublasLtMatmulDescOpaque_t operation{};
  cublasLtMatrixLayoutOpaque_t a{}, b{}, c{};
  cublasLtMatmulHeuristicResult_t choice{};
  bool has_choice = false;

  Plan(cublasLtHandle_t handle, const Key& key) {
    const DenseProduct& p = key.product;
    const cublasComputeType_t compute = p.factors == DType::Float64 ? CUBLAS_COMPUTE_64F
                                        : key.is_tf32               ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                                    : CUBLAS_COMPUTE_32F;
    check(cublasLtMatmulDescInit(&operation, compute, data_type(work_type(p.factors))), "cublasLtMatmulDescInit");
    orient(CUBLASLT_MATMUL_DESC_TRANSA, p.b);
    orient(CUBLASLT_MATMUL_DESC_TRANSB, p.a);
    describe(a, p.a, p.factors, p.batch, p.rows, p.depth);
    describe(b, p.b, p.factors, p.batch, p.depth, p.cols);
    describe(c, {true, p.cols, p.rows * p.cols}, p.result, p.batch, p.rows, p.cols);

    cublasLtMatmulPreferenceOpaque_t preference{};
    check(cublasLtMatmulPreferenceInit(&preference), "cublasLtMatmulPreferenceInit");
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)),
            "cublasLtMatmulPreferenceSetAttribute");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{32} << 20);  // what NVIDIA advises for Hopper
    // The other schemes keep partial sums in the result's type.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, key.b_alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, key.a_alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, key.c_alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, key.c_alignment);
    int found = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle, &operation, &b, &a, &c, &c, &preference, 1, &choice, &found);
    has_choice =
        is_supported(status, "cublasLtMatmulAlgoGetHeuristic") && found > 0 && choice.state == CUBLAS_STATUS_SUCCESS;
  }

 private:
  void orient(cublasLtMatmulDescAttributes_t side, const DenseMatrices& matrices) {
    const std::int32_t transposes = matrices.is_row_major ? CUBLAS_OP_N : CUBLAS_OP_T;
    check(cublasLtMatmulDescSetAttribute(&operation, side, &transposes, sizeof(transposes)),
          "cublasLtMatmulDescSetAttribute");
  }

  static void describe(cublasLtMatrixLayoutOpaque_t& layout, const DenseMatrices& matrices, DType type, Index batch,
                       Index rows, Index cols) {
    if (matrices.is_row_major) std::swap(rows, cols);
    check(cublasLtMatrixLayoutInit(&layout, data_type(type), to_size(rows), to_size(cols), matrices.leading),
          "cublasLtMatrixLayoutInit");
    if (batch == 1) return;
    const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
      check(cublasLtMatrixLayoutSetAttribute(&layout, attribute, &value, sizeof(value)),
            "cublasLtMatrixLayoutSetAttribute");
    };
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<std::int32_t>(batch));
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, std::int64_t{matrices.batch_stride});
  }
};

struct Library {
  static constexpr std::size_t most_plans = 4096;

  cublasLtHandle_t handle = nullptr;
  std::mutex mutex;
  std::map<Key, Plan> plans;

  Library() { check(cublasLtCreate(&handle), "cublasLtCreate"); }
};

PULLBACK_SHARED inline Library& library() {
  static Library* const made = new Library;
  return *made;
}

}  // namespace blas_detail

/// Lets dense products of floats round their factors to TF32, which has 10 bits of fraction. It is off at first.
inline void allow_tf32(bool allowed = true) { blas_detail::uses_tf32 = allowed; }
inline bool is_tf32_allowed() { return blas_detail::uses_tf32; }

/// Says whether cuBLASLt took the product. `product.batch` is at most 65,535.
[[nodiscard]] inline bool multiply(const DenseProduct& product, const std::byte* a, const std::byte* b, std::byte* c) {
  using namespace blas_detail;
  const Key key{product, alignment_of(a, product.a.batch_stride, product.factors),
                alignment_of(b, product.b.batch_stride, product.factors),
                alignment_of(c, product.batch > 1 ? product.rows * product.cols : 0, product.result),
                uses_tf32 && product.factors == DType::Float32};
  Library& blas = library();
  const std::lock_guard lock(blas.mutex);
  if (blas.plans.size() == Library::most_plans) blas.plans.clear();
  Plan& plan = blas.plans.try_emplace(key, blas.handle, key).first->second;
  if (!plan.has_choice) return false;

  const std::size_t room = plan.choice.workspaceSize;
  const Counted<Storage> workspace = room > 0 ? allocate(room) : Counted<Storage>();
  const auto run = [&]<class W>(W one) {
    const W zero = 0;
    return cublasLtMatmul(blas.handle, &plan.operation, &one, b, &plan.b, a, &plan.a, &zero, c, &plan.c, c, &plan.c,
                          &plan.choice.algo, room > 0 ? workspace->data : nullptr, room, stream());
  };
  return is_supported(product.factors == DType::Float64 ? run(1.0) : run(1.0F), "cublasLtMatmul");
}

}  // namespace pullback::cuda
