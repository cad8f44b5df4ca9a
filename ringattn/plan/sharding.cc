#include "ringattn/plan/sharding.h"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "kernels/arithmetic.h"
#include "ringattn/plan/balance.h"

namespace ringattn::internal {
namespace {

// Cuts runs of tokens into equal parts. The spare tokens of each run go to the parts after those
// that got the last run's, so that no part's total is more than one above another's.
class Dealer {
 public:
  explicit Dealer(int parts) : parts_(parts) {}

  RowRun Deal(int64_t length, int part) {
    const int64_t spare = length % parts_;
    const int64_t wrapped = std::max<int64_t>(next_ + spare - parts_, 0);
    const auto start = [&](int64_t of) {
      return of * (length / parts_) + std::clamp<int64_t>(of - next_, 0, spare) +
             std::min(of, wrapped);
    };
    const RowRun run = {start(part), start(part + 1) - start(part)};
    next_ = (next_ + spare) % parts_;
    return run;
  }

 private:
  const int parts_;
  int64_t next_ = 0;
};

bool ComesBefore(const TokenRange& a, const TokenRange& b) {
  return std::tie(a.sequence, a.position) < std::tie(b.sequence, b.position);
}

std::vector<TokenRange> InOrder(std::span<const std::vector<TokenRange>> shards) {
  std::vector<TokenRange> all;
  for (const std::vector<TokenRange>& shard : shards) {
    all.insert(all.end(), shard.begin(), shard.end());
  }
  std::sort(all.begin(), all.end(), ComesBefore);
  return all;
}

template <typename... Parts>
absl::Status BadShards(const char* field, const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat("shards.", field, parts...));
}

absl::StatusOr<std::vector<TokenRange>> CheckShard(const char* field, size_t rank,
                                                   std::span<const int64_t> lengths,
                                                   std::span<const TokenRange> given) {
  std::vector<TokenRange> shard;
  for (size_t i = 0; i < given.size(); ++i) {
    const TokenRange& range = given[i];
    const auto bad = [&](const auto&... parts) {
      return BadShards(field, "[", rank, "][", i, "] ", parts...);
    };
    if (range.sequence < 0 || range.sequence >= std::ssize(lengths)) {
      return bad("is of sequence ", range.sequence, ", but there are ", lengths.size());
    }
    const int64_t length = lengths[range.sequence];
    if (range.position < 0 || range.length < 0 || range.length > length - range.position) {
      return bad("has ", range.length, " tokens from position ", range.position,
                 ", but its sequence has ", length);
    }
    if (range.length == 0) continue;
    if (range.row != CountRows(shard)) {
      return bad("starts at row ", range.row, ", but the ranges before it end at row ",
                 CountRows(shard));
    }
    if (!shard.empty() && ComesBefore(range, shard.back())) {
      return bad("is out of order: ranges go by sequence, and then by position");
    }
    AppendTokens(shard, range.sequence, range.position, range.length);
  }
  return shard;
}

absl::StatusOr<std::vector<std::vector<TokenRange>>> CheckSide(
    const char* field, std::span<const int64_t> lengths,
    const std::vector<std::vector<TokenRange>>& given, int ranks, bool whole) {
  if (std::ssize(given) != ranks) {
    return BadShards(field, " has ", given.size(), " entries, but there are ", ranks, " ranks");
  }
  std::vector<std::vector<TokenRange>> shards(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    ASSIGN_OR_RETURN(shards[rank], CheckShard(field, rank, lengths, given[rank]));
  }
  std::vector<int64_t> ends(lengths.size());
  std::vector<int64_t> held(lengths.size());
  for (const TokenRange& range : InOrder(shards)) {
    if (range.position < ends[range.sequence]) {
      return BadShards(field, " has position ", range.position, " of sequence ", range.sequence,
                       " twice");
    }
    ends[range.sequence] = range.position + range.length;
    held[range.sequence] += range.length;
  }
  for (size_t i = 0; whole && i < lengths.size(); ++i) {
    if (held[i] == lengths[i]) continue;
    return BadShards(field, " has ", held[i], " of the ", lengths[i], " tokens of sequence ", i);
  }
  return shards;
}

// The most head groups that still leave a ring, preferring those whose all-to-all stays within a
// node, then those that copy no K/V head, and then those that share out the heads evenly.
int HybridHeadGroups(const ValidSpec& spec, int ranks) {
  constexpr int kUsualNode = 8;
  const auto merit = [&](int groups) {
    return std::tuple(groups > 1, groups <= kUsualNode, spec->kv_heads % groups == 0,
                      spec->heads % groups == 0, groups);
  };
  int best = 1;
  for (int groups = 2; groups < ranks && groups <= spec->heads; ++groups) {
    if (ranks % groups == 0 && merit(groups) > merit(best)) best = groups;
  }
  return best;
}

}  // namespace

