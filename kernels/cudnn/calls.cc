#include "kernels/cudnn/calls.h"

#include <algorithm>
#include <utility>

namespace ringattn::kernels::cudnn {
namespace {

struct MaskedPiece : Piece {
  bool causal = false;
};

struct Batch {
  Call call;
  std::vector<Piece> pieces;
};

// The least of `first`, 4 * first, 16 * first ... that holds `count`.
int32_t SizeClass(int32_t count, int32_t first = 128) {
  while (first < count) first *= 4;
  return first;
}

// Whether `next` only adds keys to `piece`, or only queries, or continues its diagonal. If so, it
// becomes part of it.
bool Absorb(MaskedPiece& piece, const MaskedPiece& next) {
  const bool same_queries = next.query_row == piece.query_row && next.queries == piece.queries;
  if (same_queries && !piece.causal && next.key_row == piece.key_row + piece.keys) {
    piece.keys += next.keys;
    piece.causal = next.causal;
    return true;
  }
  const bool below = next.query_row == piece.query_row + piece.queries &&
                     next.key_row == piece.key_row && next.causal == piece.causal;
  if (!below || next.keys != piece.keys + (piece.causal ? next.queries : 0)) return false;
  piece.queries += next.queries;
  piece.keys = next.keys;
  return true;
}

void Append(const MaskedPiece& piece, std::vector<MaskedPiece>& pieces) {
  if (piece.queries <= 0 || piece.keys <= 0) return;
  pieces.push_back(piece);
  while (pieces.size() > 1 && Absorb(pieces[pieces.size() - 2], pieces.back())) pieces.pop_back();
}

// Under a causal mask, the queries before the keys see none, those beside them see some, and those
// after them see all.
void AppendPieces(const QuerySegment& queries, const KeySegment& keys, bool causal,
                  std::vector<MaskedPiece>& pieces) {
  const int32_t offset = keys.position - queries.position;
  const int32_t beside = causal ? std::clamp(offset, 0, queries.length) : 0;
  const int32_t after = causal ? std::clamp(offset + keys.length, 0, queries.length) : 0;
  Append({{queries.row + beside, after - beside, keys.row, after - offset}, true}, pieces);
  Append({{queries.row + after, queries.length - after, keys.row, keys.length}, false}, pieces);
}

// cuDNN visits as many tiles for each piece as for the longest, so a call has one class of them.
std::vector<Batch> GatherIntoBatches(const std::vector<MaskedPiece>& pieces) {
  std::vector<Batch> batches;
  for (const MaskedPiece& piece : pieces) {
    const int32_t size = SizeClass(piece.queries);
    const Call call = {.causal = piece.causal, .most_queries = size, .most_keys = size};
    auto batch = std::ranges::find_if(batches, [&](const Batch& other) {
      const Piece& last = other.pieces.back();
      return other.call.causal == call.causal && other.call.most_queries == call.most_queries &&
             std::ssize(other.pieces) < kMostPieces &&
             last.query_row + last.queries <= piece.query_row &&
             last.key_row + last.keys <= piece.key_row;
    });
    if (batch == batches.end()) batch = batches.insert(batch, {call});
    batch->call.most_keys = std::max(batch->call.most_keys, SizeClass(piece.keys));
    batch->pieces.push_back(piece);
  }
  return batches;
}

// For each row of Q, how many pieces have it. Rows are kept in stretches that no piece cuts.
class Coverage {
 public:
  Coverage(const std::vector<QuerySegment>& queries, const std::vector<Piece>& pieces) {
    for (const QuerySegment& some : queries) AddEdges(some.row, some.length);
    for (const Piece& piece : pieces) AddEdges(piece.query_row, piece.queries);
    std::ranges::sort(edges_);
    edges_.erase(std::unique(edges_.begin(), edges_.end()), edges_.end());
    total_.resize(edges_.size());
    passed_.resize(edges_.size());
    for (const Piece& piece : pieces) {
      for (size_t i = Find(piece.query_row); edges_[i] < piece.query_row + piece.queries; ++i) {
        ++total_[i];
      }
    }
  }

