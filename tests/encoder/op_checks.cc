#include "tests/encoder/op_checks.h"

#include <cmath>
#include <complex>
#include <numbers>
#include <numeric>

#include "kernels/convert.h"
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
    std::vector<double> want;
    for (int row = 0; row < rows_; ++row) {
      for (int column = 0; column < outputs; ++column) {
        double sum = bias[column];
        for (int i = 0; i < width_; ++i) sum += in[row * width_ + i] * weight[column * width_ + i];
        want.push_back(activation ? Activated(*activation, sum) : sum);
      }
    }
    const Buffer out = Poisoned(want.size() * SizeOf(dtype_));
    ASSERT_OK(ops_.Linear(
        {rows_, width_, outputs, in.data(), weight.data(), bias.data(), out.data(), activation}));
    ExpectNear(activation ? "Linear with an activation" : "Linear", dtype_, out, want);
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
    const int pairs = size / 2;
    const Buffer angles = Poisoned(rows_ * size * sizeof(float));
    std::vector<double> turns;
    FillAngles(pairs, angles, turns);

    const Operand qkv = Random(rows_ * (kHeads + 2 * kKvHeads) * size);
    const Operand weights = with_norm ? Random(2 * size) : Operand();
    std::vector<double> want(qkv.host.begin(), qkv.host.end());
    for (int row = 0; row < rows_; ++row) {
      for (int head = 0; head < kHeads + kKvHeads; ++head) {
        const auto x = std::span(want).subspan((row * (kHeads + 2 * kKvHeads) + head) * size, size);
        if (with_norm) {
          Standardize(NormKind::kRms, x);
          for (int i = 0; i < size; ++i) x[i] *= weights[head / kHeads * size + i];
        }
        for (int i = 0; i < pairs; ++i) {
          const auto turned = std::complex(x[i], x[pairs + i]) *
                              std::complex(turns[row * size + i], turns[row * size + pairs + i]);
          x[i] = turned.real();
          x[pairs + i] = turned.imag();
        }
      }
    }
    ASSERT_OK(ops_.Rotate({rows_, kHeads, kKvHeads, size, angles.data<float>(), weights.data(),
                           kEpsilon, qkv.data()}));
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

  // A 16-bit result may be rounded once. The bound for fp32 is far below TF32's error of 3e-4.
  void ExpectNear(const char* op, DType dtype, const Buffer& buffer, std::span<const double> want) {
    std::vector<std::byte> stored(want.size() * SizeOf(dtype));
    ASSERT_OK(device_.Download(stored.data(), buffer.data(), std::ssize(stored)));
    std::vector<float> got(want.size());
    kernels::ToFloat(dtype, stored.data(), got.data(), std::ssize(got));
    const double bound = dtype == DType::kF32 ? 2e-6 : dtype == DType::kF16 ? 0x1p-11 : 0x1p-8;
    EXPECT_LE(RelativeError(got, want), bound) << op;
  }

  kernels::Device& device_;
  kernels::EncoderOps& ops_;
  const DType dtype_;
  const int rows_;
  const int width_;
  uint64_t seed_ = 0;
};

}  // namespace

void ExpectOpsMatchReference(DeviceKind kind, DType dtype, int rows, int width) {
  SCOPED_TRACE(testing::Message() << rows << " rows of " << width << " in " << Name(dtype));
  ASSERT_OK_AND_ASSIGN(const auto device, kernels::OpenDevice({.kind = kind}));
  ASSERT_OK_AND_ASSIGN(const auto ops, kernels::EncoderOps::Create(*device, dtype));
  OpChecks checks(*device, *ops, dtype, rows, width);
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
