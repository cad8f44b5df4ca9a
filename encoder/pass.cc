#include "encoder/pass.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "encoder/graphs.h"
#include "encoder/hidden_states.h"
#include "encoder/invariance.h"
#include "encoder/layers.h"
#include "encoder/logprobs.h"
#include "encoder/pooling.h"
#include "encoder/positions.h"
#include "encoder/prefix.h"

namespace ringattn::encoder {
namespace {

// The host stays about this much arithmetic ahead of the device, or one layer if that is more. To
// wait more often would leave a GPU idle between the small layers of a short batch.
constexpr double kFlopsAhead = 5e11;

absl::Status CheckBatch(const ModelInfo& info, const internal::Group& group,
                        const PassOptions& options) {
  RETURN_IF_ERROR(CheckLengths(info, options.lengths));
  if (options.layout.mesh.ranks() != group.size()) {
    return absl::InvalidArgumentError(absl::StrCat("the layout has ", options.layout.mesh.ranks(),
                                                   " ranks, but the group has ", group.size()));
  }
  for (const int layer : options.layers) {
    if (layer >= 0 && layer <= info.layers) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("a layer is ", layer, ", but the model has ", info.layers));
  }
  return absl::OkStatus();
}

// Unlike std::all_of it never stops early, and so runs in vector instructions.
template <typename T, typename Predicate>
bool Every(std::span<const T> values, Predicate holds) {
  int failed = 0;
  for (const T value : values) failed |= holds(value) ? 0 : 1;
  return failed == 0;
}

// Each token's `what` is a row of `table`, which has `entries`.
absl::Status CheckIds(std::span<const TokenRange> shard, std::span<const int32_t> ids,
                      const char* what, const char* table, int64_t entries) {
  if (std::ssize(ids) != internal::CountRows(shard)) {
    return absl::InvalidArgumentError(absl::StrCat("there are ", ids.size(), " ", what,
                                                   "s, but the lengths give this rank ",
                                                   internal::CountRows(shard)));
  }
  const auto exists = [last = static_cast<int32_t>(entries - 1)](int32_t id) {
    return id >= 0 && id <= last;
  };
  for (const TokenRange& range : shard) {
    if (Every(ids.subspan(range.row, range.length), exists)) continue;
    for (int64_t i = 0; i < range.length; ++i) {
      if (const int32_t id = ids[range.row + i]; !exists(id)) {
        return absl::InvalidArgumentError(
            absl::StrCat("token ", range.position + i, " of sequence ", range.sequence, " has ",
                         what, " ", id, ", but ", table, " has ", entries, " entries"));
      }
    }
  }
  return absl::OkStatus();
}

absl::Status CheckFinite(std::span<const float> values, DType dtype) {
  if (Every(values, [](float value) { return std::isfinite(value); })) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrCat(
      "the model's output is not finite in ", std::string(Name(dtype)),
      dtype == DType::kF16 ? ": try --dtype bf16 or f32" : ": the checkpoint may be damaged"));
}

class LayerPass final : public Pass {
 public:
  LayerPass(const Network& network, internal::Group group, PassOptions options,
            std::span<const int32_t> ids)
      : network_(network),
        info_(network.info),
        device_(*network.device),
        group_(std::move(group)),
        options_(std::move(options)),
        ids_(ids.begin(), ids.end()),
        shard_(internal::ShardOf(options_.lengths, options_.layout, group_.rank)),
        layers_(network, group_, options_, shard_) {}

  absl::Status Reserve() {
    RETURN_IF_ERROR(CheckIds(shard_, ids_, "id", "the vocabulary", info_.vocab_size));
    if (!options_.token_types.empty()) {
      RETURN_IF_ERROR(CheckIds(shard_, options_.token_types, "type", "the table of token types",
                               info_.token_types));
    }
    chosen_ = options_.layers.empty() ? std::vector{info_.layers} : options_.layers;
    if (options_.pooling == Pooling::kLogprobs) {
      ASSIGN_OR_RETURN(logprobs_, Logprobs::Create(network_, options_, shard_, ids_));
    }
    // A pass that pools keeps the rows of its deepest state alone.
    ASSIGN_OR_RETURN(
        states_,
        HiddenStates::Create(network_, options_.pools() ? std::vector{layers_.depth()} : chosen_,
                             std::ssize(ids_)));
    if (options_.pools()) {
      RETURN_IF_ERROR(CheckOutputs());
      ASSIGN_OR_RETURN(spans_, SpansOf(options_));
      ASSIGN_OR_RETURN(pooler_,
                       Pooler::Create(device_, *network_.ops, info_.width, spans_, shard_));
    }
    if (options_.fills != nullptr) {
      RETURN_IF_ERROR(
          options_.fills->Reserve(network_, shard_, options_.lengths.front(), layers_.depth()));
    }
    if (options_.follows != nullptr && options_.follows->layers() < layers_.depth()) {
      return absl::InvalidArgumentError("the pass goes deeper than its prefix");
    }
    return layers_.Reserve();
  }

