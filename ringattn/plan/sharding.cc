#include "ringattn/plan/sharding.h"

#include <algorithm>
#include <tuple>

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

void Append(std::vector<TokenRange>& shard, int64_t sequence, int64_t position, int64_t length) {
  if (length <= 0) return;
  if (!shard.empty() && shard.back().sequence == sequence &&
      shard.back().position + shard.back().length == position) {
    shard.back().length += length;
    return;
  }
  shard.push_back({sequence, position, length, CountRows(shard)});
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

Layout ChooseLayout(const ValidSpec& spec, int ranks, Strategy strategy) {
  int groups = 1;
  if (strategy == Strategy::kUlysses) groups = ranks;
  if (strategy == Strategy::kHybrid) groups = HybridHeadGroups(spec, ranks);

  // Under a causal window of W keys, contiguous shards of L tokens in all are out of balance by
  // only W / 2L, and they move half as much as zigzag ones.
  const kernels::Mask mask = spec.mask();
  const int64_t longest = *std::max_element(spec->kv_lengths.begin(), spec->kv_lengths.end());
  const bool zigzag = groups < ranks && mask.right == 0 && int64_t{mask.left} * 10 > longest;
  return {.mesh = {groups, ranks / groups},
          .order = zigzag ? TokenOrder::kZigzag : TokenOrder::kContiguous};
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
    Append(shard, sequence, early.row, early.length);
    Append(shard, sequence, length - late.end(), late.length);
  }
  return shard;
}

std::vector<TokenRange> ShardOf(std::span<const int64_t> lengths, const Layout& layout, int rank) {
  const int groups = layout.mesh.head_groups;
  const std::vector<TokenRange> whole = PositionShard(lengths, layout, rank / groups);
  const RowRun own = RowsOfGroup(CountRows(whole), layout.mesh, rank % groups);
  std::vector<TokenRange> shard;
  for (const TokenRange& range : whole) {
    const int64_t begin = std::max(range.row, own.row);
    const int64_t end = std::min(range.row + range.length, own.end());
    Append(shard, range.sequence, range.position + begin - range.row, end - begin);
  }
  return shard;
}

int64_t CountRows(std::span<const TokenRange> shard) {
  return shard.empty() ? 0 : shard.back().row + shard.back().length;
}

RowRun RowsOfGroup(int64_t rows, const Mesh& mesh, int group) {
  return Dealer(mesh.head_groups).Deal(rows, group);
}

GroupHeads HeadsOfGroup(const ValidSpec& spec, const Mesh& mesh, int group) {
  const RowRun run = Dealer(mesh.head_groups).Deal(spec->heads, group);
  if (run.length == 0) return {};
  const int first = static_cast<int>(run.row);
  const int count = static_cast<int>(run.length);
  const int sharing = spec->heads / spec->kv_heads;
  return {.query = {first, count},
          .kv = {first / sharing, (first + count - 1) / sharing - first / sharing + 1}};
}

}  // namespace ringattn::internal
