// The weights of an architecture, on a device and in the type that the model runs in.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "encoder/architecture.h"
#include "encoder/checkpoint/tensors.h"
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
};

// Which of the layers' matrices become FP8, of those that the device can multiply so.
enum class Fp8Matrices { kNone, kThoseStoredSo, kAll };

// Tensors that the architecture does not name are left out. If `checkpoint` is null the weights are
// random, and the same on every rank.
absl::StatusOr<Weights> LoadWeights(kernels::Device& device, const Architecture& architecture,
                                    DType dtype, Fp8Matrices fp8, Tensors* checkpoint);

// These load in fp32. An answer becomes a linear layer with one output.
absl::StatusOr<Affine> LoadLinear(kernels::Device& device, const LinearSpec& linear,
                                  Tensors* checkpoint);
absl::StatusOr<Affine> LoadNorm(kernels::Device& device, const NormSpec& norm, int width,
                                Tensors* checkpoint);
absl::StatusOr<Affine> LoadAnswer(kernels::Device& device, const AnswerSpec& answer, int width,
                                  Tensors& checkpoint);

// The language head's [words, width] matrix. Empty if it is the embeddings' own table.
absl::StatusOr<kernels::Buffer> LoadOutputTable(kernels::Device& device,
                                                const Architecture& architecture, DType dtype,
                                                Tensors* checkpoint);

// The arguments that apply a loaded linear layer, or a norm, to `rows` rows.
kernels::LinearArgs Product(const LinearSpec& spec, const Affine& weights, int64_t rows,
                            const void* in, void* out);
kernels::NormArgs Normalization(const NormSpec& spec, const Affine& weights, int64_t rows,
                                int width, const void* in, void* out);

}  // namespace ringattn::encoder
