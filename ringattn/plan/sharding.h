// Which rank holds which tokens. Pure, so the coordinator and every rank compute the same answer.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "ringattn/plan/valid_spec.h"
#include "ringattn/spec.h"

namespace ringattn::internal {

// A job's ranks, as head groups by ring positions. Rank = position * head_groups + group.
struct Mesh {
  int head_groups = 1;
  int ring_size = 1;

  int ranks() const { return head_groups * ring_size; }
  Strategy strategy() const {
    if (head_groups == 1) return Strategy::kRing;
    return ring_size == 1 ? Strategy::kUlysses : Strategy::kHybrid;
  }
  bool operator==(const Mesh&) const = default;
};

enum class TokenOrder {
  kContiguous,  // A ring position holds one run of each sequence.
  kZigzag,      // It holds an early and a late run, which balances causal work.
};

// With the lengths, this fixes every token's rank. A model keeps one layout through all its layers.
struct Layout {
  Mesh mesh;
  TokenOrder order = TokenOrder::kContiguous;
  std::shared_ptr<const Shards> shards;  // From CheckShards. If set, they replace `order`.
  int head_chunks = 0;  // For tests and benchmarks. 0: as CountHeadChunks sees fit.

  // Set only where a block mask gives the heads unequal work. Heads are then numbered by their
  // places in `head_order`, which keeps together those that share a K/V head. Group g computes the
  // places from head_starts[g] up to the next start.
  std::vector<int> head_order;
  std::vector<int> head_starts;

  int HeadAt(int place) const { return head_order.empty() ? place : head_order[place]; }
};

// The shards with their keys filled in and neighbouring ranges joined, or INVALID_ARGUMENT.
absl::StatusOr<std::shared_ptr<const Shards>> CheckShards(const ValidSpec& spec, int ranks,
                                                          const Shards& shards);

// The layout for `spec` on exactly `ranks` ranks. It keeps `shards`, if they are given. Under a
// block mask it deals out tokens and heads by their work (balance.h).
Layout ChooseLayout(const ValidSpec& spec, int ranks, Strategy strategy,
                    std::shared_ptr<const Shards> shards = nullptr);

// The tokens of one rank in `layout.order`, by sequence and then by position, in rows from 0. No
// range is empty, but a shard may be. Every sequence is spread over all ring positions, and nothing
// is padded.
std::vector<TokenRange> ShardOf(std::span<const int64_t> lengths, const Layout& layout, int rank);

// The same for a whole ring position. Its head groups hold equal runs of these rows, in order.
std::vector<TokenRange> PositionShard(std::span<const int64_t> lengths, const Layout& layout,
                                      int position);

enum class Side { kQuery, kKey };

// The same two for any layout, with the caller's shards too.
std::vector<TokenRange> ShardOf(const ValidSpec& spec, Side side, const Layout& layout, int rank);
std::vector<TokenRange> PositionShard(const ValidSpec& spec, Side side, const Layout& layout,
                                      int position);

int64_t CountRows(std::span<const TokenRange> shard);

// Adds tokens in the shard's next rows, to its last range if they continue it.
void AppendTokens(std::vector<TokenRange>& shard, int64_t sequence, int64_t position,
                  int64_t length);

struct RowRun {
  int64_t row = 0;
  int64_t length = 0;

  int64_t end() const { return row + length; }
};

// Consecutive rows of a rank, and where they lie among those of its ring position.
struct PlacedRun {
  int64_t row = 0;
  int64_t position_row = 0;
  int64_t length = 0;
};
std::vector<PlacedRun> PlaceRows(std::span<const TokenRange> shard,
                                 std::span<const TokenRange> position_shard);

struct HeadRange {
  int first = 0;
  int count = 0;

  bool operator==(const HeadRange&) const = default;
};

// The heads that one head group computes, perhaps none, and the K/V heads that those use.
struct GroupHeads {
  HeadRange query;
  HeadRange kv;
};
GroupHeads HeadsOfGroup(const ValidSpec& spec, const Layout& layout, int group);

// Ulysses works through a group's heads in chunks, so that one computes while others travel. Other
// meshes have one chunk. The first chunk's way in and the last one's way out stay exposed.
inline constexpr int kMostHeadChunks = 8;
int CountHeadChunks(const ValidSpec& spec, const Layout& layout);

// A chunk may have no head. It has K/V heads of its own, unless its group has only one.
struct HeadChunk : GroupHeads {
  bool brings_kv = false;  // No earlier chunk has its K/V heads.
};
std::vector<HeadChunk> ChunksOfGroup(const ValidSpec& spec, const Layout& layout, int group);

}  // namespace ringattn::internal
