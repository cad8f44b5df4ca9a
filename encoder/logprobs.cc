#include "encoder/logprobs.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "kernels/encoder/logits.h"
#include "ringattn/pacer.h"

namespace ringattn::encoder {
namespace {

using kernels::LogitSummary;

struct Tile {
  int64_t rows;
  int64_t columns;
};

// Multiples of 128 keep every tile aligned as EncoderOps needs.
constexpr Tile TileFor(DeviceKind device) {
  return device == DeviceKind::kCpu ? Tile{512, 3072} : Tile{4096, 4096};
}

int64_t TileBytes(DeviceKind device, const ModelInfo& info, int64_t rows) {
  const Tile tile = TileFor(device);
  return std::min(tile.rows, rows) * std::min(tile.columns, info.vocab_size) * SizeOf(info.dtype);
}

}  // namespace

std::string LogprobsObstacle(const Architecture& architecture, Tensors* checkpoint) {
  const std::optional<LanguageHeadSpec>& head = architecture.language_head;
  if (!head) {
    return "it has no language head, which takes a decoder that was saved as a ForCausalLM class";
  }
  if (!architecture.kinds.front().attention.causal) {
    return "it attends both ways, so it is no causal language model";
  }
  if (checkpoint == nullptr || head->tied) return "";
  const std::string name = head->name + ".weight";
  if (!checkpoint->Has(name)) {
    return absl::StrCat("it has no language head: the weights lack ", name,
                        ", and config.json does not tie that to the embeddings");
  }
  const auto found = checkpoint->Find(name, {architecture.words.rows, architecture.width});
  return absl::StrCat(found.status().message());
}

int64_t Logprobs::HeadTileBytes(DeviceKind device, const ModelInfo& info) {
  if (!info.logprobs_obstacle.empty()) return 0;
  return std::min(TileFor(device).columns, info.vocab_size) * info.width * SizeOf(info.dtype);
}

void Logprobs::CountMemory(DeviceKind device, ModelInfo& info) {
  if (!info.logprobs_obstacle.empty()) return;
  info.fixed_bytes += TileBytes(device, info, TileFor(device).rows);
  info.bytes_per_token += sizeof(int32_t) + sizeof(LogitSummary);
}

absl::StatusOr<Logprobs> Logprobs::Create(const Network& network, const PassOptions& options,
                                          std::span<const TokenRange> shard,
                                          std::span<const int32_t> ids) {
  const ModelInfo& info = network.info;
  if (!info.logprobs_obstacle.empty()) {
    return absl::InvalidArgumentError("the model gives no log-probabilities: " +
                                      info.logprobs_obstacle);
  }
  if (options.following_ids.size() != shard.size() || !options.layers.empty()) {
    return absl::InvalidArgumentError(
        "log-probabilities take a following id for each range of the shard, and no layers");
  }
  Logprobs logprobs;
  logprobs.network_ = &network;
  logprobs.predict_next_ = options.predict_next;
  std::vector<int32_t>& next = logprobs.next_ids_;
  for (size_t i = 0; i < shard.size(); ++i) {
    const auto own = ids.subspan(shard[i].row, shard[i].length);
    next.insert(next.end(), own.begin() + 1, own.end());
    next.push_back(options.following_ids[i]);
  }
  kernels::Device& device = *network.device;
  const int64_t rows = std::ssize(ids);
  ASSIGN_OR_RETURN(logprobs.targets_, device.Allocate(rows * sizeof(int32_t)));
  ASSIGN_OR_RETURN(logprobs.summaries_, device.Allocate(rows * sizeof(LogitSummary)));
  ASSIGN_OR_RETURN(logprobs.logits_, device.Allocate(TileBytes(device.info().kind, info, rows)));
  return logprobs;
}

absl::Status Logprobs::Start() {
  return network_->device->Upload(targets_.data(), next_ids_.data(),
                                  std::span(next_ids_).size_bytes());
}

// A streamed head arrives in pieces of whole tiles, and all the rows meet one before the next.
absl::Status Logprobs::Run(const internal::Group& group, const std::byte* hidden) {
  const ModelInfo& info = network_->info;
  const DeviceKind device = network_->device->info().kind;
  const Tile tile = TileFor(device);
  const WeightStream* stream = network_->weights.stream.get();
  const int64_t piece = stream == nullptr
                            ? info.vocab_size
                            : stream->buffer_bytes() / HeadTileBytes(device, info) * tile.columns;
  for (int64_t id = 0; id < info.vocab_size; id += piece) {
    for (int64_t row = 0; row < std::ssize(next_ids_); row += tile.rows) {
      const int64_t rows = std::min(tile.rows, std::ssize(next_ids_) - row);
      if (group.pacer != nullptr) {
        const double flops = 2.0 * rows * info.width * std::min(piece, info.vocab_size - id);
        ASSIGN_OR_RETURN(const bool wanted, group.pacer->Admit(flops, /*on_side_queue=*/false));
        if (!wanted) return absl::OkStatus();
      }
      ASSIGN_OR_RETURN(const Words words, UseWords(id, piece));
      RETURN_IF_ERROR(RunRows(row, rows, hidden, words));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Logprobs::Words> Logprobs::UseWords(int64_t first, int64_t count) const {
  const ModelInfo& info = network_->info;
  const Weights& weights = network_->weights;
  const int64_t row_bytes = info.width * SizeOf(info.dtype);
  const std::byte* table =
      (weights.output_table.size() == 0 ? weights.words : weights.output_table).data();
  const auto piece_from = [&](int64_t id) {
    const int64_t rows = std::min(count, info.vocab_size - id);
    return WeightStream::Piece(table + id * row_bytes, rows * row_bytes);
  };
  Words words = {first, std::min(count, info.vocab_size - first), piece_from(first).data()};
  if (weights.stream != nullptr) {
    ASSIGN_OR_RETURN(words.table,
                     weights.stream->Use(piece_from(first), piece_from(first + words.count)));
  }
  return words;
}

absl::Status Logprobs::RunRows(int64_t row, int64_t rows, const std::byte* hidden,
                               const Words& words) {
  const ModelInfo& info = network_->info;
  const Architecture& architecture = network_->architecture;
  const bool shared = network_->weights.output_table.size() == 0;
  const int64_t row_bytes = info.width * SizeOf(info.dtype);
  const int64_t step = TileFor(network_->device->info().kind).columns;
  for (int64_t word = 0; word < words.count; word += step) {
    const auto columns = static_cast<int>(std::min(step, words.count - word));
    RETURN_IF_ERROR(network_->ops->Linear({.rows = rows,
                                           .inputs = info.width,
                                           .outputs = columns,
                                           .in = hidden + row * row_bytes,
                                           .weight = words.table + word * row_bytes,
                                           .out = logits_.data()}));
    RETURN_IF_ERROR(kernels::FoldLogits(
        *network_->device,
        {.dtype = info.dtype,
         .rows = rows,
         .columns = columns,
         .first_id = static_cast<int32_t>(words.first + word),
         .scale = shared ? 1 / architecture.words.scale : 1,  // The embeddings were scaled.
         .softcap = architecture.language_head->softcap,
         .stored = logits_.data(),
         .targets = targets_.data<int32_t>() + row,
         .summaries = summaries_.data<LogitSummary>() + row}));
  }
  return absl::OkStatus();
}

absl::Status Logprobs::Read(int64_t first_row, std::span<float> rows) const {
  std::vector<LogitSummary> summaries(rows.size() / row_width());
  RETURN_IF_ERROR(network_->device->Download(summaries.data(),
                                             summaries_.data<LogitSummary>() + first_row,
                                             std::span(summaries).size_bytes()));
  float* out = rows.data();
  const int32_t* next = &next_ids_[first_row];
  for (const LogitSummary& summary : summaries) {
    // A token that is the likeliest gets the same bits in both places, which callers compare.
    const float likeliest = -std::log(summary.sum);
    *out++ = *next++ < 0 ? 0 : summary.target - summary.top + likeliest;
    if (!predict_next_) continue;
    *out++ = likeliest;
    *out++ = static_cast<float>(summary.top_id);
  }
  return absl::OkStatus();
}

}  // namespace ringattn::encoder
