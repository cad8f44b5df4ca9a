// Which rank holds which tokens. Pure, so the coordinator and every rank compute the same answer.
#pragma once

#include <cstdint>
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
};

// The layout for `spec` on exactly `ranks` ranks.
Layout ChooseLayout(const ValidSpec& spec, int ranks, Strategy strategy);

// The tokens of one rank, by sequence and then by position, in rows from 0. No range is empty, but
// a shard may be. Every sequence is spread over all ring positions, and nothing is padded.
std::vector<TokenRange> ShardOf(std::span<const int64_t> lengths, const Layout& layout, int rank);

// The same for a whole ring position. Its head groups hold equal runs of these rows, in order.
std::vector<TokenRange> PositionShard(std::span<const int64_t> lengths, const Layout& layout,
                                      int position);

int64_t CountRows(std::span<const TokenRange> shard);

struct RowRun {
  int64_t row = 0;
  int64_t length = 0;

  int64_t end() const { return row + length; }
};

// The run that one head group holds of a ring position's `rows`.
RowRun RowsOfGroup(int64_t rows, const Mesh& mesh, int group);

struct HeadRange {
  int first = 0;
  int count = 0;
};

// The heads that one head group computes, perhaps none, and the K/V heads that those use.
struct GroupHeads {
  HeadRange query;
  HeadRange kv;
};
GroupHeads HeadsOfGroup(const ValidSpec& spec, const Mesh& mesh, int group);

}  // namespace ringattn::internal
