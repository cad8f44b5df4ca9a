#include "encoder/readout.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "encoder/pooling.h"

namespace ringattn::encoder {
namespace {

constexpr int64_t kRoundVectors = 256;

double Evaluate(Function function, double x) {
  switch (function) {
    case Function::kIdentity:
      break;
    case Function::kTanh:
      return std::tanh(x);
    case Function::kSigmoid:
      return 1 / (1 + std::exp(-x));
    case Function::kGelu:
      return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Function::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Function::kRelu:
      return x < 0 ? 0 : x;
    case Function::kSilu:
      return x / (1 + std::exp(-x));
  }
  return x;
}

}  // namespace

void Apply(Function function, std::span<float> values) {
  if (function == Function::kIdentity) return;
  for (float& value : values) value = static_cast<float>(Evaluate(function, value));
}

absl::StatusOr<Readout> Readout::Load(kernels::Device& device, ReadoutSpec spec, int width,
                                      Tensors* checkpoint, bool batch_invariant) {
  Readout readout;
  readout.device_ = &device;
  readout.widths_ = {width * static_cast<int>(spec.poolings.size())};
  readout.spec_ = std::move(spec);
  if (readout.spec_.steps.empty()) return readout;
  for (const StepSpec& step : readout.spec_.steps) {
    RETURN_IF_ERROR(readout.LoadStep(step, checkpoint));
  }
  const int64_t bytes = kRoundVectors * std::ranges::max(readout.widths_) * sizeof(float);
  ASSIGN_OR_RETURN(readout.ops_, kernels::EncoderOps::Create(device, DType::kF32, batch_invariant));
  ASSIGN_OR_RETURN(readout.in_, device.Allocate(bytes));
  ASSIGN_OR_RETURN(readout.out_, device.Allocate(bytes));
  return readout;
}

absl::Status Readout::LoadStep(const StepSpec& step, Tensors* checkpoint) {
  int width = widths_.back();
  const auto* linear = std::get_if<LinearSpec>(&step.operation);
  if (linear != nullptr && linear->inputs != width) {
    return absl::InvalidArgumentError(
        absl::StrCat((step.folder / "config.json").string(), ": in_features is ", linear->inputs,
                     ", but the module before it gives ", width, " values"));
  }
  Tensors own;
  if (!step.folder.empty()) {
    ASSIGN_OR_RETURN(own, Tensors::Open(step.folder, "", {}, "linear.weight"));
    checkpoint = &own;
  }
  Affine& weights = weights_.emplace_back();
  if (linear != nullptr) {
    ASSIGN_OR_RETURN(weights, LoadLinear(*device_, *linear, checkpoint));
    width = linear->outputs();
  } else if (const auto* norm = std::get_if<NormSpec>(&step.operation)) {
    ASSIGN_OR_RETURN(weights, LoadNorm(*device_, *norm, width, checkpoint));
  } else if (const auto* answer = std::get_if<AnswerSpec>(&step.operation)) {
    ASSIGN_OR_RETURN(weights, LoadAnswer(*device_, *answer, width, *checkpoint));
    width = 1;
  }
  widths_.push_back(width);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<float>> Readout::Apply(std::vector<float> vectors) const {
  for (size_t step = 0; step < spec_.steps.size(); ++step) {
    if (std::holds_alternative<UnitLength>(spec_.steps[step].operation)) {
      NormalizeRows(vectors, widths_[step]);
    } else {
      ASSIGN_OR_RETURN(vectors, RunOnDevice(step, vectors));
    }
    encoder::Apply(spec_.steps[step].function, vectors);
  }
  return vectors;
}

absl::StatusOr<std::vector<float>> Readout::RunOnDevice(size_t step,
                                                        std::span<const float> in) const {
  const int inputs = widths_[step];
  const int outputs = widths_[step + 1];
  const auto* norm = std::get_if<NormSpec>(&spec_.steps[step].operation);
  const LinearSpec linear = {{{"", outputs}}, inputs};
  const int64_t vectors = std::ssize(in) / inputs;
  std::vector<float> out(vectors * outputs);
  for (int64_t first = 0; first < vectors; first += kRoundVectors) {
    const int64_t rows = std::min(kRoundVectors, vectors - first);
    RETURN_IF_ERROR(
        device_->Upload(in_.data(), &in[first * inputs], rows * inputs * sizeof(float)));
    RETURN_IF_ERROR(norm != nullptr ? ops_->Norm(Normalization(*norm, weights_[step], rows, inputs,
                                                               in_.data(), out_.data()))
                                    : ops_->Linear(Product(linear, weights_[step], rows, in_.data(),
                                                           out_.data())));
    RETURN_IF_ERROR(
        device_->Download(&out[first * outputs], out_.data(), rows * outputs * sizeof(float)));
  }
  return out;
}

}  // namespace ringattn::encoder
