// The encoder's operations on a CPU. 16-bit tensors are widened to fp32 a tile at a time.
#include <cblas.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/arithmetic.h"
#include "kernels/convert.h"
#include "kernels/cpu/parallel.h"
#include "kernels/encoder/backends.h"
#include "kernels/encoder/cpu_math.h"

namespace ringattn::kernels {
namespace {

// One thread's piece of a product. It does not depend on the number of threads, so nor do the bits.
constexpr int64_t kTileRows = 512;
constexpr int64_t kTileColumns = 192;

constexpr int64_t kRowsPerTask = 32;

void Turn(float* head, const float* angles, int64_t pairs) {
  for (int64_t i = 0; i < pairs; ++i) {
    const float x = head[i];
    const float y = head[pairs + i];
    head[i] = x * angles[i] - y * angles[pairs + i];
    head[pairs + i] = y * angles[i] + x * angles[pairs + i];
  }
}

void Fold(Reduction reduction, float weight, const float* row, float* total, int64_t width) {
  if (reduction == Reduction::kSum) {
    encoder_math::Add(total, row, width);
  } else if (reduction == Reduction::kWeightedSum) {
    for (int64_t i = 0; i < width; ++i) total[i] += weight * row[i];
  } else {
    for (int64_t i = 0; i < width; ++i) {
      if (row[i] > total[i] || std::isnan(row[i])) total[i] = row[i];
    }
  }
}

class CpuOps final : public EncoderOps {
 public:
  CpuOps(int threads, DType dtype, bool batch_invariant)
      : threads_(threads), dtype_(dtype), batch_invariant_(batch_invariant), scratch_(threads) {}

  absl::Status Embed(const EmbedArgs& args) override {
    const int64_t width = args.width;
    ForEachRow(args.rows, [&](int64_t row, Scratch& scratch) {
      float* sum = CopyOf(args.words, args.ids[row] * width, width, scratch.result);
      const int64_t type = args.type_ids == nullptr ? 0 : args.type_ids[row];
      Add(sum, args.types, type * width, width, scratch);
      Add(sum, args.positions, args.position_ids[row] * width, width, scratch);
      Store(sum, args.out, row * width, width);
    });
    return absl::OkStatus();
  }

  absl::Status Linear(const LinearArgs& args) override {
    if (args.fp8()) return NoFp8();
    return LinearInSteps(args, [this](const LinearArgs& plain) {
      const int64_t across = CeilDiv(plain.outputs, kTileColumns);
      const int64_t tiles = CeilDiv(plain.rows, kTileRows) * across;
      cpu::ParallelFor(threads_, tiles, [&](int64_t i, int thread) {
        LinearTile(plain, i / across * kTileRows, i % across * kTileColumns, scratch_[thread]);
      });
      return absl::OkStatus();
    });
  }

  absl::Status Quantize(const QuantizeArgs& /*args*/) override { return NoFp8(); }

  absl::Status Norm(const NormArgs& args) override {
    if (args.quantized.values != nullptr) return NoFp8();
    const int64_t width = args.width;
    std::vector<float> wide_weight;
    const float* weight = View(args.weight, 0, width, wide_weight);
    ForEachRow(args.rows, [&](int64_t row, Scratch& scratch) {
      float* values = CopyOf(args.in, row * width, width, scratch.result);
      Add(values, args.residual, row * width, width, scratch);
      if (args.residual != nullptr && args.sum != nullptr) {
        Store(values, args.sum, row * width, width);
      }
      encoder_math::Normalize(args.kind, values, width, weight, args.epsilon);
      Add(values, args.bias, 0, width, scratch);
      Store(values, args.out, row * width, width);
    });
    return absl::OkStatus();
  }

  absl::Status Gate(const GateArgs& args) override {
    const int64_t width = args.width;
    ForEachRow(args.rows, [&](int64_t row, Scratch& scratch) {
      float* gate = CopyOf(args.in, 2 * row * width, width, scratch.result);
      const float* value = View(args.in, (2 * row + 1) * width, width, scratch.left);
      encoder_math::Activate(args.activation, gate, width);
      for (int64_t i = 0; i < width; ++i) gate[i] *= value[i];
      Store(gate, args.out, row * width, width);
    });
    return absl::OkStatus();
  }

  absl::Status FillAngles(const AngleArgs& args) override {
    ForEachRow(args.rows, [&](int64_t row, Scratch&) {
      float* out = args.out + row * 2 * args.pairs;
      for (int i = 0; i < args.pairs; ++i) {
        const float angle = static_cast<float>(args.positions[row]) * args.frequencies[i];
        out[i] = args.amplitude * std::cos(angle);
        out[args.pairs + i] = args.amplitude * std::sin(angle);
      }
    });
    return absl::OkStatus();
  }

