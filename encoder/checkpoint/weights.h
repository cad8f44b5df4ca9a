// The weights of an architecture, in the type that the model runs in: on a device, or in host
// memory from which they are streamed.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "encoder/architecture.h"
#include "encoder/checkpoint/tensors.h"
#include "encoder/streaming/weight_split.h"
#include "encoder/streaming/weight_stream.h"
#include "kernels/device.h"

namespace ringattn::encoder {

struct Affine {
  kernels::Buffer weight;
  kernels::Buffer bias;    // Empty if there is none.
  kernels::Buffer scales;  // Of the weight's rows, if it is FP8.

  bool fp8() const { return scales.size() > 0; }
};

struct ExpertWeights {
  kernels::Buffer router;  // [experts, width]
  kernels::Buffer up;      // [experts, 2 * inner, width], the gate's rows first.
  kernels::Buffer down;    // [experts, width, inner]
};

struct LayerWeights {
  Affine qkv;
  kernels::Buffer head_norm;  // Q's weights and then K's, or empty.
  Affine attention_out;
  Affine attention_out_norm;
  Affine attention_norm;
  Affine up;
  Affine down;
  Affine down_norm;
  Affine feed_forward_norm;
  ExpertWeights experts;
};

// What an architecture lacks is empty.
struct Weights {
  kernels::Buffer words;
  kernels::Buffer positions;
  kernels::Buffer token_types;
  Affine embedding_norm;
  std::vector<float> relative_bias;  // [heads, buckets]
  std::vector<LayerWeights> layers;
  kernels::Buffer output_table;  // The language head's [words, width], unless that is `words`.

  // Null if all are resident. Otherwise `words` and `output_table` are in host memory, and a
  // layer's tensors, as WeightSizes groups them, have an address only while the stream has it in
  // use.
  std::unique_ptr<WeightStream> stream;
};

// Which of the layers' matrices become FP8, of those that the device can multiply so.
enum class Fp8Matrices { kNone, kThoseStoredSo, kAll };

// Tensors that the architecture does not name are left out.
struct WeightSource {
  const Architecture& architecture;
  DType dtype = DType::kF32;
  Fp8Matrices fp8 = Fp8Matrices::kNone;
  Tensors* checkpoint = nullptr;  // If null the weights are random, and the same on every rank.
  bool language_head = false;
};

struct WeightSurvey {
  WeightSizes sizes;  // Without `head_tile`.
  bool fp8 = false;   // Whether any matrix is.
};

// Finds every tensor and checks its shape, without reading the weights or taking memory.
absl::StatusOr<WeightSurvey> SurveyWeights(kernels::Device& device, const WeightSource& source);

absl::StatusOr<Weights> LoadWeights(kernels::Device& device, const WeightSource& source,
                                    const WeightSizes& sizes, const WeightSplit& split);

// These load in fp32. An answer becomes a linear layer with one output.
absl::StatusOr<Affine> LoadLinear(kernels::Device& device, const LinearSpec& linear,
                                  Tensors* checkpoint);
absl::StatusOr<Affine> LoadNorm(kernels::Device& device, const NormSpec& norm, int width,
                                Tensors* checkpoint);
absl::StatusOr<Affine> LoadAnswer(kernels::Device& device, const AnswerSpec& answer, int width,
                                  Tensors& checkpoint);

// The arguments that apply a loaded linear layer, or a norm, to `rows` rows.
kernels::LinearArgs Product(const LinearSpec& spec, const Affine& weights, int64_t rows,
                            const void* in, void* out);
kernels::NormArgs Normalization(const NormSpec& spec, const Affine& weights, int64_t rows,
                                int width, const void* in, void* out);

}  // namespace ringattn::encoder