void AppendTokens(std::vector<TokenRange>& shard, int64_t sequence, int64_t position,
                  int64_t length) {
  if (length <= 0) return;
  if (!shard.empty() && shard.back().sequence == sequence &&
      shard.back().position + shard.back().length == position) {
    shard.back().length += length;
    return;
  }
  shard.push_back({sequence, position, length, CountRows(shard)});
}

absl::StatusOr<std::shared_ptr<const Shards>> CheckShards(const ValidSpec& spec, int ranks,
                                                          const Shards& shards) {
  auto checked = std::make_shared<Shards>();
  checked->masks_keys = shards.masks_keys;
  ASSIGN_OR_RETURN(checked->queries,
                   CheckSide("queries", spec->lengths, shards.queries, ranks, true));
  ASSIGN_OR_RETURN(checked->keys, CheckSide("keys", spec->kv_lengths,
                                            shards.keys.empty() ? shards.queries : shards.keys,
                                            ranks, !shards.masks_keys));
  return checked;
}

Layout ChooseLayout(const ValidSpec& spec, int ranks, Strategy strategy,
                    std::shared_ptr<const Shards> shards) {
  int groups = 1;
  if (strategy == Strategy::kUlysses) groups = ranks;
  if (strategy == Strategy::kHybrid) groups = HybridHeadGroups(spec, ranks);

  // Under a causal window of W keys, contiguous shards of L tokens in all are out of balance by
  // only W / 2L, and they move half as much as zigzag ones.
  const kernels::Mask mask = spec.mask();
  const int64_t longest = *std::max_element(spec->kv_lengths.begin(), spec->kv_lengths.end());
  const bool zigzag = groups < ranks && mask.right == 0 && int64_t{mask.left} * 10 > longest;
  Layout layout = {.mesh = {groups, ranks / groups},
                   .order = zigzag ? TokenOrder::kZigzag : TokenOrder::kContiguous,
                   .shards = std::move(shards)};
  if (spec->block_mask && !layout.shards && layout.mesh.ring_size > 1) {
    layout.shards = DealTokens(spec, layout.mesh);
  }
  DealHeads(spec, layout);
  return layout;
}

std::vector<TokenRange> PositionShard(std::span<const int64_t> lengths, const Layout& layout,
                                      int position) {
  std::vector<TokenRange> shard;
  Dealer dealer(layout.mesh.ring_size);
  for (int64_t sequence = 0; sequence < std::ssize(lengths); ++sequence) {
    const int64_t length = lengths[sequence];
    const int64_t mirrored = layout.order == TokenOrder::kZigzag ? length / 2 : 0;
    const RowRun early = dealer.Deal(length - mirrored, position);
    const RowRun late = dealer.Deal(mirrored, position);
    AppendTokens(shard, sequence, early.row, early.length);
    AppendTokens(shard, sequence, length - late.end(), late.length);
  }
  return shard;
}

std::vector<TokenRange> ShardOf(std::span<const int64_t> lengths, const Layout& layout, int rank) {
  const int groups = layout.mesh.head_groups;
  const std::vector<TokenRange> whole = PositionShard(lengths, layout, rank / groups);
  const RowRun own = Dealer(groups).Deal(CountRows(whole), rank % groups);
  std::vector<TokenRange> shard;
  for (const TokenRange& range : whole) {
    const int64_t begin = std::max(range.row, own.row);
    const int64_t end = std::min(range.row + range.length, own.end());
    AppendTokens(shard, range.sequence, range.position + begin - range.row, end - begin);
  }
  return shard;
}

std::vector<TokenRange> ShardOf(const ValidSpec& spec, Side side, const Layout& layout, int rank) {
  const bool keys = side == Side::kKey;
  if (layout.shards) return (keys ? layout.shards->keys : layout.shards->queries)[rank];
  return ShardOf(keys ? spec->kv_lengths : spec->lengths, layout, rank);
}

