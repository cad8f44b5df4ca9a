// Which GPU and which cores a worker takes, on hosts that are made up here.
#include <gmock/gmock.h>
#include <unistd.h>

#include <fstream>
#include <future>
#include <thread>

#include "daemon/introduction.h"
#include "worker/gpus.h"

namespace ringattn::worker {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;

struct Task {
  std::string host;
  std::vector<std::string> visible;
};

// Each task's GPU and its sharers, when MPI starts the tasks after a coordinator.
std::vector<std::string> Launch(const std::vector<Task>& tasks) {
  std::vector<std::string> groups = {""};
  for (const Task& task : tasks) {
    std::vector<Gpu> gpus;
    for (const std::string& uuid : task.visible) gpus.emplace_back().uuid = uuid;
    groups.push_back(task.host + ViewOf(gpus));
  }
  std::vector<std::string> taken;
  for (int rank = 0; rank < std::ssize(tasks); ++rank) {
    const daemon::Place place = daemon::PlaceAmong(groups, rank + 1);
    EXPECT_EQ(place.rank, rank);
    EXPECT_EQ(place.workers, std::ssize(tasks));
    const auto& visible = tasks[rank].visible;
    const DeviceAssignment assigned =
        AssignDevice(std::ssize(visible), place.local_rank, place.local_ranks);
    taken.push_back(visible[assigned.ordinal] + "/" + std::to_string(assigned.sharers));
  }
  return taken;
}

TEST(Launch, ShowsEveryTaskAllGpus) {
  const Task a = {"a", {"a0", "a1"}};
  const Task b = {"b", {"b0", "b1"}};
  EXPECT_THAT(Launch({a, a, b, b}), ElementsAre("a0/1", "a1/1", "b0/1", "b1/1"));
  EXPECT_THAT(Launch({a, b, a, b}), ElementsAre("a0/1", "b0/1", "a1/1", "b1/1"));
}

TEST(Launch, ShowsEachTaskItsOwnGpus) {
  EXPECT_THAT(Launch({{"a", {"0"}}, {"a", {"1"}}, {"a", {"2"}}}), ElementsAre("0/1", "1/1", "2/1"));
  const Task left = {"a", {"0", "1"}};
  const Task right = {"a", {"2", "3"}};
  EXPECT_THAT(Launch({left, right, left, right}), ElementsAre("0/1", "2/1", "1/1", "3/1"));
}

TEST(Launch, StartsMoreTasksThanGpus) {
  const Task task = {"a", {"0", "1"}};
  EXPECT_THAT(Launch({task, task, task}), ElementsAre("0/2", "1/1", "0/2"));
  EXPECT_THAT(Launch({{"a", {"0"}}, {"a", {"0"}}}), ElementsAre("0/2", "0/2"));
}

TEST(Launch, GivesALocalRankAlone) {
  EXPECT_EQ(AssignDevice(8, 5, std::nullopt), (DeviceAssignment{.ordinal = 5, .sharers = 1}));
  EXPECT_EQ(AssignDevice(1, 5, std::nullopt), (DeviceAssignment{.ordinal = 0, .sharers = 1}));
}

// The cores from `first` to `last` are allowed, and sysfs has `list` for the GPU.
std::vector<int> Near(const std::string& list, int first, int last,
                      const std::string& address = "0000:3B:00.0") {
  const fs::path sysfs = fs::path(testing::TempDir()) / ("sysfs-" + std::to_string(getpid()));
  const fs::path device = sysfs / "bus/pci/devices/0000:3b:00.0";
  fs::create_directories(device);
  std::ofstream(device / "local_cpulist") << list << '\n';
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  for (int core = first; core <= last; ++core) CPU_SET(core, &allowed);
  const auto cores = CoresNear({.pci_address = address}, allowed, sysfs);
  fs::remove_all(sysfs);
  std::vector<int> listed;
  for (int core = 0; cores && core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &*cores)) listed.push_back(core);
  }
  return listed;
}

TEST(Binding, TakesTheAllowedCoresOfTheGpusNode) {
  EXPECT_THAT(Near("4-6,12-13,15", 0, 15), ElementsAre(4, 5, 6, 12, 13, 15));
  EXPECT_THAT(Near("8-2000", 6, 11), ElementsAre(8, 9, 10, 11));
}

TEST(Binding, LeavesWhatItCannotImprove) {
  EXPECT_THAT(Near("0-15", 0, 15), ElementsAre());
  EXPECT_THAT(Near("0-7", 8, 15), ElementsAre());
  EXPECT_THAT(Near("0-7", 7, 15), ElementsAre());
  EXPECT_THAT(Near("", 0, 15), ElementsAre());
  EXPECT_THAT(Near("0-7", 0, 15, "0000:9a:00.0"), ElementsAre());
}

TEST(Binding, MovesThreadsThatAlreadyRun) {
  cpu_set_t before;
  ASSERT_EQ(sched_getaffinity(0, sizeof before, &before), 0);
  if (CPU_COUNT(&before) < 2) GTEST_SKIP() << "needs two cores";
  std::promise<void> done;
  std::jthread other([&] { done.get_future().wait(); });
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);

  BindProcess(one);
  cpu_set_t after;
  EXPECT_EQ(pthread_getaffinity_np(other.native_handle(), sizeof after, &after), 0);
  EXPECT_TRUE(CPU_EQUAL(&after, &one));
  done.set_value();
  BindProcess(before);
}

}  // namespace
}  // namespace ringattn::worker
