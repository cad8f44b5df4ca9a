#include "client/cpp/routes.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "client/cpp/results.h"
#include "link/rows.h"

namespace ringattn::client {
namespace {

// A smaller call gains less than a plan and its connections cost.
constexpr size_t kMinPlannedBytes = size_t{4} << 20;
// Unless it is asked to, a client makes no second copy of more than this.
constexpr size_t kMaxStagedBytes = size_t{4} << 30;
// After a silent port, as behind a firewall.
constexpr absl::Duration kShunTime = absl::Minutes(1);

absl::Status CheckPlan(const TransferJob& job) {
  std::map<std::string, int64_t> results;
  for (const v1::TensorInfo& info : job.plan.results().tensors()) {
    if (FindResult(job.result, info.name()) != nullptr) results[info.name()] = BytesOf(info);
  }
  const auto fits_input = [&](const v1::TensorRows& rows) {
    const auto input = job.inputs.find(rows.tensor());
    return input != job.inputs.end() && link::FitsIn(rows, std::ssize(input->second));
  };
  const auto fits_result = [&](const v1::TensorRows& rows) {
    return results.contains(rows.tensor()) && link::FitsIn(rows, results[rows.tensor()]);
  };
  bool fits = std::ranges::all_of(job.plan.padding(), fits_result);
  for (const v1::RankPlan& rank : job.plan.ranks()) {
    fits &= std::ranges::all_of(rank.inputs(), fits_input) &&
            std::ranges::all_of(rank.outputs(), fits_result);
  }
  return fits ? absl::OkStatus() : BadReply("a plan that does not fit the tensors");
}

size_t StagedBytes(const TensorBytes& inputs) {
  size_t total = 0;
  for (const auto& [name, bytes] : inputs) total += Region::Containing(bytes) ? 0 : bytes.size();
  return total;
}

}  // namespace

absl::Status Handshake(link::Connection& connection, const v1::RankHello& hello,
                       std::span<const int> descriptors) {
  RETURN_IF_ERROR(connection.SendMessage(hello.SerializeAsString(), descriptors));
  ASSIGN_OR_RETURN(const std::string answer, connection.ReceiveMessage());
  if (answer == link::kWelcome) return absl::OkStatus();
  return absl::UnavailableError("a rank refused the client: " + answer);
}

link::CancelCheck Within(absl::Duration limit, link::CancelCheck cancelled) {
  return [end = absl::Now() + limit, cancelled = std::move(cancelled)] {
    return absl::Now() < end ? cancelled() : absl::DeadlineExceededError("a rank did not answer");
  };
}

Router::Router(const std::string& address) {
  if (address.starts_with("unix:")) return;
  const std::string host = address.substr(0, address.rfind(':'));
  host_ = std::string(absl::StripSuffix(absl::StripPrefix(host, "["), "]"));
}

bool Router::WantsPlan(v1::Route asked, const TensorBytes& inputs) {
  if (asked != v1::ROUTE_UNSPECIFIED) return asked != v1::ROUTE_COORDINATOR;
  size_t total = 0;
  for (const auto& [name, bytes] : inputs) total += bytes.size();
  return total >= kMinPlannedBytes;
}

absl::StatusOr<Router::Choice> Router::Open(v1::Route route, const TransferJob& job) {
  if (job.plan.ranks().empty()) {
    return absl::InvalidArgumentError("this job has too many sequences for the route it asks for");
  }
  ASSIGN_OR_RETURN(auto transfer,
                   route == v1::ROUTE_DIRECT ? OpenDirect(job, host_) : OpenShared(job, pool_));
  return Choice{route, std::move(transfer)};
}

absl::StatusOr<Router::Choice> Router::Choose(v1::Route asked, const TransferJob& job) {
  RETURN_IF_ERROR(CheckPlan(job));
  if (asked != v1::ROUTE_UNSPECIFIED) {
    absl::StatusOr<Choice> forced = Open(asked, job);
    if (!absl::IsDeadlineExceeded(forced.status())) return forced;
    RETURN_IF_ERROR(job.cancelled());
    return absl::UnavailableError(forced.status().message());
  }
  if (StagedBytes(job.inputs) <= kMaxStagedBytes) {
    if (auto shared = Open(v1::ROUTE_SHARED_MEMORY, job); shared.ok()) return shared;
  }
  if (const absl::MutexLock lock(&mutex_); absl::Now() < shun_direct_until_) return Choice{};
  absl::StatusOr<Choice> direct = Open(v1::ROUTE_DIRECT, job);
  if (direct.ok()) return direct;
  RETURN_IF_ERROR(job.cancelled());
  const absl::MutexLock lock(&mutex_);
  if (absl::IsDeadlineExceeded(direct.status())) shun_direct_until_ = absl::Now() + kShunTime;
  return Choice{};
}

void FillPadding(const v1::TransferPlan& plan, AttendResult& result) {
  for (const v1::TensorRows& rows : plan.padding()) {
    std::byte* tensor = FindResult(result, rows.tensor())->data.data();
    link::ForEachBlock(rows, int64_t{1} << 30, [&](const link::Block& block) {
      if (rows.tensor() == "lse") {
        std::fill_n(reinterpret_cast<float*>(tensor + block.offset), block.bytes() / sizeof(float),
                    -std::numeric_limits<float>::infinity());
      } else {
        std::fill_n(tensor + block.offset, block.bytes(), std::byte{0});
      }
      return absl::OkStatus();
    }).IgnoreError();
  }
}

}  // namespace ringattn::client
