// Far into a sequence, the last bit of a frequency moves its angle. So frequencies are rounded to
// fp32 step by step as transformers rounds them, since those are the ones that a model has learnt.
#include "encoder/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <optional>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace ringattn::encoder {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr char kTrained[] = "original_max_position_embeddings";

std::vector<float> PlainFrequencies(double theta, size_t pairs) {
  std::vector<float> frequencies(pairs);
  for (size_t i = 0; i < pairs; ++i) {
    frequencies[i] = 1 / std::pow(static_cast<float>(theta), static_cast<float>(i) / pairs);
  }
  return frequencies;
}

// With no fallback, the field is required.
absl::StatusOr<double> Positive(const Json& field, double fallback = 0) {
  ASSIGN_OR_RETURN(const double value, fallback > 0 ? field.NumberOr(fallback) : field.Number());
  if (value >= 1e-6 && value <= 1e30) return value;
  return field.Refuse("must be from 1e-6 to 1e30");
}

// An object's fields, of which some may be replaced.
struct Parameters {
  Json own;
  std::optional<Json> replaced;

  Json operator[](const char* key) const {
    return replaced && (*replaced)[key].present() ? (*replaced)[key] : own[key];
  }
  Json type() const { return (*this)["rope_type"].Or((*this)["type"]); }
};

struct Settings {
  Parameters parameters;
  int64_t positions = 0;          // The model's limit,
  int64_t trained_positions = 0;  // and what it was before scaling.
};

absl::Status Keep(const Settings&, RotarySpec&) { return absl::OkStatus(); }

absl::Status ScaleLinearly(const Settings& settings, RotarySpec& spec) {
  ASSIGN_OR_RETURN(const double factor, Positive(settings.parameters["factor"]));
  for (float& frequency : spec.frequencies) frequency /= static_cast<float>(factor);
  return absl::OkStatus();
}

absl::Status ScaleDynamically(const Settings& settings, RotarySpec& spec) {
  ASSIGN_OR_RETURN(spec.dynamic_factor, Positive(settings.parameters["factor"]));
  spec.dynamic_from = settings.positions;
  return absl::OkStatus();
}

// The fixed NTK scaling of GTE's authors.
absl::Status ScaleAsNtk(const Settings& settings, RotarySpec& spec) {
  ASSIGN_OR_RETURN(const double factor, Positive(settings.parameters["factor"]));
  RETURN_IF_ERROR(settings.parameters["mixed_b"].Require("null"));
  const size_t pairs = spec.frequencies.size();
  spec.frequencies = PlainFrequencies(spec.theta * factor, pairs);
  const auto divisor = static_cast<float>(std::pow(factor, 1.0 / pairs));
  for (float& frequency : spec.frequencies) frequency /= divisor;
  return absl::OkStatus();
}

// Divides by `factor` as far as `share` says: not at all up to 0, and fully from 1 on.
float Slowed(float frequency, double factor, double share) {
  share = std::clamp(share, 0.0, 1.0);
  return static_cast<float>(frequency * (1 - share + share / factor));
}

absl::Status ScaleAsLlama3(const Settings& settings, RotarySpec& spec) {
  const Parameters& parameters = settings.parameters;
  ASSIGN_OR_RETURN(const double factor, Positive(parameters["factor"]));
  ASSIGN_OR_RETURN(const double low, Positive(parameters["low_freq_factor"]));
  ASSIGN_OR_RETURN(const double high, Positive(parameters["high_freq_factor"]));
  if (high < low) return parameters["high_freq_factor"].Refuse("must be at least low_freq_factor");
  for (float& frequency : spec.frequencies) {
    const double turns = static_cast<double>(settings.trained_positions) * frequency / kTurn;
    frequency = Slowed(frequency, factor, (high - turns) / std::max(high - low, 1e-9));
  }
  return absl::OkStatus();
}

absl::StatusOr<double> YarnAmplitude(const Parameters& parameters, double factor) {
  const auto gain = [&](double weight) {
    return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor);
  };
  ASSIGN_OR_RETURN(const double above, parameters["mscale"].NumberOr(0));
  ASSIGN_OR_RETURN(const double below, parameters["mscale_all_dim"].NumberOr(0));
  return Positive(parameters["attention_factor"],
                  above > 0 && below > 0 ? gain(above) / gain(below) : gain(1));
}

absl::Status ScaleAsYarn(const Settings& settings, RotarySpec& spec) {
  const Parameters& parameters = settings.parameters;
  const auto trained = static_cast<double>(settings.trained_positions);
  ASSIGN_OR_RETURN(const double factor,
                   Positive(parameters["factor"], settings.positions / trained));
  ASSIGN_OR_RETURN(const double fast, Positive(parameters["beta_fast"], 32));
  ASSIGN_OR_RETURN(const double slow, Positive(parameters["beta_slow"], 1));
  const Json truncate = parameters["truncate"];
  ASSIGN_OR_RETURN(const bool whole, truncate.BoolOr(!truncate.is_null()));
  ASSIGN_OR_RETURN(spec.amplitude, YarnAmplitude(parameters, factor));

  const int64_t pairs = std::ssize(spec.frequencies);
  const auto pair_that_makes = [&](double turns) {
    return pairs * std::log(trained / (turns * kTurn)) / std::log(spec.theta);
  };
  const double first = pair_that_makes(fast);
  const double last = pair_that_makes(slow);
  const double low = std::max(whole ? std::floor(first) : first, 0.0);
  const double high = std::min(whole ? std::ceil(last) : last, 2.0 * pairs - 1);
  for (int64_t i = 0; i < pairs; ++i) {
    const double share = (i - low) / (high == low ? 1e-3 : high - low);
    spec.frequencies[i] = Slowed(spec.frequencies[i], factor, share);
  }
  return absl::OkStatus();
}

