#include "encoder/pooling.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "encoder/positions.h"
#include "kernels/arithmetic.h"

namespace ringattn::encoder {
namespace {

constexpr int64_t kPieceRows = 512;
constexpr int64_t kRoundVectors = 1024;  // Summed by one kernel, or gathered from all ranks.

absl::StatusOr<std::vector<Span>> SpansOf(const PassOptions& options) {
  std::vector<Span> spans = options.spans;
  const int64_t sequences = std::ssize(options.lengths);
  for (const Span& span : spans) {
    if (span.sequence < 0 || span.sequence >= sequences) {
      return absl::InvalidArgumentError(
          absl::StrCat("a span is of sequence ", span.sequence, ", but the batch has ", sequences));
    }
    if (const int64_t length = options.lengths[span.sequence];
        span.begin < 0 || span.begin >= span.end || span.end > length) {
      return absl::InvalidArgumentError(
          absl::StrCat("the span [", span.begin, ", ", span.end, ") is empty or outside sequence ",
                       span.sequence, ", which has ", length, " tokens"));
    }
  }
  if (spans.empty()) {
    for (int64_t i = 0; i < sequences; ++i) spans.push_back({i, 0, options.lengths[i]});
  }
  return spans;
}

// Replaces this rank's terms with the sums over all ranks.
absl::Status AddOverRanks(kernels::Device& device, const internal::Group& group,
                          std::span<float> terms) {
  if (group.size() == 1) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<std::byte> all,
                   internal::AllGather(device, group, std::as_bytes(terms)));
  std::vector<double> total(terms.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    std::memcpy(terms.data(), all.data() + rank * terms.size_bytes(), terms.size_bytes());
    for (size_t i = 0; i < terms.size(); ++i) total[i] += terms[i];
  }
  std::ranges::copy(total, terms.begin());
  return absl::OkStatus();
}

}  // namespace

int64_t Pooler::MostBytes(int width) {
  return kRoundVectors * (2 * sizeof(float) * width + sizeof(kernels::RowRange));
}

absl::StatusOr<Pooler> Pooler::Create(kernels::Device& device, Pooling pooling, int width,
                                      const PassOptions& options, std::vector<TokenRange> shard) {
  Pooler pooler;
  pooler.device_ = &device;
  pooler.width_ = width;
  pooler.shard_ = std::move(shard);
  ASSIGN_OR_RETURN(pooler.averaged_, SpansOf(options));
  int64_t pieces = 0;
  for (Span& span : pooler.averaged_) {
    if (pooling == Pooling::kCls) span.end = span.begin + 1;
    if (pooling == Pooling::kLast) span.begin = span.end - 1;
    pieces += CeilDiv(span.end - span.begin, kPieceRows);
  }
  pooler.most_pieces_ = std::min(pieces, kRoundVectors);
  ASSIGN_OR_RETURN(pooler.ranges_,
                   device.Allocate(pooler.most_pieces_ * sizeof(kernels::RowRange)));
  ASSIGN_OR_RETURN(pooler.sums_, device.Allocate(pooler.most_pieces_ * width * sizeof(float)));
  return pooler;
}

void Pooler::AddPieces(const Span& span, int64_t index, std::vector<Piece>& pieces) const {
  for (const TokenRange& range : RangesOf(shard_, span.sequence)) {
    const int64_t end = std::min(span.end, range.position + range.length);
    for (int64_t at = std::max(span.begin, range.position); at < end; at += kPieceRows) {
      pieces.push_back({{range.row + at - range.position, std::min(kPieceRows, end - at)}, index});
    }
  }
}

absl::StatusOr<std::vector<float>> Pooler::Sum(kernels::EncoderOps& ops, const void* hidden,
                                               std::span<const Piece> pieces) const {
  std::vector<kernels::RowRange> ranges(pieces.size());
  std::ranges::transform(pieces, ranges.begin(), &Piece::rows);
  RETURN_IF_ERROR(device_->Upload(ranges_.data(), ranges.data(), std::span(ranges).size_bytes()));
  RETURN_IF_ERROR(ops.SumRows({.count = std::ssize(ranges),
                               .width = width_,
                               .ranges = ranges_.data<kernels::RowRange>(),
                               .in = hidden,
                               .out = sums_.data<float>()}));
  std::vector<float> sums(pieces.size() * width_);
  RETURN_IF_ERROR(device_->Download(sums.data(), sums_.data(), sums.size() * sizeof(float)));
  return sums;
}

// This rank's term of each mean.
absl::StatusOr<std::vector<float>> Pooler::OwnShare(kernels::EncoderOps& ops, const void* hidden,
                                                    std::span<const Span> spans) const {
  std::vector<Piece> pieces;
  for (int64_t i = 0; i < std::ssize(spans); ++i) AddPieces(spans[i], i, pieces);
  std::vector<double> share(spans.size() * width_);
  for (std::span<const Piece> left = pieces; !left.empty();) {
    const auto round = left.first(std::min(most_pieces_, std::ssize(left)));
    left = left.subspan(round.size());
    ASSIGN_OR_RETURN(const std::vector<float> sums, Sum(ops, hidden, round));
    const float* sum = sums.data();
    for (const Piece& piece : round) {
      const double weight = 1.0 / (spans[piece.span].end - spans[piece.span].begin);
      for (int i = 0; i < width_; ++i) share[piece.span * width_ + i] += weight * *sum++;
    }
  }
  return std::vector<float>(share.begin(), share.end());
}

absl::StatusOr<std::vector<float>> Pooler::Pool(kernels::EncoderOps& ops,
                                                const internal::Group& group,
                                                const void* hidden) const {
  // Unlike the waits inside a copy, this one can be aborted.
  RETURN_IF_ERROR(internal::Drain(*device_, group));
  const int64_t per_round = std::max<int64_t>(kRoundVectors / group.size(), 1);
  std::vector<float> pooled;
  pooled.reserve(averaged_.size() * width_);
  for (std::span<const Span> left = averaged_; !left.empty();) {
    const auto round = left.first(std::min(per_round, std::ssize(left)));
    left = left.subspan(round.size());
    ASSIGN_OR_RETURN(std::vector<float> means, OwnShare(ops, hidden, round));
    RETURN_IF_ERROR(AddOverRanks(*device_, group, means));
    pooled.insert(pooled.end(), means.begin(), means.end());
  }
  return pooled;
}

void ShortenRows(std::vector<float>& rows, int width, int kept) {
  if (kept == width) return;
  const size_t count = rows.size() / width;
  for (size_t row = 1; row < count; ++row) {
    std::copy_n(rows.begin() + row * width, kept, rows.begin() + row * kept);
  }
  rows.resize(count * kept);
}

void NormalizeRows(std::span<float> rows, int width) {
  for (size_t first = 0; first < rows.size(); first += width) {
    const std::span<float> row = rows.subspan(first, width);
    double squares = 0;
    for (const double value : row) squares += value * value;
    const double length = std::max(std::sqrt(squares), 1e-12);
    for (float& value : row) value = static_cast<float>(value / length);
  }
}

}  // namespace ringattn::encoder
