#include "daemon/introduction.h"

#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/host_name.h"
#include "base/status_macros.h"
#include "daemon/process.h"

namespace ringattn::daemon {
namespace {

absl::Status Check(int code, const char* call) {
  if (code == MPI_SUCCESS) return absl::OkStatus();
  char text[MPI_MAX_ERROR_STRING] = {};
  int length = 0;
  MPI_Error_string(code, text, &length);
  return absl::InternalError(absl::StrCat(call, " failed: ", text));
}

// Under the mpirun of another Open MPI, each process may take itself for the only one.
absl::Status CheckLauncher(const std::string& launched) {
  int size = 0;
  RETURN_IF_ERROR(Check(MPI_Comm_size(MPI_COMM_WORLD, &size), "MPI_Comm_size"));
  if (launched.empty() || launched == absl::StrCat(size)) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("mpirun started ", launched, " processes, but MPI counts ", size,
                   ": use the mpirun of the Open MPI that ringattn links"));
}

// Every process's text, by MPI rank.
absl::StatusOr<std::vector<std::string>> Gather(const std::string& own) {
  constexpr int kBytes = 512;
  int size = 0;
  RETURN_IF_ERROR(Check(MPI_Comm_size(MPI_COMM_WORLD, &size), "MPI_Comm_size"));
  std::array<char, kBytes> mine = {};
  own.copy(mine.data(), kBytes - 1);
  std::vector<std::array<char, kBytes>> all(size);
  RETURN_IF_ERROR(Check(
      MPI_Allgather(mine.data(), kBytes, MPI_CHAR, all.data(), kBytes, MPI_CHAR, MPI_COMM_WORLD),
      "MPI_Allgather"));
  std::vector<std::string> texts;
  texts.reserve(size);
  for (const auto& text : all) texts.emplace_back(text.data());
  return texts;
}

}  // namespace

Place PlaceAmong(const std::vector<std::string>& groups, int own) {
  Place place;
  for (int index = 0; index < std::ssize(groups); ++index) {
    if (groups[index].empty()) continue;
    ++place.workers;
    place.rank += index < own;
    place.local_ranks += groups[index] == groups[own];
    place.local_rank += groups[index] == groups[own] && index < own;
  }
  return place;
}

bool LaunchedByMpi() {
  return std::ranges::any_of(std::array{"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"},
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

absl::StatusOr<Place> BeginIntroduction(Role role, const std::string& view) {
  const char* variable = std::getenv("OMPI_COMM_WORLD_SIZE");
  const std::string launched = variable == nullptr ? "" : variable;
  int provided = 0;
  RETURN_IF_ERROR(
      Check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided), "MPI_Init"));
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  int own = 0;
  RETURN_IF_ERROR(Check(MPI_Comm_rank(MPI_COMM_WORLD, &own), "MPI_Comm_rank"));
  RETURN_IF_ERROR(CheckLauncher(launched));

  const std::string group = role == Role::kWorker ? absl::StrCat(HostName(), " ", view) : "";
  ASSIGN_OR_RETURN(const auto groups, Gather(group));
  const Place place = PlaceAmong(groups, own);
  if (const int64_t coordinators = std::ssize(groups) - place.workers; coordinators > 1) {
    return absl::InvalidArgumentError(
        absl::StrCat("MPI started ", coordinators, " coordinators, but a service has one"));
  }
  return place;
}

absl::StatusOr<std::string> FinishIntroduction(const std::string& address) {
  ASSIGN_OR_RETURN(const auto addresses, Gather(address));
  RETURN_IF_ERROR(Check(MPI_Finalize(), "MPI_Finalize"));
  return *std::ranges::max_element(addresses);
}

}  // namespace ringattn::daemon
