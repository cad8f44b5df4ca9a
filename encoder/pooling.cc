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

using kernels::Reduction;

Reduction ReductionOf(Pooling pooling) {
  if (pooling == Pooling::kMax) return Reduction::kMax;
  return pooling == Pooling::kWeightedMean ? Reduction::kWeightedSum : Reduction::kSum;
}

// The tokens of `span` that count.
Span Narrow(Span span, Pooling pooling) {
  if (pooling == Pooling::kCls) span.end = span.begin + 1;
  if (pooling == Pooling::kLast) span.begin = span.end - 1;
  return span;
}

// What multiplies their reduction.
double ScaleOf(const Span& span, Pooling pooling) {
  const auto count = static_cast<double>(span.end - span.begin);
  if (pooling == Pooling::kMax) return 1;
  if (pooling == Pooling::kWeightedMean) return 2 / (count * (span.begin + span.end + 1));
  return 1 / (pooling == Pooling::kSqrtMean ? std::sqrt(count) : count);
}

std::vector<double> EmptyTotals(size_t count, Pooling pooling) {
  return std::vector<double>(count, pooling == Pooling::kMax ? -INFINITY : 0);
}

void Combine(Pooling pooling, double scale, const float* terms, std::span<double> totals) {
  for (size_t i = 0; i < totals.size(); ++i) {
    const double term = scale * terms[i];
    if (pooling != Pooling::kMax) {
      totals[i] += term;
    } else if (term > totals[i] || std::isnan(term)) {
      totals[i] = term;
    }
  }
}

// Replaces this rank's terms with the totals over all ranks.
absl::Status CombineRanks(kernels::Device& device, const internal::Group& group, Pooling pooling,
                          std::span<float> terms) {
  if (group.size() == 1) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<std::byte> all,
                   internal::AllGather(device, group, std::as_bytes(terms)));
  std::vector<double> total = EmptyTotals(terms.size(), pooling);
  for (int rank = 0; rank < group.size(); ++rank) {
    std::memcpy(terms.data(), all.data() + rank * terms.size_bytes(), terms.size_bytes());
    Combine(pooling, 1, terms.data(), total);
  }
  std::ranges::copy(total, terms.begin());
  return absl::OkStatus();
}

}  // namespace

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

int64_t Pooler::MostBytes(int width) {
  return kRoundVectors * (2 * sizeof(float) * width + sizeof(kernels::RowRange));
}

absl::StatusOr<Pooler> Pooler::Create(kernels::Device& device, kernels::EncoderOps& ops, int width,
                                      std::span<const Span> spans, std::vector<TokenRange> shard) {
  Pooler pooler;
  pooler.device_ = &device;
  pooler.ops_ = &ops;
  pooler.width_ = width;
  pooler.shard_ = std::move(shard);
  int64_t pieces = 0;
  for (const Span& span : spans) pieces += CeilDiv(span.end - span.begin, kPieceRows);
  pooler.most_pieces_ = std::min(pieces, kRoundVectors);
  ASSIGN_OR_RETURN(pooler.ranges_,
                   device.Allocate(pooler.most_pieces_ * sizeof(kernels::RowRange)));
  ASSIGN_OR_RETURN(pooler.totals_, device.Allocate(pooler.most_pieces_ * width * sizeof(float)));
  return pooler;
}

void Pooler::AddPieces(const Span& span, int64_t index, std::vector<Piece>& pieces) const {
  for (const TokenRange& range : RangesOf(shard_, span.sequence)) {
    const int64_t end = std::min(span.end, range.position + range.length);
    for (int64_t at = std::max(span.begin, range.position); at < end; at += kPieceRows) {
      pieces.push_back(
          {{range.row + at - range.position, std::min(kPieceRows, end - at), at + 1}, index});
    }
  }
}

absl::StatusOr<std::vector<float>> Pooler::Reduce(const void* hidden, std::span<const Piece> pieces,
                                                  Reduction reduction) const {
  std::vector<kernels::RowRange> ranges(pieces.size());
  std::ranges::transform(pieces, ranges.begin(), &Piece::rows);
  RETURN_IF_ERROR(device_->Upload(ranges_.data(), ranges.data(), std::span(ranges).size_bytes()));
  RETURN_IF_ERROR(ops_->ReduceRows({.count = std::ssize(ranges),
                                    .width = width_,
                                    .reduction = reduction,
                                    .ranges = ranges_.data<kernels::RowRange>(),
                                    .in = hidden,
                                    .out = totals_.data<float>()}));
  std::vector<float> totals(pieces.size() * width_);
  RETURN_IF_ERROR(device_->Download(totals.data(), totals_.data(), totals.size() * sizeof(float)));
  return totals;
}

// This rank's term of each vector.
absl::StatusOr<std::vector<float>> Pooler::OwnShare(const void* hidden, std::span<const Span> spans,
                                                    Pooling pooling) const {
  std::vector<Piece> pieces;
  for (int64_t i = 0; i < std::ssize(spans); ++i) AddPieces(Narrow(spans[i], pooling), i, pieces);
  std::vector<double> share = EmptyTotals(spans.size() * width_, pooling);
  for (std::span<const Piece> left = pieces; !left.empty();) {
    const auto round = left.first(std::min(most_pieces_, std::ssize(left)));
    left = left.subspan(round.size());
    ASSIGN_OR_RETURN(const std::vector<float> totals, Reduce(hidden, round, ReductionOf(pooling)));
    const float* total = totals.data();
    for (const Piece& piece : round) {
      const double scale = ScaleOf(Narrow(spans[piece.span], pooling), pooling);
      Combine(pooling, scale, total, std::span(share).subspan(piece.span * width_, width_));
      total += width_;
    }
  }
  return std::vector<float>(share.begin(), share.end());
}

absl::StatusOr<std::vector<float>> Pooler::Pool(const internal::Group& group, const void* hidden,
                                                std::span<const Span> spans,
                                                std::span<const Pooling> poolings) const {
  // Unlike the waits inside a copy, this one can be aborted.
  if (group.size() > 1) RETURN_IF_ERROR(internal::Drain(*device_, group));
  const size_t per_round = std::max<int64_t>(kRoundVectors / group.size(), 1);
  const size_t stride = poolings.size() * width_;
  std::vector<float> pooled(spans.size() * stride);
  for (size_t first = 0; first < spans.size(); first += per_round) {
    const auto round = spans.subspan(first, std::min(per_round, spans.size() - first));
    for (size_t part = 0; part < poolings.size(); ++part) {
      ASSIGN_OR_RETURN(std::vector<float> vectors, OwnShare(hidden, round, poolings[part]));
      RETURN_IF_ERROR(CombineRanks(*device_, group, poolings[part], vectors));
      for (size_t i = 0; i < round.size(); ++i) {
        std::copy_n(&vectors[i * width_], width_, &pooled[(first + i) * stride + part * width_]);
      }
    }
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
