#include "encoder/streaming/weight_stream.h"

#include <algorithm>
#include <utility>

#include "base/status_macros.h"

namespace ringattn::encoder {

absl::StatusOr<std::unique_ptr<WeightStream>> WeightStream::Create(kernels::Device& device,
                                                                   int layers,
                                                                   int64_t buffer_bytes) {
  std::unique_ptr<WeightStream> stream(new WeightStream(device, layers));
  for (kernels::Buffer& buffer : stream->buffers_) {
    ASSIGN_OR_RETURN(buffer, device.Allocate(buffer_bytes));
  }
  ASSIGN_OR_RETURN(stream->uploads_, kernels::UploadQueue::Create(device));
  return stream;
}

absl::Status WeightStream::PrefetchLayer(int first, int end) {
  return Prefetch(FirstStreamed(first, end));
}

absl::Status WeightStream::UseLayer(int index, int end) {
  const Piece own = FirstStreamed(index, index + 1);
  if (own.empty()) return PrefetchLayer(index + 1, end);
  ASSIGN_OR_RETURN(layers_[index].memory.data, Use(own, FirstStreamed(index + 1, end)));
  return absl::OkStatus();
}

absl::StatusOr<std::byte*> WeightStream::Use(Piece piece, Piece next) {
  if (contents_[0] != piece.data()) {
    RETURN_IF_ERROR(Prefetch(piece));
    RETURN_IF_ERROR(uploads_->Await());
    std::swap(buffers_[0], buffers_[1]);
    std::swap(contents_[0], contents_[1]);
  }
  RETURN_IF_ERROR(Prefetch(next));
  return buffers_[0].data();
}

// The copy starts after all the work that has been queued, which includes its buffer's last reader.
absl::Status WeightStream::Prefetch(Piece piece) {
  if (piece.empty() || std::ranges::count(contents_, piece.data()) > 0) return absl::OkStatus();
  contents_[1] = nullptr;
  RETURN_IF_ERROR(uploads_->Start(buffers_[1].data(), piece));
  contents_[1] = piece.data();
  return absl::OkStatus();
}

WeightStream::Piece WeightStream::FirstStreamed(int first, int end) const {
  for (int index = first; index < end; ++index) {
    const kernels::Buffer& host = layers_[index].host;
    if (host.size() > 0) return {host.data(), static_cast<size_t>(host.size())};
  }
  return {};
}

int64_t WeightStream::bytes_per_pass() const {
  int64_t bytes = 0;
  for (const Layer& layer : layers_) bytes += layer.host.size();
  return bytes;
}

absl::StatusOr<double> WeightStream::MeasureBytesPerSecond() {
  constexpr int kTrials = 3;
  const Piece piece = FirstStreamed(0, static_cast<int>(layers_.size()));
  ASSIGN_OR_RETURN(const auto start, device_.CreateEvent());
  ASSIGN_OR_RETURN(const auto end, device_.CreateEvent());
  double best = 0;
  for (int trial = 0; trial < kTrials && !piece.empty(); ++trial) {
    contents_ = {};
    RETURN_IF_ERROR(start->Record());
    RETURN_IF_ERROR(Use(piece, {}).status());
    RETURN_IF_ERROR(end->Record());
    ASSIGN_OR_RETURN(const double ms, end->MillisecondsSince(*start));
    best = std::max(best, 1e3 * static_cast<double>(piece.size()) / std::max(ms, 1e-6));
  }
  return best;
}

}  // namespace ringattn::encoder