  int32_t first_row() const { return edges_.empty() ? 0 : edges_.front(); }
  int32_t rows() const { return edges_.empty() ? 0 : edges_.back() - edges_.front(); }

  void AppendBlindRuns(const QuerySegment& queries, std::vector<MergeRun>& runs) const {
    for (size_t i = Find(queries.row); edges_[i] < queries.row + queries.length; ++i) {
      if (total_[i] == 0) runs.push_back({edges_[i], edges_[i + 1] - edges_[i]});
    }
  }

  // For each piece once, in the order in which they run.
  void AppendRuns(const Piece& piece, int32_t index, std::vector<MergeRun>& runs) {
    for (size_t i = Find(piece.query_row); edges_[i] < piece.query_row + piece.queries; ++i) {
      const bool resume = passed_[i]++ > 0;
      const bool finish = passed_[i] == total_[i];
      if (edges_[i] == piece.query_row || runs.back().resume != resume ||
          runs.back().finish != finish) {
        runs.push_back({edges_[i], 0, index, resume, finish});
      }
      runs.back().length += edges_[i + 1] - edges_[i];
    }
  }

 private:
  void AddEdges(int32_t row, int32_t length) { edges_.insert(edges_.end(), {row, row + length}); }
  size_t Find(int32_t edge) const {
    return std::ranges::lower_bound(edges_, edge) - edges_.begin();
  }

  std::vector<int32_t> edges_;
  std::vector<int32_t> total_;  // These two are for the stretch that begins at each edge.
  std::vector<int32_t> passed_;
};

void PlanMerges(const std::vector<QuerySegment>& queries, CallSchedule& calls) {
  Coverage coverage(queries, calls.pieces);
  calls.first_row = coverage.first_row();
  calls.rows = coverage.rows();
  for (const QuerySegment& some : queries) coverage.AppendBlindRuns(some, calls.runs);
  calls.blind_runs = static_cast<int32_t>(calls.runs.size());
  for (std::vector<Call>& step : calls.steps) {
    for (Call& call : step) {
      std::vector<MergeRun> runs;
      for (int32_t i = 0; i < call.piece_count; ++i) {
        coverage.AppendRuns(calls.pieces[call.first_piece + i], i, runs);
      }
      const auto is_alone = [](const MergeRun& run) { return !run.resume && run.finish; };
      if (std::ranges::all_of(runs, is_alone)) continue;
      call.first_run = static_cast<int32_t>(calls.runs.size());
      call.run_count = static_cast<int32_t>(runs.size());
      calls.runs.insert(calls.runs.end(), runs.begin(), runs.end());
    }
  }
}

}  // namespace

bool FitsCalls(const AttentionProblem& problem) {
  const Mask& mask = problem.mask;
  const bool whole_groups = problem.first_head % problem.heads_per_kv_head == 0 &&
                            problem.heads % problem.heads_per_kv_head == 0;
  return mask.left == kUnbounded && (mask.right == 0 || mask.right == kUnbounded) &&
         problem.bias.kind == BiasKind::kNone && problem.softcap == 0 && !problem.quantized &&
         problem.block_mask.size == 0 && problem.out_dtype() != DType::kF32 &&
         (whole_groups || problem.kv_heads() <= 1);
}

CallSchedule CutIntoCalls(const BlockSchedule& schedule, bool causal) {
  CallSchedule calls;
  for (const std::vector<Block>& step : schedule.steps) {
    std::vector<MaskedPiece> pieces;
    for (const Block& block : step) {
      for (const KeySegment& keys : block.keys) {
        AppendPieces(schedule.queries[block.queries], keys, causal, pieces);
      }
    }
    calls.steps.emplace_back();
    for (Batch& batch : GatherIntoBatches(pieces)) {
      batch.call.first_piece = static_cast<int32_t>(calls.pieces.size());
      batch.call.piece_count = static_cast<int32_t>(batch.pieces.size());
      batch.call.most_pieces = SizeClass(batch.call.piece_count, 1);
      calls.steps.back().push_back(batch.call);
      calls.pieces.insert(calls.pieces.end(), batch.pieces.begin(), batch.pieces.end());
    }
  }
  PlanMerges(schedule.queries, calls);
  return calls;
}

}  // namespace ringattn::kernels::cudnn
