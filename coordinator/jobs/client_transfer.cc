#include "coordinator/jobs/client_transfer.h"

#include <algorithm>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "base/status_macros.h"
#include "coordinator/jobs/transfer_plan.h"
#include "coordinator/requests/request_limits.h"

namespace ringattn::coordinator {
namespace {

using internal::TaskReply;

constexpr absl::Duration kTicketLife = absl::Seconds(10);
// Ranks that have not been waiting for so long may go silent because their devices are busy.
constexpr absl::Duration kLeastStall = absl::Milliseconds(50);

internal::ClientTransfer Terms(const Cluster& cluster, int rank, const v1::RankPlan& plan) {
  const DataPortOptions& options = cluster.options.data_ports;
  internal::ClientTransfer terms;
  *terms.mutable_inputs() = plan.inputs();
  *terms.mutable_outputs() = plan.outputs();
  terms.set_host(DataHost(options.coordinator, cluster.membership.AddressOf(rank)));
  terms.set_tls(options.tls);
  terms.set_ticket_seconds(absl::ToDoubleSeconds(std::min(kTicketLife, options.idle_limit / 2)));
  terms.set_idle_seconds(absl::ToDoubleSeconds(options.idle_limit));
  return terms;
}

absl::Status SendMove(Attempt& attempt, v1::Route route) {
  internal::TaskCommand command;
  command.set_move(route);
  return attempt.SendAll(command);
}

}  // namespace

absl::StatusOr<v1::Route> AgreeOnRoute(Cluster& cluster, const AttendJob& job,
                                       const std::vector<Run>& keys, internal::Task task,
                                       Attempt& attempt, const TensorStream& stream) {
  v1::AttendResponse response;
  v1::TransferPlan& plan = *response.mutable_plan() = PlanTransfers(job, keys, attempt.layout());
  const bool offered = plan.ranks_size() > 0;
  for (int rank = 0; rank < attempt.size(); ++rank) {
    if (offered) {
      *task.mutable_transfer() =
          Terms(cluster, attempt.reservation().ranks[rank], plan.ranks(rank));
    }
    RETURN_IF_ERROR(attempt.Assign(rank, task));
  }
  // A call on a context has only some of Q, K and V.
  const auto is_absent = [&](const v1::TensorRows& rows) {
    return std::ranges::count(job.inputs, rows.tensor(), &InputTensor::name) == 0;
  };
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    ASSIGN_OR_RETURN(TaskReply* const reply, attempt.Expect(rank, &TaskReply::has_ticket));
    v1::RankPlan& own = *plan.mutable_ranks(rank);
    own.MergeFrom(reply->ticket());
    reply->clear_ticket();
    auto& inputs = *own.mutable_inputs();
    inputs.erase(std::remove_if(inputs.begin(), inputs.end(), is_absent), inputs.end());
    if (daemon::Address{.host = own.host()}.IsWildcard()) own.clear_host();
  }
  RETURN_IF_ERROR(stream.write(response));

  v1::AttendRequest answer;
  RETURN_IF_ERROR(stream.read(answer).status());
  const v1::Route route = answer.route();
  if (!answer.has_route()) return Invalid("route is unset in the message after the plan");
  RETURN_IF_ERROR(CheckRange("route", route, v1::ROUTE_COORDINATOR,
                             offered ? v1::Route_MAX : v1::ROUTE_COORDINATOR));
  if (offered && route == v1::ROUTE_COORDINATOR) RETURN_IF_ERROR(SendMove(attempt, route));
  return route;
}

absl::Status MoveTensors(Attempt& attempt, v1::Route route, const Caller& caller) {
  RETURN_IF_ERROR(SendMove(attempt, route));
  const absl::Cleanup ended = [&] { caller.requester->EndWait(); };
  std::vector<bool> moved(attempt.size());
  // A client may serve its ranks one after another, so it has stalled only if all of them wait.
  absl::Time last_piece = absl::Now();
  while (std::ranges::count(moved, false) > 0) {
    for (int rank = 0; rank < attempt.size(); ++rank) {
      if (moved[rank]) continue;
      const absl::StatusOr<TaskReply*> reply = attempt.Expect(rank, &TaskReply::has_moved);
      RETURN_IF_ERROR(caller.cancelled());  // A client that cancels also breaks its streams.
      RETURN_IF_ERROR(reply.status());
      moved[rank] = (*reply)->moved();
      last_piece = std::max(last_piece, absl::Now() - absl::Milliseconds((*reply)->stalled_ms()));
      (*reply)->Clear();
    }
    if (absl::Now() - last_piece >= kLeastStall) {
      caller.requester->BeginWait(last_piece);
    } else {
      caller.requester->EndWait();
    }
  }
  return absl::OkStatus();
}

}  // namespace ringattn::coordinator
