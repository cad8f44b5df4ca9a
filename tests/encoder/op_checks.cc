#include "tests/encoder/op_checks.h"

#include <cmath>
#include <complex>
#include <numbers>
#include <numeric>

#include "kernels/convert.h"
#include "kernels/encoder/fp8.h"
#include "kernels/encoder/ops.h"
#include "tests/support/reference.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

using kernels::Activation;
using kernels::Buffer;
using kernels::NormKind;
using kernels::Reduction;

constexpr float kEpsilon = 0.1F;

double Activated(Activation activation, double x) {
  if (activation == Activation::kRelu) return std::max(x, 0.0);
  if (activation == Activation::kSilu) return x / (1 + std::exp(-x));
  if (activation == Activation::kGelu) return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2;
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

void Standardize(NormKind kind, std::span<double> x) {
  const double mean = kind == NormKind::kRms ? 0 : std::reduce(x.begin(), x.end()) / x.size();
  const double squares = std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / x.size();
  for (double& value : x) value = (value - mean) / std::sqrt(squares - mean * mean + kEpsilon);
}

// An empty one is null, and reads as zeros.
struct Operand {
  std::vector<float> host;
  Buffer buffer;

  void* data() const { return buffer.data(); }
  double operator[](int64_t i) const { return host.empty() ? 0 : host[i]; }
};

// A product, and what follows it.
struct Fused {
  enum Kind { kActivate, kGate, kRotate, kAccumulate } kind;
  int outputs = 0;
  int head_size = 0;
  bool extras = true;  // A bias, and the norm of each head.
  bool fp8 = false;
  bool in_blocks = false;
  bool fp8_out = false;
};

// Rounding to E4M3's 4 bits is off by at most 2^-4 of a value, and by half of that on average.
constexpr double kFp8Rounding = 0x1p-5;

class OpChecks {
 public:
  OpChecks(kernels::Device& device, kernels::EncoderOps& ops, DType dtype, int rows, int width)
      : device_(device), ops_(ops), dtype_(dtype), rows_(rows), width_(width) {}

  void Embed(bool with_positions, bool with_types) {
    const Operand words = Random(11 * width_);
    const Operand positions = with_positions ? Random(5 * width_) : Operand();
    const Operand types = with_positions ? Random(5 * width_) : Operand();
    std::vector<int32_t> ids;
    std::vector<int32_t> places;
    std::vector<double> want;
    for (int row = 0; row < rows_; ++row) {
      ids.push_back(row * 7 % 11);
      places.push_back(row % 5);
      for (int i = 0; i < width_; ++i) {
        want.push_back(words[ids[row] * width_ + i] + positions[places[row] * width_ + i] +
                       types[(with_types ? places[row] * width_ : 0) + i]);
      }
    }
    ASSERT_OK_AND_ASSIGN(const Buffer on_device, device_.AllocateFrom<int32_t>(ids));
    ASSERT_OK_AND_ASSIGN(const Buffer places_on_device, device_.AllocateFrom<int32_t>(places));
    const Buffer out = Poisoned(want.size() * SizeOf(dtype_));
    ASSERT_OK(
        ops_.Embed({rows_, width_, on_device.data<int32_t>(), places_on_device.data<int32_t>(),
                    with_types ? places_on_device.data<int32_t>() : nullptr, words.data(),
                    positions.data(), types.data(), out.data()}));
    ExpectNear("Embed", dtype_, out, want);
  }

  void Linear(int outputs, bool with_bias, std::optional<Activation> activation = std::nullopt) {
    const Operand in = Random(rows_ * width_);
    const Operand weight = Random(outputs * width_, /*scale=*/0.125F);
    const Operand bias = with_bias ? Random(outputs) : Operand();
    std::vector<double> want = Product(in, weight, bias, outputs);
    for (double& sum : want) sum = activation ? Activated(*activation, sum) : sum;
    const Buffer out = Poisoned(want.size() * SizeOf(dtype_));
    ASSERT_OK(ops_.Linear(
        {rows_, width_, outputs, in.data(), weight.data(), bias.data(), out.data(), activation}));
    ExpectNear(activation ? "Linear with an activation" : "Linear", dtype_, out, want);
  }

  // In FP8 the reference takes the very same operands, so only the sums' rounding is left.
  void Linear(const Fused& fused) {
    SCOPED_TRACE(testing::Message()
                 << "kind " << fused.kind << ", " << fused.outputs << " outputs, FP8 " << fused.fp8
                 << fused.in_blocks << fused.fp8_out);
    const int outputs = fused.outputs;
    Operand in = Random(rows_ * width_);
    Operand weight = Random(outputs * width_, /*scale=*/0.125F);
    const Operand bias = fused.extras ? Random(outputs) : Operand();
    const Buffer in_scales =
        fused.fp8 ? ToFp8(in, fused.in_blocks ? kernels::kFp8Block : width_) : Buffer();
    const Buffer weight_scales = fused.fp8 ? ToFp8(weight, width_) : Buffer();
    std::vector<double> want = Product(in, weight, bias, outputs);
    const Operand out = Random(rows_ * outputs);
    const Buffer room = Poisoned(want.size() * SizeOf(dtype_));
    const Buffer angles = Poisoned(rows_ * fused.head_size * sizeof(float));
    const Operand norm_weights = fused.extras ? Random(2 * fused.head_size) : Operand();
    kernels::LinearArgs args = {rows_,         width_,      outputs,   in.data(),
                                weight.data(), bias.data(), out.data()};
    args.weight_scales = weight_scales.data<float>();
    args.in_scales = in_scales.data<float>();
    args.in_blocks = fused.in_blocks;

    if (fused.kind == Fused::kAccumulate) {
      args.accumulate = true;
      for (size_t i = 0; i < want.size(); ++i) want[i] += out[i];
    } else if (fused.kind == Fused::kRotate) {
      args.rotate = {0,
                     outputs / fused.head_size - 2,
                     1,
                     fused.head_size,
                     angles.data<float>(),
                     norm_weights.data(),
                     kEpsilon};
      Rotated(*args.rotate, angles, norm_weights, want);
    } else {
      args.activation = Activation::kSilu;
      if (fused.kind == Fused::kGate) args.before_gate = room.data();
      const int width = args.gated() ? outputs / 2 : outputs;
      for (int i = 0; i < rows_ * width; ++i) {
        const int at = i / width * outputs + i % width;
        want[i] = Activated(Activation::kSilu, want[at]) * (args.gated() ? want[at + width] : 1);
      }
      want.resize(rows_ * width);
    }

    const Buffer out_scales = Poisoned(want.size() * sizeof(float));
    if (fused.fp8_out) args.out_scales = out_scales.data<float>();
    ASSERT_OK(ops_.Linear(args));
    if (fused.fp8_out) return ExpectNearInFp8(out.buffer, out_scales, kernels::kFp8Block, want);
    // FP8's sums pass through bf16, after the tensor cores have kept 14 bits of each.
    // A gate rounds both of its inputs, and its result.
    ExpectNear("A fused product", dtype_, out.buffer, want, fused.fp8 ? 0x1p-7 : 0,
               args.gated() ? 3 : 1);
  }

  void Quantize(std::optional<NormKind> kind) {
    const Operand in = Random(rows_ * width_, /*scale=*/64);
    const Operand weight = Random(width_);
    const Buffer out = Poisoned(rows_ * width_);
    const Buffer scales = Poisoned(rows_ * sizeof(float));
    const kernels::Fp8Rows rows = {out.data(), scales.data<float>()};
    std::vector<double> want(in.host.begin(), in.host.end());
    for (int first = 0; kind && first < rows_ * width_; first += width_) {
      Standardize(*kind, std::span(want).subspan(first, width_));
      for (int i = 0; i < width_; ++i) want[first + i] *= weight[i];
    }
    ASSERT_OK(kind ? ops_.Norm({.rows = rows_,
                                .width = width_,
                                .kind = *kind,
                                .epsilon = kEpsilon,
                                .in = in.data(),
                                .weight = weight.data(),
                                .quantized = rows})
                   : ops_.Quantize({rows_, width_, in.data(), rows}));
    ExpectNearInFp8(out, scales, width_, want);
  }

  // The outputs overwrite the inputs, as they do in a model.
  void Norm(NormKind kind, bool with_residual, bool with_sum) {
    const Operand in = Random(rows_ * width_);
    const Operand residual = with_residual ? Random(rows_ * width_) : Operand();
    const Operand weight = Random(width_);
    const Operand bias = kind == NormKind::kLayer ? Random(width_) : Operand();
    std::vector<double> sum(rows_ * width_);
    for (int i = 0; i < rows_ * width_; ++i) sum[i] = in[i] + residual[i];
    std::vector<double> want = sum;
    for (int first = 0; first < rows_ * width_; first += width_) {
      Standardize(kind, std::span(want).subspan(first, width_));
      for (int i = 0; i < width_; ++i) want[first + i] = want[first + i] * weight[i] + bias[i];
    }
    const Operand& out = with_sum ? residual : in;
    ASSERT_OK(ops_.Norm({rows_, width_, kind, kEpsilon, in.data(), residual.data(), weight.data(),
                         bias.data(), with_sum ? in.data() : nullptr, out.data()}));
    ExpectNear("Norm", dtype_, out.buffer, want);
    if (with_sum) ExpectNear("Norm's sum", dtype_, in.buffer, sum);
  }

  void Gate(Activation activation) {
    // Outliers are far outside the range of exp. They would swamp the error, so they go alone.
    for (const float scale : {2.0F, 1024.0F}) {
      std::vector<float> values = RandomValues(dtype_, rows_ * 2 * width_, ++seed_);
      for (int i = 0; i < std::ssize(values); ++i) values[i] *= i / width_ % 2 == 0 ? scale : 1;
      const Operand in = Upload(std::move(values));
      std::vector<double> want;
      for (int first = 0; first < rows_ * 2 * width_; first += 2 * width_) {
        for (int i = first; i < first + width_; ++i) {
          want.push_back(Activated(activation, in[i]) * in[i + width_]);
        }
      }
      const Buffer out = Poisoned(want.size() * SizeOf(dtype_));
      ASSERT_OK(ops_.Gate({rows_, width_, activation, in.data(), out.data()}));
      ExpectNear("Gate", dtype_, out, want);
    }
  }

  void Rotate(int size, bool with_norm) {
    SCOPED_TRACE(testing::Message() << "heads of " << size);
    constexpr int kHeads = 4;
    constexpr int kKvHeads = 1;
    const Buffer angles = Poisoned(rows_ * size * sizeof(float));
    const Operand qkv = Random(rows_ * (kHeads + 2 * kKvHeads) * size);
    const Operand weights = with_norm ? Random(2 * size) : Operand();
    const kernels::RotateArgs args = {
        rows_, kHeads, kKvHeads, size, angles.data<float>(), weights.data(), kEpsilon, qkv.data()};
    std::vector<double> want(qkv.host.begin(), qkv.host.end());
    Rotated(args, angles, weights, want);
    ASSERT_OK(ops_.Rotate(args));
    ExpectNear("Rotate", dtype_, qkv.buffer, want);
  }

  void ReduceRows(Reduction reduction) {
    const Operand in = Random(rows_ * width_);
    const std::vector<kernels::RowRange> ranges = {
        {0, rows_, 1}, {rows_ - 1, 1, 9}, {rows_ / 3, (rows_ + 1) / 2, 3}};
    std::vector<double> want;
    for (const kernels::RowRange& range : ranges) {
      for (int i = 0; i < width_; ++i) {
        double total = reduction == Reduction::kMax ? -1e30 : 0;
        for (int64_t row = 0; row < range.count; ++row) {
          const double x = in[(range.first + row) * width_ + i];
          const double weight = reduction == Reduction::kWeightedSum ? range.weight + row : 1;
          total = reduction == Reduction::kMax ? std::max(total, x) : total + weight * x;
        }
        want.push_back(total);
      }
    }
    ASSERT_OK_AND_ASSIGN(const Buffer on_device, device_.AllocateFrom<kernels::RowRange>(ranges));
    const Buffer out = Poisoned(want.size() * sizeof(float));
    ASSERT_OK(ops_.ReduceRows({std::ssize(ranges), width_, reduction,
                               on_device.data<kernels::RowRange>(), in.data(), out.data<float>()}));
    ExpectNear("ReduceRows", DType::kF32, out, want);
  }

 private:
  std::vector<double> Product(const Operand& in, const Operand& weight, const Operand& bias,
                              int outputs) const {
    std::vector<double> sums;
    for (int row = 0; row < rows_; ++row) {
      for (int column = 0; column < outputs; ++column) {
        double sum = bias[column];
        for (int i = 0; i < width_; ++i) sum += in[row * width_ + i] * weight[column * width_ + i];
        sums.push_back(sum);
      }
    }
    return sums;
  }

  // Fills `angles`, and applies them to `qkv`.
  void Rotated(const kernels::RotateArgs& args, const Buffer& angles, const Operand& weights,
               std::span<double> qkv) {
    const int size = args.head_size;
    const int pairs = size / 2;
    std::vector<double> turns;
    FillAngles(pairs, angles, turns);
    for (int row = 0; row < rows_; ++row) {
      for (int head = 0; head < args.heads + args.kv_heads; ++head) {
        const auto x = qkv.subspan((row * (args.heads + 2 * args.kv_heads) + head) * size, size);
        if (!weights.host.empty()) {
          Standardize(NormKind::kRms, x);
          for (int i = 0; i < size; ++i) x[i] *= weights[(head < args.heads ? 0 : size) + i];
        }
        for (int i = 0; i < pairs; ++i) {
          const auto turned = std::complex(x[i], x[pairs + i]) *
                              std::complex(turns[row * size + i], turns[row * size + pairs + i]);
          x[i] = turned.real();
          x[pairs + i] = turned.imag();
        }
      }
    }
  }

  // Rounds the operand, and gives its scales as [blocks, rows]. They differ from block to block.
  Buffer ToFp8(Operand& operand, int block) {
    const size_t rows = operand.host.size() / width_;
    std::vector<uint8_t> codes(operand.host.size());
    std::vector<float> scales(codes.size() / block);
    for (size_t at = 0; at < codes.size(); at += block) {
      const auto values = std::span(operand.host).subspan(at, block);
      const float scale =
          kernels::Fp8Scale(kernels::LargestMagnitude(values)) * (1 + at / block % 5);
      scales[at % width_ / block * rows + at / width_] = scale;
      kernels::ToFp8(values, scale, &codes[at]);
      for (int i = 0; i < block; ++i) values[i] = scale * kernels::FromFp8(codes[at + i]);
    }
    operand.buffer = device_.AllocateFrom<uint8_t>(codes).value();
    return device_.AllocateFrom<float>(scales).value();
  }

  void ExpectNearInFp8(const Buffer& values, const Buffer& scales, int block,
                       std::span<const double> want) {
    const size_t width = want.size() / rows_;
    std::vector<uint8_t> codes(want.size());
    std::vector<float> by_block(want.size() / block);
    ASSERT_OK(device_.Download(codes.data(), values.data(), std::ssize(codes)));
    ASSERT_OK(device_.Download(by_block.data(), scales.data(), by_block.size() * sizeof(float)));
    std::vector<float> got(want.size());
    for (size_t i = 0; i < got.size(); ++i) {
      got[i] = by_block[i % width / block * rows_ + i / width] * kernels::FromFp8(codes[i]);
    }
    EXPECT_LE(RelativeError(got, want), kFp8Rounding);
  }

  // At positions of up to a million, where a careless sine has no correct digit.
  void FillAngles(int pairs, const Buffer& angles, std::vector<double>& want) {
    kernels::AngleArgs args = {rows_, pairs, /*amplitude=*/1.25F, nullptr, angles.data<float>()};
    for (int i = 0; i < pairs; ++i) args.frequencies[i] = std::pow(1e6, -1.0 * i / pairs);
    std::vector<int32_t> positions;
    for (int row = 0; row < rows_; ++row) {
      positions.push_back((row + 1) * 77'777 % (1 << 20));
      for (int i = 0; i < 2 * pairs; ++i) {
        const double angle = static_cast<float>(positions[row]) * args.frequencies[i % pairs];
        want.push_back(args.amplitude * (i < pairs ? std::cos(angle) : std::sin(angle)));
      }
    }
    const Buffer on_device = device_.AllocateFrom<int32_t>(positions).value();
    args.positions = on_device.data<int32_t>();
    ASSERT_OK(ops_.FillAngles(args));
    ExpectNear("FillAngles", DType::kF32, angles, want);
  }

  Operand Random(int64_t count, float scale = 1) {
    std::vector<float> values = RandomValues(dtype_, count, ++seed_);
    for (float& value : values) value *= scale;
    return Upload(std::move(values));
  }

  Operand Upload(std::vector<float> values) {
    const int64_t count = std::ssize(values);
    Operand operand = {.host = std::move(values)};
    std::vector<std::byte> stored(count * SizeOf(dtype_));
    kernels::FromFloat(dtype_, operand.host.data(), stored.data(), count);
    kernels::ToFloat(dtype_, stored.data(), operand.host.data(), count);
    operand.buffer = device_.AllocateFrom<std::byte>(stored).value();
    return operand;
  }

  // Filled with NaN, so that a missed write fails.
  Buffer Poisoned(int64_t bytes) {
    Buffer buffer = device_.Allocate(bytes).value();
    EXPECT_OK(device_.Fill(buffer.data(), 0xFF, bytes));
    return buffer;
  }

  // Each rounding to 16 bits adds an independent error. The bound for fp32 is far below TF32's
  // error of 3e-4.
  void ExpectNear(const char* op, DType dtype, const Buffer& buffer, std::span<const double> want,
                  double least_bound = 0, int roundings = 1) {
    std::vector<std::byte> stored(want.size() * SizeOf(dtype));
    ASSERT_OK(device_.Download(stored.data(), buffer.data(), std::ssize(stored)));
    std::vector<float> got(want.size());
    kernels::ToFloat(dtype, stored.data(), got.data(), std::ssize(got));
    const double bound = dtype == DType::kF32 ? 2e-6 : dtype == DType::kF16 ? 0x1p-11 : 0x1p-8;
    EXPECT_LE(RelativeError(got, want), std::max(std::sqrt(roundings) * bound, least_bound)) << op;
  }

  kernels::Device& device_;
  kernels::EncoderOps& ops_;
  const DType dtype_;
  const int rows_;
  const int width_;
  uint64_t seed_ = 0;
};

}  // namespace

void ExpectFp8MatchesReference(DType dtype, int rows, int width) {
  SCOPED_TRACE(testing::Message() << rows << " rows of " << width << " in " << Name(dtype));
  ASSERT_OK_AND_ASSIGN(const auto device, kernels::OpenDevice({.kind = DeviceKind::kCuda}));
  if (!MultipliesInFp8(device->info(), dtype, width, 256))
    GTEST_SKIP() << "FP8 needs a Hopper GPU and 16 bits";
  ASSERT_OK_AND_ASSIGN(const auto ops, kernels::EncoderOps::Create(*device, dtype));
  OpChecks checks(*device, *ops, dtype, rows, width);
  for (const bool blocks : {false, true}) {
    checks.Linear({.kind = Fused::kAccumulate, .outputs = 208, .fp8 = true, .in_blocks = blocks});
  }
  for (const bool fp8_out : {false, true}) {
    checks.Linear({.kind = Fused::kActivate, .outputs = 384, .fp8 = true, .fp8_out = fp8_out});
    checks.Linear({.kind = Fused::kGate, .outputs = 512, .fp8 = true, .fp8_out = fp8_out});
  }
  checks.Linear({.kind = Fused::kRotate, .outputs = 320, .head_size = 64, .fp8 = true});
  checks.Linear({.kind = Fused::kRotate, .outputs = 240, .head_size = 80, .fp8 = true});
  checks.Quantize(std::nullopt);
  for (const NormKind kind : {NormKind::kLayer, NormKind::kRms}) checks.Quantize(kind);
}

void ExpectOpsMatchReference(DeviceKind kind, DType dtype, int rows, int width,
                             bool batch_invariant) {
  SCOPED_TRACE(testing::Message() << rows << " rows of " << width << " in " << Name(dtype));
  ASSERT_OK_AND_ASSIGN(const auto device, kernels::OpenDevice({.kind = kind}));
  ASSERT_OK_AND_ASSIGN(const auto ops,
                       kernels::EncoderOps::Create(*device, dtype, batch_invariant));
  OpChecks checks(*device, *ops, dtype, rows, width);
  checks.Linear({.kind = Fused::kAccumulate, .outputs = 72});
  checks.Linear({.kind = Fused::kGate, .outputs = 272});
  checks.Linear({.kind = Fused::kGate, .outputs = 24, .extras = false});
  for (const int size : {16, 24, 128, 256}) {
    checks.Linear(
        {.kind = Fused::kRotate, .outputs = 3 * size, .head_size = size, .extras = size != 16});
  }
  checks.Linear(/*outputs=*/200, /*with_bias=*/true);
  checks.Linear(/*outputs=*/13, /*with_bias=*/true);
  checks.Linear(/*outputs=*/24, /*with_bias=*/false);
  for (const Activation activation :
       {Activation::kGelu, Activation::kGeluTanh, Activation::kRelu, Activation::kSilu}) {
    checks.Linear(/*outputs=*/128, /*with_bias=*/activation != Activation::kRelu, activation);
    checks.Linear(/*outputs=*/77, /*with_bias=*/true, activation);
    checks.Gate(activation);
  }
  for (const NormKind kind : {NormKind::kLayer, NormKind::kRms}) {
    checks.Norm(kind, /*with_residual=*/false, /*with_sum=*/false);
    checks.Norm(kind, /*with_residual=*/true, /*with_sum=*/false);
    checks.Norm(kind, /*with_residual=*/true, /*with_sum=*/true);
  }
  for (const bool with_extras : {false, true}) {
    for (const bool with_types : {false, true}) checks.Embed(with_extras, with_types);
    for (const int size : {2, 16, 80, 128, 250, 256}) checks.Rotate(size, with_extras);
  }
  for (const Reduction reduction : {Reduction::kSum, Reduction::kWeightedSum, Reduction::kMax}) {
    checks.ReduceRows(reduction);
  }
}

}  // namespace ringattn::test
