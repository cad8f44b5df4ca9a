// The pollers of a completion queue, with alarms in the place of messages.
#include "coordinator/server/pollers.h"

#include <grpcpp/alarm.h>
#include <grpcpp/server_builder.h>

#include <future>
#include <latch>
#include <list>
#include <thread>

#include "gtest/gtest.h"

namespace ringattn::coordinator {
namespace {

constexpr int kManyMoreThanPollers = 32;

Pollers& Started() {
  static Pollers* const pollers = [] {
    auto* const own = new Pollers(*grpc::ServerBuilder().AddCompletionQueue().release());
    own->Start();
    return own;
  }();
  return *pollers;
}

void Ring(grpc::Alarm& alarm, void* tag) {
  alarm.Set(&Started().queue(), gpr_inf_past(GPR_CLOCK_MONOTONIC), tag);
}

// The pollers start in the background, so the first work may find none to spare.
TEST(Pollers, WorkStaysOnTheThreadOfItsCompletion) {
  bool stayed = false;
  for (int attempt = 0; attempt < 100'000 && !stayed; ++attempt) {
    const auto same = std::make_shared<std::promise<bool>>();
    grpc::Alarm alarm;
    Ring(alarm, Pollers::Tag([same](bool) {
           Started().Run([same, poller = std::this_thread::get_id()] {
             same->set_value(poller == std::this_thread::get_id());
           });
         }));
    stayed = same->get_future().get();
  }
  EXPECT_TRUE(stayed);
}

TEST(Pollers, WorkThatWaitsHoldsUpNoOtherCompletion) {
  const auto all_began = std::make_shared<std::latch>(kManyMoreThanPollers + 1);
  std::list<grpc::Alarm> alarms(kManyMoreThanPollers);
  for (grpc::Alarm& alarm : alarms) {
    Ring(alarm, Started().BlockingTag([all_began](bool) { all_began->arrive_and_wait(); }));
  }
  grpc::Alarm last;
  EXPECT_TRUE(Started().Await([&](void* tag) { Ring(last, tag); }));
  all_began->arrive_and_wait();
}

TEST(Pollers, AwaitSaysThatAnOperationHasFailed) {
  grpc::Alarm alarm;
  EXPECT_FALSE(Started().Await([&](void* tag) {
    alarm.Set(&Started().queue(), gpr_inf_future(GPR_CLOCK_MONOTONIC), tag);
    alarm.Cancel();
  }));
}

}  // namespace
}  // namespace ringattn::coordinator
