#include "encoder/checkpoint/tensors.h"

#include <cblas.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "kernels/arithmetic.h"
#include "kernels/encoder/fp8.h"

namespace ringattn::encoder {
namespace {

absl::Status WrongShape(const StoredTensor& stored, const std::vector<int64_t>& shape) {
  return absl::InvalidArgumentError(absl::StrCat(
      stored.file.string(), ": ", stored.name, " has shape [", absl::StrJoin(stored.shape, ", "),
      "], but config.json calls for [", absl::StrJoin(shape, ", "), "]"));
}

absl::StatusOr<std::vector<float>> ReadMatrix(const StoredTensor& stored, int64_t rows,
                                              int64_t columns, bool transposed) {
  const std::vector shape = transposed ? std::vector{columns, rows} : std::vector{rows, columns};
  if (stored.shape != shape) return WrongShape(stored, shape);
  std::vector<float> values(rows * columns);
  RETURN_IF_ERROR(ReadTensor(stored, 0, values));
  if (!transposed) return values;
  std::vector<float> turned(values.size());
  for (int64_t i = 0; i < std::ssize(values); ++i)
    turned[i % rows * columns + i / rows] = values[i];
  return turned;
}

// For one piece of the tensor that `lora` updates.
absl::StatusOr<TensorView::Update> ReadUpdate(const LowRankUpdate& lora, const Alias& place,
                                              int64_t rows, int64_t columns) {
  const int64_t rank = lora.a.shape[0];
  const bool turn = lora.transposed;
  ASSIGN_OR_RETURN(const std::vector<float> left,
                   ReadMatrix(turn ? lora.a : lora.b, rows * place.pieces, rank, turn));
  const auto own = std::span(left).subspan(place.piece * rows * rank, rows * rank);
  TensorView::Update update = {rank, {own.begin(), own.end()}};
  for (float& value : update.left) value *= lora.scale;
  ASSIGN_OR_RETURN(update.right, ReadMatrix(turn ? lora.b : lora.a, rank, columns, turn));
  return update;
}

// A scale of one byte is an exponent alone.
absl::Status ReadScales(const StoredTensor& stored, std::span<float> scales) {
  if (stored.dtype != "F8_E8M0" && stored.dtype != "U8") return ReadTensor(stored, 0, scales);
  std::vector<uint8_t> exponents(scales.size());
  RETURN_IF_ERROR(ReadBytes(stored, 0, exponents));
  std::ranges::transform(exponents, scales.begin(),
                         [](int exponent) { return std::ldexp(1.0F, exponent - 127); });
  return absl::OkStatus();
}

absl::Status ReadFp8(const TensorView& view, int64_t row, std::span<float> values) {
  std::vector<uint8_t> codes(values.size());
  RETURN_IF_ERROR(ReadBytes(*view.stored, (view.first_row + row) * view.columns, codes));
  std::array<float, 256> meanings = {};
  for (size_t code = 0; code < meanings.size(); ++code) meanings[code] = kernels::FromFp8(code);
  for (int64_t at = 0; at < std::ssize(codes); ++row) {
    const int64_t row_end = at + view.columns;
    for (const float scale : view.ScalesOf(row)) {
      for (const int64_t end = std::min(at + view.block.columns, row_end); at < end; ++at) {
        values[at] = scale * meanings[codes[at]];
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::span<const float> TensorView::ScalesOf(int64_t row) const {
  const int64_t across = CeilDiv(columns, block.columns);
  return std::span(scales).subspan((first_row + row) / block.rows * across, across);
}

// The largest stored scale would not do. transformers gives a block of zeros the scale 1, with
// which most of the row's other values would underflow.
float TensorView::Fp8ScaleOf(int64_t row, std::span<const float> values) const {
  if (scales.empty() || !updates.empty()) {
    return kernels::Fp8Scale(kernels::LargestMagnitude(values));
  }
  const auto largest = std::ranges::max_element(values, {}, [](float x) { return std::abs(x); });
  const float scale = ScalesOf(row)[(largest - values.begin()) / block.columns];
  return std::max(std::abs(scale), kernels::Fp8Scale(0));
}

absl::Status TensorView::Read(int64_t row, std::span<float> values) const {
  RETURN_IF_ERROR(scales.empty() ? ReadTensor(*stored, (first_row + row) * columns, values)
                                 : ReadFp8(*this, row, values));
  for (const auto& [rank, left, right] : updates) {
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, std::ssize(values) / columns, columns,
                rank, 1, &left[row * rank], rank, right.data(), columns, 1, values.data(), columns);
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensors> Tensors::Open(const std::filesystem::path& folder, const std::string& file,
                                      const Naming& naming, const std::string& sample,
                                      const std::optional<Quantization>& quantization) {
  Tensors tensors;
  if (quantization) tensors.scale_blocks_ = quantization->blocks;
  tensors.naming_ = naming;
  ASSIGN_OR_RETURN(const TensorIndex stored, IndexTensors(folder, file));
  ASSIGN_OR_RETURN(tensors.prefix_, tensors.FindPrefix(stored, sample, folder));
  // A head's tensors have no prefix.
  tensors.stored_ = stored;
  for (const auto& [name, tensor] : stored) {
    if (name.starts_with(tensors.prefix_)) {
      tensors.stored_[name.substr(tensors.prefix_.size())] = tensor;
    }
  }
  // An adapter may have been trained with a head, though the weights were saved without one.
  const auto bare = [&](absl::string_view name) {
    if (!absl::ConsumePrefix(&name, naming.prefix)) absl::ConsumePrefix(&name, tensors.prefix_);
    return std::string(name.data(), name.size());
  };
  ASSIGN_OR_RETURN(const Adapter adapter, ReadAdapter(folder));
  for (const auto& [name, tensor] : adapter.replacements)
    tensors.replacements_[bare(name)] = tensor;
  for (const std::string& name : adapter.copies) tensors.copies_.insert(bare(name));
  for (const auto& [name, update] : adapter.updates) tensors.updates_[bare(name)] = update;
  return tensors;
}

// transformers takes the family's own prefix or none. Another will do if it is the only one.
absl::StatusOr<std::string> Tensors::FindPrefix(const TensorIndex& stored,
                                                const std::string& sample,
                                                const std::filesystem::path& folder) const {
  std::set<std::string> own;
  std::set<std::string> others;
  for (const Alias& spelling : SpellingsOf(sample)) {
    for (const auto& [name, tensor] : stored) {
      if (name != spelling.to && !name.ends_with("." + spelling.to)) continue;
      const std::string prefix = name.substr(0, name.size() - spelling.to.size());
      (prefix.empty() || prefix == naming_.prefix ? own : others).insert(prefix);
    }
  }
  const std::set<std::string>& found = own.empty() ? others : own;
  if (found.size() <= 1) return found.empty() ? "" : *found.begin();
  return absl::InvalidArgumentError(
      absl::StrCat(folder.string(), ": the weights hold a model under each prefix of \"",
                   absl::StrJoin(found, "\", \""), "\". Keep one of them."));
}

std::vector<Alias> Tensors::SpellingsOf(const std::string& name) const {
  Alias other = {name, name};
  for (const Alias& alias : naming_.aliases) {
    if (absl::StrReplaceAll({{alias.from, alias.to}}, &other.to) > 0 && alias.pieces > 1) {
      other.piece = alias.piece;
      other.pieces = alias.pieces;
    }
  }
  if (other.to == name) return {other};
  return {{name, name}, other};
}

std::pair<const StoredTensor*, Alias> Tensors::Locate(const std::string& name, bool as_tied) const {
  for (const TensorIndex* index : {&replacements_, &stored_}) {
    for (const Alias& spelling : SpellingsOf(name)) {
      if (as_tied && index == &replacements_ && copies_.contains(spelling.to)) continue;
      if (const auto found = index->find(spelling.to); found != index->end()) {
        return {&found->second, spelling};
      }
    }
  }
  return {};
}

bool Tensors::Has(const std::string& name) const { return Locate(name, false).first != nullptr; }

absl::StatusOr<TensorView> Tensors::Find(const std::string& name, const std::vector<int64_t>& shape,
                                         const std::string& tied) {
  const auto [stored, as] = tied.empty() || Has(name) ? Locate(name, false) : Locate(tied, true);
  if (stored == nullptr) {
    return absl::InvalidArgumentError(absl::StrCat("the checkpoint's safetensors have no ", name,
                                                   ", which config.json calls for"));
  }
  std::vector<int64_t> whole = shape;
  whole[0] *= as.pieces;
  if (stored->shape != whole) return WrongShape(*stored, whole);
  TensorView view = {.stored = stored,
                     .first_row = as.piece * shape[0],
                     .columns = shape.size() > 1 ? shape.back() : 1};
  RETURN_IF_ERROR(FindScales(as.to, view));
  if (replacements_.contains(as.to)) merged_.insert(as.to);
  for (const Alias& spelling : SpellingsOf(name)) {
    if (const auto found = updates_.find(spelling.to); found != updates_.end()) {
      ASSIGN_OR_RETURN(view.updates.emplace_back(),
                       ReadUpdate(found->second, spelling, shape[0], view.columns));
      merged_.insert(spelling.to);
    }
  }
  return view;
}

// Despite its name, weight_scale_inv multiplies the weights just as weight_scale does.
absl::Status Tensors::FindScales(const std::string& name, TensorView& view) const {
  const StoredTensor& weight = *view.stored;
  if (weight.dtype != "F8_E4M3" || scale_blocks_.empty()) return absl::OkStatus();
  auto found = stored_.find(name + "_scale_inv");
  if (found == stored_.end()) found = stored_.find(name + "_scale");
  if (found == stored_.end()) {
    return absl::InvalidArgumentError(absl::StrCat(weight.file.string(), ": ", weight.name,
                                                   " is FP8, but has no _scale or _scale_inv"));
  }
  const StoredTensor& scales = found->second;
  std::vector<int64_t> shape = scales.shape;
  if (shape.size() < 2) shape.resize(2, 1);
  std::vector<int64_t> grid;
  for (const ScaleBlock& block : scale_blocks_) {
    grid = {CeilDiv(weight.bytes / view.columns, block.rows), CeilDiv(view.columns, block.columns)};
    // Stacked experts have a grid each. Those make one grid if no block is cut short between them.
    const bool stacked =
        shape.size() == 3 && weight.shape.size() == 3 && weight.shape[1] % block.rows == 0;
    if (grid != (stacked ? std::vector{shape[0] * shape[1], shape[2]} : shape)) continue;
    view.block = block;
    view.scales.resize(grid[0] * grid[1]);
    return ReadScales(scales, view.scales);
  }
  return WrongShape(scales, grid);
}

absl::Status Tensors::CheckAdapterFits() const {
  for (const auto& [name, update] : updates_) {
    if (merged_.contains(name) || Has(name) || name == "lm_head.weight") continue;
    return absl::InvalidArgumentError(absl::StrCat(update.a.file.string(), ": the adapter has ",
                                                   update.a.name, ", but the model has no ", name));
  }
  for (const auto& [name, tensor] : replacements_) {
    if (merged_.contains(name) || name.find(".experts.") == std::string::npos) continue;
    return absl::InvalidArgumentError(
        absl::StrCat(tensor.file.string(), ": the adapter has ", tensor.name,
                     ", but the model's experts are laid out otherwise. Merge it with PEFT"));
  }
  return absl::OkStatus();
}

}  // namespace ringattn::encoder