  absl::Status Rotate(const RotateArgs& args) override {
    const int64_t size = args.head_size;
    const int64_t turned = (args.heads + args.kv_heads) * size;
    const int64_t stride = turned + args.kv_heads * size;
    std::vector<float> wide_weights;
    const float* weights =
        args.norm_weights == nullptr ? nullptr : View(args.norm_weights, 0, 2 * size, wide_weights);
    ForEachRow(args.rows, [&](int64_t row, Scratch& scratch) {
      float* values = CopyOf(args.qkv, row * stride, turned, scratch.result);
      for (int64_t at = 0; at < turned; at += size) {
        if (weights != nullptr) {
          const float* weight = at < args.heads * size ? weights : weights + size;
          encoder_math::Normalize(NormKind::kRms, values + at, size, weight, args.epsilon);
        }
        Turn(values + at, args.angles + row * size, size / 2);
      }
      Store(values, args.qkv, row * stride, turned);
    });
    return absl::OkStatus();
  }

  absl::Status ReduceRows(const ReduceArgs& args) override {
    const int64_t width = args.width;
    cpu::ParallelFor(threads_, args.count, [&](int64_t i, int thread) {
      const RowRange range = args.ranges[i];
      float* total = args.out + i * width;
      std::fill_n(total, width, args.reduction == Reduction::kMax ? -INFINITY : 0.0F);
      for (int64_t row = 0; row < range.count; ++row) {
        const float* values =
            View(args.in, (range.first + row) * width, width, scratch_[thread].left);
        Fold(args.reduction, static_cast<float>(range.weight + row), values, total, width);
      }
    });
    return absl::OkStatus();
  }

 private:
  struct Scratch {
    std::vector<float> left;
    std::vector<float> right;
    std::vector<float> result;
  };

  void ForEachRow(int64_t rows, absl::FunctionRef<void(int64_t, Scratch&)> body) {
    cpu::ParallelFor(threads_, CeilDiv(rows, kRowsPerTask), [&](int64_t task, int thread) {
      const int64_t end = std::min(rows, (task + 1) * kRowsPerTask);
      for (int64_t row = task * kRowsPerTask; row < end; ++row) body(row, scratch_[thread]);
    });
  }

  void LinearTile(const LinearArgs& args, int64_t row, int64_t column, Scratch& scratch) const {
    const int64_t rows = std::min(kTileRows, args.rows - row);
    const int64_t columns = std::min(kTileColumns, args.outputs - column);
    const int64_t depth = args.inputs;
    const float* in = View(args.in, row * depth, rows * depth, scratch.left);
    const float* weight = View(args.weight, column * depth, columns * depth, scratch.right);
    float* result = Grow(scratch.result, rows * columns);
    if (batch_invariant_) {
      encoder_math::MultiplyRows(in, weight, rows, columns, depth, result);
    } else {  // OpenBLAS chooses its order of summation by the sizes.
      cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, rows, columns, depth, 1, in, depth,
                  weight, depth, 0, result, columns);
    }

    const float* bias =
        args.bias == nullptr ? nullptr : View(args.bias, column, columns, scratch.right);
    for (int64_t i = 0; i < rows; ++i) {
      if (bias != nullptr) encoder_math::Add(result + i * columns, bias, columns);
      if (args.activation) encoder_math::Activate(*args.activation, result + i * columns, columns);
      const int64_t first = (row + i) * args.outputs + column;
      if (args.accumulate) Add(result + i * columns, args.out, first, columns, scratch);
      Store(result + i * columns, args.out, first, columns);
    }
  }

  static float* Grow(std::vector<float>& room, int64_t count) {
    if (std::ssize(room) < count) room.resize(count);
    return room.data();
  }

  // Elements [first, first + count) of `tensor` as fp32, in `room`.
  float* CopyOf(const void* tensor, int64_t first, int64_t count, std::vector<float>& room) const {
    ToFloat(dtype_, static_cast<const std::byte*>(tensor) + first * SizeOf(dtype_),
            Grow(room, count), count);
    return room.data();
  }

  // The same, but in place if they are fp32 already.
  const float* View(const void* tensor, int64_t first, int64_t count,
                    std::vector<float>& room) const {
    if (dtype_ == DType::kF32) return static_cast<const float*>(tensor) + first;
    return CopyOf(tensor, first, count, room);
  }

  // Adds those elements to `to`, unless `tensor` is null.
  void Add(float* to, const void* tensor, int64_t first, int64_t count, Scratch& scratch) const {
    if (tensor != nullptr) encoder_math::Add(to, View(tensor, first, count, scratch.left), count);
  }

  void Store(const float* values, void* tensor, int64_t first, int64_t count) const {
    FromFloat(dtype_, values, static_cast<std::byte*>(tensor) + first * SizeOf(dtype_), count);
  }

  const int threads_;
  const DType dtype_;
  const bool batch_invariant_;
  std::vector<Scratch> scratch_;  // One for each thread.
};

}  // namespace

std::unique_ptr<EncoderOps> CreateCpuEncoderOps(Device& device, DType dtype, bool batch_invariant) {
  return std::make_unique<CpuOps>(device.info().processors, dtype, batch_invariant);
}

}  // namespace ringattn::kernels