std::vector<TokenRange> PositionShard(const ValidSpec& spec, Side side, const Layout& layout,
                                      int position) {
  const bool keys = side == Side::kKey;
  if (!layout.shards)
    return PositionShard(keys ? spec->kv_lengths : spec->lengths, layout, position);
  const int groups = layout.mesh.head_groups;
  const std::span all(keys ? layout.shards->keys : layout.shards->queries);
  std::vector<TokenRange> shard;
  for (const TokenRange& range : InOrder(all.subspan(position * groups, groups))) {
    AppendTokens(shard, range.sequence, range.position, range.length);
  }
  return shard;
}

int64_t CountRows(std::span<const TokenRange> shard) {
  return shard.empty() ? 0 : shard.back().row + shard.back().length;
}

std::vector<PlacedRun> PlaceRows(std::span<const TokenRange> shard,
                                 std::span<const TokenRange> position_shard) {
  std::vector<PlacedRun> runs;
  for (const TokenRange& range : shard) {
    const TokenRange& around =
        *(std::upper_bound(position_shard.begin(), position_shard.end(), range, ComesBefore) - 1);
    const int64_t row = around.row + range.position - around.position;
    if (!runs.empty() && runs.back().position_row + runs.back().length == row) {
      runs.back().length += range.length;
    } else {
      runs.push_back({range.row, row, range.length});
    }
  }
  return runs;
}

GroupHeads HeadsOfGroup(const ValidSpec& spec, const Layout& layout, int group) {
  const std::vector<int>& starts = layout.head_starts;
  const RowRun run = starts.empty() ? Dealer(layout.mesh.head_groups).Deal(spec->heads, group)
                                    : RowRun{starts[group], starts[group + 1] - starts[group]};
  if (run.length == 0) return {};
  const int first = static_cast<int>(run.row);
  const int count = static_cast<int>(run.length);
  const int sharing = spec->heads / spec->kv_heads;
  return {.query = {first, count},
          .kv = {first / sharing, (first + count - 1) / sharing - first / sharing + 1}};
}

int CountHeadChunks(const ValidSpec& spec, const Layout& layout) {
  // A chunk must fill a GPU: about 128 processors, each with 128 queries of one head.
  constexpr int64_t kFewestQueries = 128 * 128;
  if (layout.mesh.strategy() != Strategy::kUlysses) return 1;
  const int heads = CeilDiv(spec->heads, layout.mesh.head_groups);
  if (layout.head_chunks > 0) return std::min(layout.head_chunks, heads);
  const int64_t queries = std::reduce(spec->lengths.begin(), spec->lengths.end());
  const int64_t chunk_heads = CeilDiv(kFewestQueries, std::max<int64_t>(queries, 1));
  const int kv_heads = CeilDiv(spec->kv_heads, layout.mesh.head_groups);
  return std::clamp<int64_t>(heads / chunk_heads, 1,
                             std::min(kv_heads > 1 ? kv_heads : heads, kMostHeadChunks));
}

std::vector<HeadChunk> ChunksOfGroup(const ValidSpec& spec, const Layout& layout, int group) {
  const GroupHeads all = HeadsOfGroup(spec, layout, group);
  const int count = CountHeadChunks(spec, layout);
  // The first is the smallest, since its way in is three times as long as the last one's way out.
  const auto part = [count](HeadRange heads, int chunk) {
    const int first = heads.count * chunk / count;
    return HeadRange{heads.first + first, heads.count * (chunk + 1) / count - first};
  };
  const int sharing = spec->heads / spec->kv_heads;
  std::vector<HeadChunk> chunks(count);
  for (int i = 0; i < count; ++i) {
    if (all.kv.count == 1) {
      const HeadRange query = part(all.query, i);
      if (query.count > 0) chunks[i] = {{query, all.kv}, query.first == all.query.first};
    } else if (const HeadRange kv = part(all.kv, i); kv.count > 0) {
      const int first = std::max(kv.first * sharing, all.query.first);
      const int end = std::min((kv.first + kv.count) * sharing, all.query.first + all.query.count);
      chunks[i] = {{{first, end - first}, kv}, true};
    }
  }
  return chunks;
}

}  // namespace ringattn::internal