using Scaling = absl::Status (*)(const Settings&, RotarySpec&);
constexpr Named<Scaling> kScalings[] = {
    {"default", Keep},     {"linear", ScaleLinearly}, {"dynamic", ScaleDynamically},
    {"yarn", ScaleAsYarn}, {"llama3", ScaleAsLlama3}, {"ntk", ScaleAsNtk}};

absl::StatusOr<double> ParseTheta(const Parameters& parameters, const RotaryBasis& basis) {
  const Json field = parameters["rope_theta"].Or(basis.theta);
  ASSIGN_OR_RETURN(const double theta, Positive(field, basis.default_theta));
  if (theta <= 1) return field.Refuse("must be above 1");
  return theta;
}

// `trained` is the field with the length that the model had before it was scaled.
absl::StatusOr<RotarySpec> Parse(const Json& config, const Parameters& parameters,
                                 const Json& trained, const RotaryBasis& basis) {
  if (parameters.own.present()) RETURN_IF_ERROR(parameters.own.Members().status());
  if (basis.head_size % 2 != 0) {
    return config["head_dim"]
        .Or(config["num_attention_heads"])
        .Refuse(absl::StrCat("rotary positions need an even head size, not ", basis.head_size));
  }
  const Json part = parameters["partial_rotary_factor"].Or(config["partial_rotary_factor"]);
  ASSIGN_OR_RETURN(const double rotated, part.NumberOr(1));
  if (rotated != 1) return part.Refuse("only whole heads can be rotated");

  RotarySpec spec;
  ASSIGN_OR_RETURN(spec.theta, ParseTheta(parameters, basis));
  spec.frequencies = PlainFrequencies(spec.theta, basis.head_size / 2);
  Settings settings = {parameters, basis.positions};
  ASSIGN_OR_RETURN(settings.trained_positions, trained.IntOr(basis.positions, 1, INT32_MAX));
  ASSIGN_OR_RETURN(const std::string name, parameters.type().StringOr("default"));
  ASSIGN_OR_RETURN(const Scaling scale,
                   LookUp(parameters.type(), name, "kinds of RoPE", kScalings));
  RETURN_IF_ERROR(scale(settings, spec));
  return spec;
}

}  // namespace

std::vector<float> RotarySpec::FrequenciesFor(int64_t length) const {
  const size_t pairs = frequencies.size();
  if (length <= dynamic_from || pairs == 1) return frequencies;
  const double stretch = dynamic_factor * length / dynamic_from - (dynamic_factor - 1);
  return PlainFrequencies(theta * std::pow(stretch, pairs / (pairs - 1.0)), pairs);
}

absl::StatusOr<RotarySpec> ParseRotary(const Json& config, const RotaryBasis& basis) {
  const Json scaling = config["rope_scaling"];
  const Json saved = config["rope_parameters"];
  const Parameters parameters = {scaling.truthy() ? scaling : saved};
  RETURN_IF_ERROR(parameters.own.RefuseAnyOf({"full_attention", "sliding_attention"}));
  ASSIGN_OR_RETURN(RotarySpec spec,
                   Parse(config, parameters, config[kTrained].Or(parameters[kTrained]), basis));
  // transformers would lose the base that the model was trained with, which no author means.
  ASSIGN_OR_RETURN(const double own_theta, ParseTheta({saved}, basis));
  if (spec.theta != own_theta && !scaling["rope_theta"].present()) {
    return scaling.Refuse("it hides the rope_theta of rope_parameters: move its fields in there");
  }
  return spec;
}

absl::StatusOr<RotarySpec> ParseLayerRotary(const Json& config, const char* layer_type, bool scaled,
                                            const RotaryBasis& basis) {
  const Json saved = config["rope_parameters"];
  if (saved["rope_theta"].present() || Parameters{saved}.type().present()) {
    return saved.Refuse("this family has an entry there for each type of layer");
  }
  Parameters parameters = {saved[layer_type]};
  if (const Json scaling = config["rope_scaling"]; scaled && scaling.truthy()) {
    RETURN_IF_ERROR(scaling.Members().status());
    RETURN_IF_ERROR(scaling.RefuseAnyOf({"full_attention", "sliding_attention"}));
    if (scaling["type"].present() && !scaling["rope_type"].present()) {
      return scaling["type"].Refuse("transformers ignores that name in this family: use rope_type");
    }
    parameters.replaced = scaling;
  }
  return Parse(config, parameters, parameters[kTrained], basis);
}

}  // namespace ringattn::encoder
