// What one ring position computes and moves at each step. Pure, and the same for all head groups.
//
// Each step has a shift d, at which position p holds keys and values that position p - d owns.
// Step 0 has shift 0 and reads the position's own. Step s > 0 reads ping-pong buffer s % 2, which
// is filled while step s - 1 computes. Shifts at which no position holds anything have no step.
//
// Without a window, rows go from neighbour to neighbour for as long as a position further on can
// see them. With one, each position fetches from the owner exactly the rows that it can see. So it
// does under a known block mask that hides enough, and then several shifts may share a step. The
// smallest hidden gaps travel too, where leaving them out would take many messages.
//
// In 8 bits, keys are stored in pages (kernels/pages.h), and only whole pages move. Each range of a
// position's keys then starts a page, and rows are counted with the gaps that this leaves.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/block_attention.h"
#include "ringattn/plan/sharding.h"
#include "ringattn/plan/valid_spec.h"

namespace ringattn::internal {

// Consecutive rows of K and V, on their way into the receiver's buffer for a step.
struct Transfer {
  int peer = 0;  // The ring position at the other end.
  int64_t from_row = 0;
  int64_t to_row = 0;
  int64_t rows = 0;
};

// The exchange that comes before a step.
struct PlanStep {
  bool forwards = false;  // Sends read the previous step's buffer, not the position's own rows.
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  int64_t key_rows = 0;  // What the step holds. Its receives write every one.
};

struct Plan {
  kernels::BlockSchedule schedule;
  std::vector<PlanStep> steps;  // As many as the schedule has, on every position.
  int64_t query_rows = 0;
  int64_t key_rows = 0;  // The position's own, without gaps.

  // The most on any position, so that all can lay out their inboxes alike.
  int64_t max_query_rows = 0;
  int64_t max_key_rows = 0;  // Without gaps.
  int64_t max_received_rows = 0;
};

// A position's keys, in the rows where step 0 holds them.
std::vector<TokenRange> StoredKeys(const ValidSpec& spec, const Layout& layout, int position);

// Takes time in proportion to sequences * ring_size^2, whatever the lengths, and one pass over
// any block mask.
Plan MakePlan(const ValidSpec& spec, const Layout& layout, int position);

// The same work for a position that is alone, as position 0 of its group. Row r of every buffer
// comes from its own row r % key_rows.
absl::StatusOr<Plan> WithSelfSends(Plan plan);

// The most that any position holds and computes at a step.
struct StepLoad {
  int64_t query_rows = 0;
  int64_t key_rows = 0;
  int64_t own_keys = 0;
  double pairs = 0;  // In the mean head. A block that a known mask keeps counts whole.
};
std::vector<StepLoad> SurveySteps(const ValidSpec& spec, const Layout& layout);

// How many pairs of a query and a key `mask` keeps. Both runs are of positions, counted in keys.
double VisiblePairs(const kernels::Mask& mask, RowRun queries, RowRun keys);

// The rows of K and V that all positions together receive in one pass.
int64_t CountMovedRows(const ValidSpec& spec, const Layout& layout);

}  // namespace ringattn::internal