  int layers() const override { return std::max(layers_.depth(), 1); }
  KernelKind kernel() const override { return layers_.kernel(); }

  absl::Status Advance() override {
    if (next_ == layers()) return absl::FailedPreconditionError("the pass has no layer left");
    const int layer = next_;
    if (layer == 0) {
      if (logprobs_) RETURN_IF_ERROR(logprobs_->Start());
      RETURN_IF_ERROR(layers_.Embed(ids_));
      RETURN_IF_ERROR(TakeState(0));
    }
    if (layer < layers_.depth()) {
      RETURN_IF_ERROR(RunLayer(layer));
      RETURN_IF_ERROR(TakeState(layer + 1));
    }
    ++next_;
    return KeepPace();
  }

  absl::StatusOr<std::vector<float>> Pool() override {
    RETURN_IF_ERROR(CheckFinished());
    if (!pooler_) return absl::FailedPreconditionError("the pass was started without pooling");
    if (scores()) return Score();
    if (chosen_.size() == 1) return PoolLatest();
    ASSIGN_OR_RETURN(pooled_[layers_.depth()], PoolLatest());
    RETURN_IF_ERROR(not_finite_);
    const size_t count = pooled_[layers_.depth()].size();
    std::vector<float> joined(count * chosen_.size());
    for (size_t i = 0; i < chosen_.size(); ++i) {
      PlaceSideBySide(pooled_[chosen_[i]], count / spans_.size(), i, joined);
    }
    return joined;
  }

  int row_width() const override {
    return logprobs_ ? logprobs_->row_width() : states_.row_width();
  }

  absl::Status ReadHidden(int64_t first_row, std::span<float> rows) override {
    RETURN_IF_ERROR(CheckFinished());
    const int64_t width = row_width();
    const int64_t count = std::ssize(rows) / width;
    if (std::ssize(rows) % width != 0 || first_row < 0 || first_row > std::ssize(ids_) - count) {
      return absl::InvalidArgumentError(absl::StrCat("cannot read ", rows.size(),
                                                     " values from row ", first_row, " of ",
                                                     ids_.size(), " rows of width ", width));
    }
    // Only once, since by a later read another pass may be using the transport.
    if (!drained_) RETURN_IF_ERROR(internal::Drain(device_, group_));
    drained_ = true;
    if (count == 0) return absl::OkStatus();
    RETURN_IF_ERROR(logprobs_ ? logprobs_->Read(first_row, rows)
                              : states_.Read(layers_.hidden(0), first_row, rows));
    return CheckFinite(rows, info_.dtype);
  }

 private:
  absl::Status RunLayer(int layer) {
    const auto run = [&] { return layers_.Run(layer); };
    if (in_graphs_) return device_.LaunchTogether(run);
    const absl::Time start = absl::Now();
    RETURN_IF_ERROR(run());
    in_graphs_ = GraphsPayOff(info_, layers_.flops_per_layer(), absl::Now() - start);
    return absl::OkStatus();
  }

  absl::Status KeepPace() {
    unmarked_flops_ += layers_.flops_per_layer();
    if (group_.size() == 1 && unmarked_flops_ < kFlopsAhead) return absl::OkStatus();
    unmarked_flops_ = 0;
    std::swap(marks_[0], marks_[1]);
    if (marks_[1] == nullptr) {
      ASSIGN_OR_RETURN(marks_[1], device_.CreateEvent());
    }
    RETURN_IF_ERROR(marks_[1]->Record());
    return marks_[0] == nullptr ? absl::OkStatus() : marks_[0]->Wait();
  }

  bool scores() const {
    return options_.pooling == Pooling::kLogits || options_.pooling == Pooling::kScores;
  }

