#include "kernels/cuda/matmul.h"

#include <cublasLt.h>

#include <bit>
#include <map>
#include <memory>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/runtime.h"

#define RETURN_IF_CUBLAS_ERROR(call) RETURN_IF_ERROR(CublasToStatus(call, #call))

namespace ringattn::kernels::cuda {
namespace {

absl::Status CublasToStatus(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return {status == CUBLAS_STATUS_ALLOC_FAILED    ? absl::StatusCode::kResourceExhausted
          : status == CUBLAS_STATUS_NOT_SUPPORTED ? absl::StatusCode::kUnimplemented
                                                  : absl::StatusCode::kInternal,
          absl::StrCat(what, ": ", cublasLtGetStatusString(status))};
}

struct DestroyLt {
  void operator()(cublasLtMatmulDesc_t product) const { cublasLtMatmulDescDestroy(product); }
  void operator()(cublasLtMatrixLayout_t layout) const { cublasLtMatrixLayoutDestroy(layout); }
  void operator()(cublasLtMatmulPreference_t limits) const {
    cublasLtMatmulPreferenceDestroy(limits);
  }
};
using Product = std::unique_ptr<cublasLtMatmulDescOpaque_t, DestroyLt>;
using Layout = std::unique_ptr<cublasLtMatrixLayoutOpaque_t, DestroyLt>;
using Limits = std::unique_ptr<cublasLtMatmulPreferenceOpaque_t, DestroyLt>;

template <typename T>
cublasStatus_t Set(cublasLtMatmulDesc_t product, cublasLtMatmulDescAttributes_t key, T value) {
  return cublasLtMatmulDescSetAttribute(product, key, &value, sizeof(value));
}
template <typename T>
cublasStatus_t Set(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t key, T value) {
  return cublasLtMatrixLayoutSetAttribute(layout, key, &value, sizeof(value));
}
template <typename T>
cublasStatus_t Set(cublasLtMatmulPreference_t limits, cublasLtMatmulPreferenceAttributes_t key,
                   T value) {
  return cublasLtMatmulPreferenceSetAttribute(limits, key, &value, sizeof(value));
}

// A GPU's handle lasts as long as the process, since destroying one waits for the whole GPU.
absl::StatusOr<cublasLtHandle_t> HandleOfCurrentGpu(int ordinal) {
  static std::mutex mutex;
  static auto& handles = *new std::map<int, cublasLtHandle_t>;
  const std::lock_guard lock(mutex);
  if (!handles.contains(ordinal)) {
    cublasLtHandle_t handle = nullptr;
    RETURN_IF_CUBLAS_ERROR(cublasLtCreate(&handle));
    handles[ordinal] = handle;
  }
  return handles[ordinal];
}

// cuBLAS is column-major, so it sees each matrix transposed, and multiplies right by left.
absl::StatusOr<Layout> DescribeLayout(const Matmul& matmul, int64_t rows, int64_t columns,
                                      int64_t batch_stride) {
  constexpr cudaDataType_t kTypes[] = {CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF};
  cublasLtMatrixLayout_t raw = nullptr;
  RETURN_IF_CUBLAS_ERROR(cublasLtMatrixLayoutCreate(&raw, kTypes[static_cast<int>(matmul.dtype)],
                                                    columns, rows, columns));
  Layout layout(raw);
  if (matmul.batch > 1) {
    RETURN_IF_CUBLAS_ERROR(Set(raw, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, matmul.batch));
    RETURN_IF_CUBLAS_ERROR(Set(raw, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, batch_stride));
  }
  return layout;
}

absl::StatusOr<Product> DescribeProduct(const Matmul& matmul) {
  cublasLtMatmulDesc_t raw = nullptr;
  RETURN_IF_CUBLAS_ERROR(cublasLtMatmulDescCreate(&raw, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  Product product(raw);
  if (matmul.right_transposed) {
    RETURN_IF_CUBLAS_ERROR(Set(raw, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T));
  }
  constexpr cublasLtEpilogue_t kEpilogues[][2] = {
      {CUBLASLT_EPILOGUE_DEFAULT, CUBLASLT_EPILOGUE_BIAS},
      {CUBLASLT_EPILOGUE_RELU, CUBLASLT_EPILOGUE_RELU_BIAS},
      {CUBLASLT_EPILOGUE_GELU, CUBLASLT_EPILOGUE_GELU_BIAS}};
  RETURN_IF_CUBLAS_ERROR(
      Set(raw, CUBLASLT_MATMUL_DESC_EPILOGUE,
          kEpilogues[static_cast<int>(matmul.epilogue)][matmul.bias != nullptr]));
  if (matmul.bias != nullptr) {
    RETURN_IF_CUBLAS_ERROR(Set(raw, CUBLASLT_MATMUL_DESC_BIAS_POINTER, matmul.bias));
  }
  return product;
}

absl::StatusOr<Limits> DescribeLimits(uint64_t workspace_bytes, bool may_split) {
  cublasLtMatmulPreference_t raw = nullptr;
  RETURN_IF_CUBLAS_ERROR(cublasLtMatmulPreferenceCreate(&raw));
  Limits limits(raw);
  RETURN_IF_CUBLAS_ERROR(Set(raw, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes));
  // The other schemes round the parts of a split product to the output's type.
  const uint32_t schemes =
      may_split ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE : CUBLASLT_REDUCTION_SCHEME_NONE;
  RETURN_IF_CUBLAS_ERROR(Set(raw, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, schemes));
  return limits;
}

struct Described {
  cublasLtHandle_t handle = nullptr;
  Product product;
  Layout left;
  Layout right;
  Layout out;
};

absl::StatusOr<Described> Describe(const Device& device, const Matmul& matmul) {
  Described all;
  ASSIGN_OR_RETURN(all.handle, HandleOfCurrentGpu(device.info().ordinal));
  ASSIGN_OR_RETURN(all.product, DescribeProduct(matmul));
  const auto [right_rows, right_columns] = matmul.right_transposed
                                               ? std::pair(matmul.columns, matmul.depth)
                                               : std::pair(matmul.depth, matmul.columns);
  ASSIGN_OR_RETURN(all.left,
                   DescribeLayout(matmul, matmul.rows, matmul.depth, matmul.left.batch_stride));
  ASSIGN_OR_RETURN(all.right,
                   DescribeLayout(matmul, right_rows, right_columns, matmul.right.batch_stride));
  ASSIGN_OR_RETURN(all.out,
                   DescribeLayout(matmul, matmul.rows, matmul.columns, matmul.out.batch_stride));
  return all;
}

// cuBLASLt caches these answers itself.
absl::StatusOr<std::vector<Algorithm>> Search(const Matmul& matmul, const Described& all,
                                              int64_t workspace_bytes, int count, bool may_split) {
  ASSIGN_OR_RETURN(const Limits limits, DescribeLimits(workspace_bytes, may_split));
  std::vector<cublasLtMatmulHeuristicResult_t> results(count);
  int found = 0;
  const cublasStatus_t search = cublasLtMatmulAlgoGetHeuristic(
      all.handle, all.product.get(), all.right.get(), all.left.get(), all.out.get(), all.out.get(),
      limits.get(), count, results.data(), &found);
  if (search != CUBLAS_STATUS_SUCCESS || found == 0) {
    return absl::InternalError(absl::StrCat("cuBLASLt has no kernel for a product of ", matmul.rows,
                                            " x ", matmul.depth, " x ", matmul.columns, " in ",
                                            std::string(Name(matmul.dtype)), ": ",
                                            cublasLtGetStatusString(search)));
  }
  std::vector<Algorithm> algorithms(found);
  for (int i = 0; i < found; ++i) algorithms[i] = std::bit_cast<Algorithm>(results[i].algo);
  return algorithms;
}

}  // namespace

absl::StatusOr<std::vector<Algorithm>> AlgorithmsFor(Device& device, const Matmul& matmul,
                                                     int64_t workspace_bytes, int count,
                                                     bool may_split) {
  Activate(device);
  ASSIGN_OR_RETURN(const Described all, Describe(device, matmul));
  return Search(matmul, all, workspace_bytes, count, may_split);
}

absl::Status Multiply(Device& device, const Matmul& matmul, const Buffer& workspace,
                      const Algorithm* algorithm) {
  if (matmul.rows == 0) return absl::OkStatus();
  cudaStream_t stream = Activate(device);
  ASSIGN_OR_RETURN(const Described all, Describe(device, matmul));
  std::vector<Algorithm> found;
  if (algorithm == nullptr) {
    ASSIGN_OR_RETURN(found, Search(matmul, all, workspace.size(), 1, /*may_split=*/true));
    algorithm = found.data();
  }
  const auto chosen = std::bit_cast<cublasLtMatmulAlgo_t>(*algorithm);
  const float alpha = 1;
  const float beta = matmul.accumulate ? 1 : 0;
  return CublasToStatus(
      cublasLtMatmul(all.handle, all.product.get(), &alpha, matmul.right.data, all.right.get(),
                     matmul.left.data, all.left.get(), &beta, matmul.out.data, all.out.get(),
                     matmul.out.data, all.out.get(), &chosen, workspace.data(), workspace.size(),
                     stream),
      "cublasLtMatmul");
}

}  // namespace ringattn::kernels::cuda
