#include "coordinator/scheduling/backlog.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_format.h"
#include "coordinator/scheduling/retry_delay.h"

namespace ringattn::coordinator {
namespace {

// Of a call's time. The rest is for its way to the ranks and back, and for the estimate's error.
constexpr double kUsableShare = 0.8;
// Of a job's own time: what the few later jobs that share a full rank with it get before it ends.
constexpr double kLostToLaterJobs = 1.5;
// How much of the history each attempt keeps.
constexpr double kDecay = 0.85;
// Small attempts use a device badly, so they say nothing of work that is this many times larger.
constexpr double kFurthestExtrapolation = 16;
// An attempt that took less than this many times its copies of weights says nothing of arithmetic.
constexpr double kBoundByCopies = 1.5;
// A client that has stalled for so long is keeping no rank busy.
constexpr absl::Duration kStalled = absl::Milliseconds(250);
// How early a client may seem to give up at its own deadline.
constexpr absl::Duration kDeadlineSlack = absl::Milliseconds(5);

}  // namespace

double Backlog::ArithmeticSeconds(const Work& work) const {
  const double at_best = measured_flops_ > 0 ? work.flops / (2 * measured_flops_) : 0;
  const History& past = history_[work.kind];
  if (past.flops == 0) return at_best;
  const double known = std::min(work.flops, kFurthestExtrapolation * past.flops / past.attempts);
  const double learnt = known * past.seconds / past.flops;
  return known < work.flops ? std::max(learnt, at_best) : learnt;
}

// Streamed weights arrive while the device computes, and a batch's calls share them.
double Backlog::SecondsOf(const Work& work) const {
  return std::max(ArithmeticSeconds(work), work.batched ? 0 : work.passes * copy_seconds_);
}

double Backlog::SecondsLeft(const Call& call, absl::Time now) const {
  if (call.requester->StalledFor(now) >= kStalled) return 0;
  const double whole = SecondsOf(call.work);
  return std::max(whole - call.served, whole / 10);
}

// Batched calls of one flow keep their order. Any other job shares the ranks with the call, and so
// delays it by no more than the call's own time. Another flow gets only its fair share meanwhile.
double Backlog::SecondsAhead(const Flow& flow, const Work& work, absl::Time now) const {
  const double own = SecondsOf(work);
  std::map<std::pair<size_t, v1::Priority>, double> flows;
  for (const Call& call : calls_) {
    const double left = SecondsLeft(call, now);
    flows[{call.requester->client(), call.work.priority}] +=
        work.batched && call.work.batched ? left : std::min(left, own);
  }
  const double in_flow = std::exchange(flows[{flow.client, flow.priority}], 0);
  const double fair = (in_flow + own) / WeightOf(flow.priority);
  double ahead = in_flow;
  for (const auto& [other, left] : flows) ahead += std::min(left, fair * WeightOf(other.second));
  return ahead;
}

absl::StatusOr<Lease> Backlog::Accept(const std::shared_ptr<Requester>& requester,
                                      const Work& work) {
  const absl::Time now = clock_();
  const absl::MutexLock lock(&mutex_);
  bool queued = false;
  if (requester->deadline() < absl::InfiniteFuture() || longest_wait_ < absl::InfiniteDuration()) {
    const absl::Duration wait =
        absl::Seconds(SecondsAhead({requester->client(), work.priority}, work, now) / ranks_);
    const absl::Duration own = absl::Seconds(SecondsOf(work) / ranks_);
    const absl::Duration left = requester->deadline() - now;
    // If it is late all by itself, to try again would not help.
    queued = wait > own / 2;
    // While calls are being refused, more are sure to follow this one.
    const bool followed = now - last_refusal_ < wait + own;
    const absl::Duration needed =
        wait + own + (followed ? std::min(wait, kLostToLaterJobs * own) : absl::ZeroDuration());
    const absl::Duration late = queued ? needed - kUsableShare * left : absl::ZeroDuration();
    if (const absl::Duration excess = std::max(late, wait - longest_wait_);
        excess > absl::ZeroDuration()) {
      last_refusal_ = now;
      const bool by_deadline = late == excess;
      return TryAgainLater(
          absl::StrFormat(
              "the service is overloaded: the call would wait about %.3g s, but %s %.3g s",
              absl::ToDoubleSeconds(wait),
              by_deadline ? "it must finish within" : "--queue-timeout is",
              absl::ToDoubleSeconds(by_deadline ? left : longest_wait_)),
          std::max(std::min(excess, wait), absl::Milliseconds(10)));
    }
  }
  const History& past = history_[work.kind];
  const double judged_at = queued && past.flops > 0 ? past.seconds / past.flops : 0;
  const auto call = calls_.insert(calls_.end(), {requester, work, 0, judged_at});
  return MakeLease(mutex_, [this, call] {
    if (call->requester->deadline() <= clock_() + kDeadlineSlack) NoteMiss(*call);
    calls_.erase(call);
  });
}

// If every call ran out of time, no attempt would finish to correct the estimate. Calls that were
// judged by the same one tell of one mistake, so together they at most double it.
void Backlog::NoteMiss(const Call& call) {
  History& past = history_[call.work.kind];
  past.seconds = std::clamp(2 * call.judged_at * past.flops, past.seconds, 1.05 * past.seconds);
}

void Backlog::Learn(const Work& work, double seconds) {
  const absl::MutexLock lock(&mutex_);
  if (seconds < kBoundByCopies * work.passes * copy_seconds_) return;
  History& past = history_[work.kind];
  past = {kDecay * past.attempts + 1, kDecay * past.flops + work.flops,
          kDecay * past.seconds + seconds};
}

void Backlog::Tick(const Epoch* epoch) {
  const absl::Time now = clock_();
  const absl::MutexLock lock(&mutex_);
  if (epoch != nullptr) {
    ranks_ = static_cast<int>(epoch->budgets.size());
    measured_flops_ = std::max(epoch->hardware.flops, epoch->hardware.f32_flops);
    copy_seconds_ = epoch->copy_seconds;
  }
  const double elapsed = absl::ToDoubleSeconds(now - std::exchange(last_tick_, now));
  int wanted = 0;
  for (const Call& call : calls_) wanted += call.requester->computing_ranks;
  const double share = static_cast<double>(ranks_) / std::max(wanted, ranks_);
  for (Call& call : calls_) call.served += elapsed * share * call.requester->computing_ranks;
}

double Backlog::seconds() const {
  const absl::Time now = clock_();
  const absl::MutexLock lock(&mutex_);
  double sum = 0;
  for (const Call& call : calls_) sum += SecondsLeft(call, now);
  return sum / ranks_;
}

}  // namespace ringattn::coordinator