  // Takes what the results need of a hidden state, before the next layer overwrites it.
  absl::Status TakeState(int layer) {
    if (layer == layers_.depth()) {
      return logprobs_ ? logprobs_->Run(group_, layers_.hidden(0)) : absl::OkStatus();
    }
    if (std::ranges::count(chosen_, layer) == 0) return absl::OkStatus();
    if (!pooler_) return states_.Keep(layer, layers_.hidden(0));
    absl::StatusOr<std::vector<float>> pooled = PoolLatest();
    if (absl::IsOutOfRange(pooled.status())) {
      not_finite_ = pooled.status();
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(pooled_[layer], std::move(pooled));
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<float>> PoolLatest() const {
    if (!options_.pooling) return Embed();
    ASSIGN_OR_RETURN(std::vector<float> pooled, PoolAs({&*options_.pooling, 1}));
    if (options_.dimensions > 0) ShortenRows(pooled, info_.width, options_.dimensions);
    return pooled;
  }

  absl::Status CheckOutputs() const {
    if (scores() && !network_.head) return absl::InvalidArgumentError("the model gives no scores");
    if (scores() &&
        (options_.dimensions != 0 || !options_.spans.empty() || !options_.layers.empty())) {
      return absl::InvalidArgumentError("scores take neither dimensions nor spans nor layers");
    }
    const int width = options_.pooling ? info_.width : info_.embedding_width;
    if (options_.dimensions >= 0 && options_.dimensions <= width) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat("dimensions is ", options_.dimensions,
                                                   ", but a vector has ", width, " values"));
  }

  absl::StatusOr<std::vector<float>> PoolAs(std::span<const Pooling> poolings) const {
    ASSIGN_OR_RETURN(std::vector<float> pooled,
                     pooler_->Pool(group_, layers_.hidden(0), spans_, poolings));
    RETURN_IF_ERROR(CheckFinite(pooled, info_.dtype));
    return pooled;
  }

  absl::StatusOr<std::vector<float>> Read(const Readout& readout) const {
    ASSIGN_OR_RETURN(std::vector<float> values, PoolAs(readout.spec().poolings));
    if (readout.spec().steps.empty()) return values;
    ASSIGN_OR_RETURN(values, readout.Apply(std::move(values)));
    RETURN_IF_ERROR(CheckFinite(values, DType::kF32));
    return values;
  }

  // A call's `dimensions` comes before the normalisation, and the checkpoint's truncate_dim after.
  absl::StatusOr<std::vector<float>> Embed() const {
    ASSIGN_OR_RETURN(std::vector<float> vectors, Read(network_.embedding));
    const int whole = network_.embedding.outputs();
    const int width = options_.dimensions > 0 ? options_.dimensions : whole;
    ShortenRows(vectors, whole, width);
    if (info_.normalize) NormalizeRows(vectors, width);
    ShortenRows(vectors, width, std::min(width, info_.embedding_width));
    return vectors;
  }

  absl::StatusOr<std::vector<float>> Score() {
    if (const std::optional<int32_t> padding_id = network_.head->spec().padding_id) {
      RETURN_IF_ERROR(internal::Drain(device_, group_));
      ASSIGN_OR_RETURN(
          const std::vector<int32_t> last,
          LastBeforePadding(device_, group_, std::ssize(spans_), shard_, ids_, *padding_id));
      for (Span& span : spans_) span.end = last[span.sequence] + 1;
    }
    ASSIGN_OR_RETURN(std::vector<float> logits, Read(*network_.head));
    if (options_.pooling == Pooling::kScores) Apply(network_.score_function, logits);
    return logits;
  }

  absl::Status CheckFinished() const {
    if (next_ == layers()) return absl::OkStatus();
    return absl::FailedPreconditionError(
        absl::StrCat("the pass has run ", next_, " of its ", layers(), " layers"));
  }

  const Network& network_;
  const ModelInfo& info_;
  kernels::Device& device_;
  const internal::Group group_;
  const PassOptions options_;
  const std::vector<int32_t> ids_;
  const std::vector<TokenRange> shard_;
  Layers layers_;
  std::vector<Span> spans_;
  std::optional<Pooler> pooler_;
  std::vector<int> chosen_;  // The hidden states that give results.
  HiddenStates states_;
  std::map<int, std::vector<float>> pooled_;  // By hidden state.
  absl::Status not_finite_;                   // It is reported only after the last exchange.
  std::optional<Logprobs> logprobs_;

  int next_ = 0;
  bool in_graphs_ = false;
  bool drained_ = false;
  double unmarked_flops_ = 0;
  std::array<std::unique_ptr<kernels::Event>, 2> marks_;  // The last two in the device's queue.
};

}  // namespace

void DescribePassMemory(const Architecture& architecture, DeviceKind device, ModelInfo& info) {
  constexpr int64_t kAlignmentSlack = 64 << 10;
  info.fixed_bytes = kAlignmentSlack + Pooler::MostBytes(architecture.width);
  Layers::CountMemory(architecture, device, info);
  Logprobs::CountMemory(device, info);
  if (!info.labels.empty()) info.bytes_per_sequence += sizeof(int32_t);  // LastBeforePadding's.
}

absl::StatusOr<std::unique_ptr<Pass>> StartPass(const Network& network, internal::Group group,
                                                const PassOptions& options,
                                                std::span<const int32_t> ids) {
  RETURN_IF_ERROR(CheckBatch(network.info, group, options));
  PassOptions own = options;
  if (network.info.batch_invariant) {
    RETURN_IF_ERROR(MakeInvariant(network.device->info(), network.info.dtype, own));
  }
  auto pass = std::make_unique<LayerPass>(network, std::move(group), std::move(own), ids);
  RETURN_IF_ERROR(pass->Reserve());
  return pass;
}

}  // namespace ringattn::encoder
