// A checkpoint's tensors by the names in a description, whatever prefix or layout its files use,
// and with its adapter merged in.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "encoder/architecture.h"
#include "encoder/checkpoint/adapter.h"
#include "encoder/checkpoint/quantization.h"
#include "encoder/checkpoint/safetensors.h"

namespace ringattn::encoder {

// One tensor, or the rows of one that a fused tensor holds.
struct TensorView {
  // Adds left * right to the rows.
  struct Update {
    int64_t rank = 0;
    std::vector<float> left;   // [rows, rank]
    std::vector<float> right;  // [rank, columns]
  };

  const StoredTensor* stored = nullptr;
  int64_t first_row = 0;  // In `stored`.
  int64_t columns = 1;
  std::vector<Update> updates;
  std::vector<float> scales;  // Of each block of `stored`, if that is FP8.
  ScaleBlock block;

  // Whole rows, from `row` on.
  absl::Status Read(int64_t row, std::span<float> values) const;

  // The scales of the blocks that a row crosses.
  std::span<const float> ScalesOf(int64_t row) const;

  // The one scale with which to hold a row in FP8, given its `values` from Read. If it was stored
  // in FP8, the block with its largest value is not rounded again.
  float Fp8ScaleOf(int64_t row, std::span<const float> values) const;
};

class Tensors {
 public:
  // `file` is as for IndexTensors. The stored name of the tensor `sample` shows the prefix of all.
  static absl::StatusOr<Tensors> Open(const std::filesystem::path& folder, const std::string& file,
                                      const Naming& naming, const std::string& sample,
                                      const std::optional<Quantization>& quantization = {});

  bool Has(const std::string& name) const;

  // `tied` names the tensor that stands in if `name` is not stored.
  absl::StatusOr<TensorView> Find(const std::string& name, const std::vector<int64_t>& shape,
                                  const std::string& tied = "");

  // After the last Find: refuses an adapter that was made for modules which the model lacks.
  absl::Status CheckAdapterFits() const;

 private:
  // The name itself, and then what the aliases make of it.
  std::vector<Alias> SpellingsOf(const std::string& name) const;
  absl::StatusOr<std::string> FindPrefix(const TensorIndex& stored, const std::string& sample,
                                         const std::filesystem::path& folder) const;
  // Under any spelling, the adapter's tensor comes before the model's. Null if there is neither.
  std::pair<const StoredTensor*, Alias> Locate(const std::string& name, bool as_tied) const;
  absl::Status FindScales(const std::string& name, TensorView& view) const;

  Naming naming_;
  std::vector<ScaleBlock> scale_blocks_;  // Empty unless the checkpoint is quantised.
  std::string prefix_;
  // All are without prefixes.
  TensorIndex stored_;
  TensorIndex replacements_;
  std::set<std::string> copies_;  // As in an Adapter.
  std::map<std::string, LowRankUpdate> updates_;
  std::set<std::string> merged_;  // The replacements and updates that have been found.
};

}  // namespace ringattn::encoder
