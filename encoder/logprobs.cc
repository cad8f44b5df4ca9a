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

std::string ObstacleOf(const Network& network, const Tensors* checkpoint) {
  const std::optional<LanguageHeadSpec>& head = network.architecture.language_head;
  if (!head) {
    return "it has no language head, which takes a decoder that was saved as a ForCausalLM class";
  }
  if (!network.architecture.kinds.front().attention.causal) {
    return "it attends both ways, so it is no causal language model";
  }
  if (checkpoint != nullptr && !head->tied && !checkpoint->Has(head->name + ".weight")) {
    return absl::StrCat("it has no language head: the weights lack ", head->name,
                        ".weight, and config.json does not tie that to the embeddings");
  }
  return "";
}

}  // namespace

absl::Status LoadLanguageHead(Tensors* checkpoint, Network& network) {
  network.info.logprobs_obstacle = ObstacleOf(network, checkpoint);
  if (!network.info.logprobs_obstacle.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(network.language_head, LoadOutputTable(*network.device, network.architecture,
                                                          network.info.dtype, checkpoint));
  return absl::OkStatus();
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

absl::Status Logprobs::Run(const internal::Group& group, const std::byte* hidden) {
  const ModelInfo& info = network_->info;
  const int64_t step = TileFor(network_->device->info().kind).rows;
  for (int64_t row = 0; row < std::ssize(next_ids_); row += step) {
    const int64_t rows = std::min(step, std::ssize(next_ids_) - row);
    if (group.pacer != nullptr) {
      const double flops = 2.0 * rows * info.width * info.vocab_size;
      ASSIGN_OR_RETURN(const bool wanted, group.pacer->Admit(flops, /*on_side_queue=*/false));
      if (!wanted) break;
    }
    RETURN_IF_ERROR(RunRows(row, rows, hidden));
  }
  return absl::OkStatus();
}

absl::Status Logprobs::RunRows(int64_t row, int64_t rows, const std::byte* hidden) {
  const ModelInfo& info = network_->info;
  const Architecture& architecture = network_->architecture;
  const bool shared = network_->language_head.size() == 0;
  const std::byte* table = (shared ? network_->weights.words : network_->language_head).data();
  const int64_t row_bytes = info.width * SizeOf(info.dtype);
  const int64_t step = TileFor(network_->device->info().kind).columns;
  for (int64_t id = 0; id < info.vocab_size; id += step) {
    const auto columns = static_cast<int>(std::min(step, info.vocab_size - id));
    RETURN_IF_ERROR(network_->ops->Linear({.rows = rows,
                                           .inputs = info.width,
                                           .outputs = columns,
                                           .in = hidden + row * row_bytes,
                                           .weight = table + id * row_bytes,
                                           .out = logits_.data()}));
    RETURN_IF_ERROR(kernels::FoldLogits(
        *network_->device,
        {.dtype = info.dtype,
         .rows = rows,
         .columns = columns,
         .first_id = static_cast<int32_t>(id),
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
