// A block is a memfd that is named after a hash of its bytes, so that no file is left behind and
// the size of /dev/shm sets no limit. A rank finds one among the descriptors of its fellows.
#include "encoder/streaming/host_block.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "encoder/checkpoint/fingerprint.h"
#include "kernels/host_memory.h"

namespace ringattn::encoder {
namespace {

namespace fs = std::filesystem;

absl::Status Failure(const char* action, size_t bytes) {
  return absl::ResourceExhaustedError(absl::StrCat(
      "cannot ", action, " ", bytes,
      " bytes of host memory for streamed weights: ", std::generic_category().message(errno)));
}

std::string NameFor(std::span<const std::byte> bytes) {
  const Fingerprint hash;
  Fingerprint::Add({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  return absl::StrCat("ringattn-weights-", geteuid(), "-", hash.Digest());
}

// Processes come and go meanwhile, so an error only ends the list.
std::vector<fs::path> EntriesOf(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    entries.push_back(entry->path());
  }
  return entries;
}

std::string ProgramOf(const fs::path& process) {
  std::string name;
  std::getline(std::ifstream(process / "comm"), name);
  return name;
}

// A new descriptor of the memfd with this name, or -1.
int OpenExisting(const std::string& name) {
  const std::string program = ProgramOf("/proc/self");
  const auto is_block = [&](const fs::path& descriptor) {
    std::error_code error;
    return fs::read_symlink(descriptor, error).string().starts_with("/memfd:" + name);
  };
  for (const fs::path& process : EntriesOf("/proc")) {
    if (ProgramOf(process) != program) continue;
    for (const fs::path& descriptor : EntriesOf(process / "fd")) {
      const int file = is_block(descriptor) ? open(descriptor.c_str(), O_RDWR | O_CLOEXEC) : -1;
      if (file < 0) continue;
      // The other process may have used the number again before it was opened.
      struct stat state = {};
      if (is_block(absl::StrCat("/proc/self/fd/", file)) && fstat(file, &state) == 0 &&
          state.st_uid == geteuid()) {
        return file;
      }
      close(file);
    }
  }
  return -1;
}

// Ranks load in step, so they take turns here. The lock is a socket's abstract name, which ends
// with its holder. To go on without it costs at most a second copy.
int OpenOrCreate(const std::string& name) {
  const int lock = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const absl::Cleanup unlock = [lock] { close(lock); };
  sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = {}};
  name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  const absl::Time deadline = absl::Now() + absl::Seconds(5);
  while (bind(lock, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 &&
         errno == EADDRINUSE && absl::Now() < deadline) {
    absl::SleepFor(absl::Milliseconds(1));
  }
  const int existing = OpenExisting(name);
  return existing >= 0 ? existing : memfd_create(name.c_str(), MFD_CLOEXEC);
}

// A block grows only as it is written, and all its writers have the same bytes. So each may go on
// from its end, whether the one before is still at work or has died.
absl::Status Complete(int file, std::span<const std::byte> bytes) {
  constexpr size_t kStepBytes = 64 << 20;
  for (struct stat state = {}; fstat(file, &state) == 0;) {
    if (state.st_size >= std::ssize(bytes)) return absl::OkStatus();
    const std::span<const std::byte> rest = bytes.subspan(state.st_size);
    if (pwrite(file, rest.data(), std::min(rest.size(), kStepBytes), state.st_size) < 0 &&
        errno != EINTR) {
      break;
    }
  }
  return Failure("fill", bytes.size());
}

}  // namespace

absl::StatusOr<kernels::Buffer> KeepOnHost(kernels::Device& device,
                                           std::span<const std::byte> bytes) {
  const size_t size = bytes.size();
  if (size == 0) return kernels::Buffer();
  const int file = OpenOrCreate(NameFor(bytes));
  if (file < 0) return Failure("create", size);
  absl::Cleanup close_file = [file] { close(file); };
  RETURN_IF_ERROR(Complete(file, bytes));
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, 0);
  if (mapped == MAP_FAILED) return Failure("map", size);
  auto* host = static_cast<std::byte*>(mapped);
  const absl::StatusOr<std::byte*> address =
      kernels::MapHostMemory(device, host, std::ssize(bytes));
  if (!address.ok()) {
    munmap(host, size);
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot pin ", size,
                     " bytes of host memory for streamed weights: ", address.status().message()));
  }
  std::move(close_file).Cancel();
  return kernels::Buffer(*address, std::ssize(bytes), [&device, host, size, file](void*) {
    kernels::UnpinHostMemory(device, host);
    munmap(host, size);
    close(file);
  });
}

}  // namespace ringattn::encoder
