// cuDNN's backend API, found at run time so that neither a build nor a host needs cuDNN.
//
// The numbers are those of cudnn_graph.h, which cuDNN keeps through a major version.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"

namespace ringattn::kernels::cudnn {

enum class DescriptorType {
  kPointwise = 0,
  kEngineConfig = 3,
  kEngineHeuristics = 4,
  kExecutionPlan = 5,
  kPointwiseOperation = 13,
  kOperationGraph = 15,
  kVariantPack = 16,
  kTensor = 17,
  kMatmul = 18,
  kMatmulOperation = 19,
  kReduction = 21,
  kReductionOperation = 22,
};

enum class Attribute {
  kPointwiseMode = 0,
  kPointwiseMathType = 1,
  kPointwiseAxis = 9,
  kHeuristicsMode = 200,
  kHeuristicsGraph = 201,
  kHeuristicsResults = 202,
  kPlanHandle = 400,
  kPlanEngineConfig = 401,
  kPlanWorkspaceSize = 402,
  kPointwiseDescriptor = 750,
  kPointwiseX = 751,
  kPointwiseB = 752,
  kPointwiseY = 753,
  kPointwiseT = 758,
  kGraphHandle = 800,
  kGraphOperations = 801,
  kTensorAlignment = 900,
  kTensorDataType = 901,
  kTensorDimensions = 902,
  kTensorStrides = 903,
  kTensorId = 906,
  kTensorIsVirtual = 907,
  kTensorIsByValue = 908,
  kTensorRaggedOffsets = 913,
  kPackIds = 1000,
  kPackPointers = 1001,
  kPackWorkspace = 1003,
  kMatmulMathType = 1500,
  kMatmulA = 1520,
  kMatmulB = 1521,
  kMatmulC = 1522,
  kMatmulDescriptor = 1523,
  kMatmulRows = 1525,
  kMatmulColumns = 1526,
  kMatmulDepth = 1527,
  kReductionOperator = 1600,
  kReductionMathType = 1601,
  kReductionX = 1610,
  kReductionY = 1611,
  kReductionDescriptor = 1612,
};

enum class DataType { kF32 = 0, kF16 = 2, kI32 = 4, kBF16 = 9, kI64 = 10, kBool = 11 };
enum class Reduction { kSum = 0, kMax = 3 };
enum class Heuristics { kModeA = 3 };
enum class Pointwise {
  kAdd = 0,
  kMultiply = 1,
  kDivide = 6,
  kSubtract = 9,
  kExp = 13,
  kLog = 15,
  kAtLeast = 303,
  kBelow = 304,
  kAnd = 400,
  kIndex = 501,
  kSelect = 601,
};

// Whether the loader finds cuDNN 9, in version 9.19 or later. All that follows needs that.
bool IsInstalled();

// For the calling thread's GPU. It lasts as long as the process.
using Handle = struct HandleState*;
absl::StatusOr<Handle> CreateHandle();

// Copies refer to the same descriptor, which keeps alive those that it was given. It remembers
// its own first failure or theirs, so a chain of calls needs one check at its end.
class Descriptor {
 public:
  explicit Descriptor(DescriptorType type);

  Descriptor& Set(Attribute name, bool value);
  Descriptor& Set(Attribute name, int64_t value);
  Descriptor& Set(Attribute name, std::span<const int64_t> values);
  Descriptor& Set(Attribute name, std::span<const void* const> pointers);
  Descriptor& Set(Attribute name, DataType value);
  Descriptor& Set(Attribute name, Heuristics value);
  Descriptor& Set(Attribute name, Pointwise value);
  Descriptor& Set(Attribute name, Reduction value);
  Descriptor& Set(Attribute name, Handle handle);
  Descriptor& Set(Attribute name, const Descriptor& other);
  Descriptor& Set(Attribute name, std::span<const Descriptor> others);
  Descriptor& Finalize();

  absl::Status status() const;
  absl::StatusOr<int64_t> GetInteger(Attribute name) const;
  absl::StatusOr<std::vector<Descriptor>> GetUpTo(int count, DescriptorType type,
                                                  Attribute name) const;

  // Queues an execution plan, on the tensors of a variant pack.
  absl::Status Execute(Handle handle, const Descriptor& pack, cudaStream_t stream) const;

 private:
  struct State;

  Descriptor& SetArray(Attribute name, int type, size_t count, const void* values);

  std::shared_ptr<State> state_;
};

}  // namespace ringattn::kernels::cudnn
