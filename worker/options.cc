#include "worker/options.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "base/host_name.h"
#include "base/invalid.h"
#include "base/status_macros.h"
#include "daemon/address.h"
#include "daemon/flags.h"
#include "daemon/introduction.h"
#include "daemon/log.h"
#include "daemon/process.h"
#include "worker/dialer.h"
#include "worker/gpus.h"

namespace ringattn::worker {
namespace {

constexpr int64_t kUnset = -1;

// What needs more work before it is an option.
struct RawFlags {
  int64_t rank = kUnset;
  int64_t local_rank = kUnset;
  int64_t local_ranks = kUnset;
  int64_t threads = 0;
  int64_t data_port = 0;
  std::string device = "auto";
  std::string transport = "auto";
  std::string dtype;
  std::string quantize;
};

absl::Status ParseFlags(int argc, char** argv, RawFlags& raw, Options& options) {
  constexpr int64_t kMany = 1 << 16;
  daemon::Flags flags(
      "One rank of a ringattn service. Under MPI it needs no flags to find its place.");
  flags.Text("coordinator", "HOST:PORT", &options.coordinator,
             "Whom to dial. unix:PATH works too.");
  flags.Integer("rank", 0, kMany, &raw.rank, "This worker's, from 0.");
  flags.Integer("local-rank", 0, kMany, &raw.local_rank,
                "Its place on this host. It picks the GPU.");
  flags.Integer("local-ranks", 1, kMany, &raw.local_ranks,
                "How many workers see its GPUs, or use its CPU. Default: its device is its own.");
  flags.Choice("device", {"auto", "cpu", "cuda"}, &raw.device, "auto takes a GPU if there is one.");
  flags.Choice("transport", {"auto", "nccl", "peer-copy", "gloo"}, &raw.transport,
               "On GPUs, auto is peer-copy within a host and nccl beyond. On CPUs it is gloo.");
  flags.Text("address", "HOST", &options.address,
             "Where the other ranks dial this host. Default: as the coordinator sees it.");
  flags.Integer("data-port", 0, 65535, &raw.data_port,
                "For direct streams, plus the rank. Default: any free one.");
  flags.Text("model", "DIR", &options.model_folder, "A Hugging Face checkpoint, for Encode.");
  flags.Text("model-name", "NAME", &options.model_name, "For clients. Default: the folder's.");
  flags.Choice("dtype", {"f32", "f16", "bf16"}, &raw.dtype,
               "The model's. Default: f32 on a CPU, and 16 bits on a GPU.");
  flags.Integer("max-tokens", 1, kMaxLength, &options.model.max_tokens,
                "The longest sequence. Default: the checkpoint's limit.");
  flags.Choice("quantize", {"fp8"}, &raw.quantize,
               "Multiply the model's matrices in 8 bits, on a GPU that can.");
  flags.Switch("batch-invariant", &options.model.batch_invariant,
               "Give a text the same bits alone and in any batch.");
  flags.Switch("random-weights", &options.model.random_weights,
               "Read only config.json, for benchmarks.");
  flags.Switch("check-model", &options.check_model,
               "Check all of the model's files but its weights, and exit.");
  flags.Integer("threads", 1, 1024, &raw.threads,
                "On a CPU. Default: an equal share of the cores.");
  flags.Bytes("memory-budget", 1, int64_t{1} << 50, &options.device.memory_budget,
              "Of the device's memory, such as 8GiB. Weights that do not fit are streamed from the "
              "host's. Default: an equal share of most of it.");
  flags.Text("ready-file", "PATH", &options.ready_file,
             "Exists while this worker has joined, and is touched with each heartbeat.");
  flags.Seconds("coordinator-timeout", &options.coordinator_timeout,
                "Exit if the coordinator stays away for this long.");
  flags.Seconds("abort-timeout", &options.abort_timeout,
                "Exit if an ended epoch's work has not stopped after this long.");
  flags.Text("token-file", "PATH", &options.credentials.token,
             "The token that the coordinator asks for.");
  flags.Text("tls-ca", "PATH", &options.credentials.authority,
             "Dial with TLS, trusting this authority.");
  flags.Text("tls-cert", "PATH", &options.credentials.certificate,
             "This worker's, for mutual TLS.");
  flags.Text("tls-key", "PATH", &options.credentials.key, "Its private key.");
  return flags.Parse(argc, argv);
}

// The worker will empty and remove it, so it must not be some other file named by mistake.
absl::Status ClearReadyFile(const std::string& path) {
  if (path.empty()) return absl::OkStatus();
  std::error_code error;
  const bool made = std::ofstream(path, std::ios::app).is_open();
  if (made && std::filesystem::file_size(path, error) == 0) {
    if (std::filesystem::remove(path, error)) return absl::OkStatus();
  }
  return Invalid("--ready-file is '", path, "', which ",
                 made ? "is not an empty file" : "cannot be written");
}

absl::Status FindPlace(RawFlags& raw, const std::vector<Gpu>& gpus, Options& options) {
  if (raw.rank == kUnset && daemon::LaunchedByMpi()) {
    ASSIGN_OR_RETURN(const daemon::Place place,
                     daemon::BeginIntroduction(daemon::Role::kWorker, ViewOf(gpus)));
    ASSIGN_OR_RETURN(const std::string address, daemon::FinishIntroduction(""));
    if (options.coordinator.empty()) options.coordinator = address;
    raw.rank = place.rank;
    if (raw.local_rank == kUnset) {
      raw.local_rank = place.local_rank;
      if (raw.local_ranks == kUnset) raw.local_ranks = place.local_ranks;
    }
  }
  if (options.coordinator.empty()) return Invalid("--coordinator is missing, and MPI started none");
  if (!options.coordinator.starts_with("unix:")) {
    RETURN_IF_ERROR(daemon::Address::Parse("--coordinator", options.coordinator).status());
  }
  if (raw.rank == kUnset) return Invalid("--rank is missing, and MPI did not start this worker");
  options.rank = static_cast<int>(raw.rank);
  raw.local_rank = std::max<int64_t>(raw.local_rank, 0);
  if (raw.local_ranks != kUnset && raw.local_rank >= raw.local_ranks) {
    return Invalid("--local-rank is ", raw.local_rank, ", but --local-ranks is ", raw.local_ranks);
  }
  options.data_port = raw.data_port == 0 ? 0 : static_cast<int>(raw.data_port + raw.rank);
  if (options.data_port > 65535) {
    return Invalid("--data-port plus the rank is ", options.data_port, ", which is no port");
  }
  return absl::OkStatus();
}

absl::Status ChooseDevice(const RawFlags& raw, const std::vector<Gpu>& gpus, Options& options) {
  if (raw.device == "cuda" && gpus.empty()) {
    return Invalid("--device is cuda, but this host has no GPU that this build can use");
  }
  const DeviceAssignment assigned =
      AssignDevice(std::max(static_cast<int>(gpus.size()), 1), static_cast<int>(raw.local_rank),
                   raw.local_ranks == kUnset ? std::nullopt : std::optional<int>(raw.local_ranks));
  kernels::DeviceOptions& device = options.device;
  device.kind = gpus.empty() ? DeviceKind::kCpu : DeviceKind::kCuda;
  device.threads = static_cast<int>(raw.threads);
  device.ordinal = assigned.ordinal;
  device.sharers = assigned.sharers;
  daemon::Log("rank ", options.rank, " is local rank ", raw.local_rank, " of ", HostName(),
              ", and takes ", gpus.empty() ? "the CPU" : absl::StrCat("GPU ", assigned.ordinal));
  if (cpu_set_t allowed; !gpus.empty() && sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    if (const auto cores = CoresNear(gpus[assigned.ordinal], allowed)) BindProcess(*cores);
  }

  for (const auto kind : {TransportKind::kNccl, TransportKind::kPeerCopy, TransportKind::kGloo}) {
    if (raw.transport == Name(kind)) options.transport = kind;
  }
  return absl::OkStatus();
}

absl::Status ChooseModel(const RawFlags& raw, Options& options) {
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    if (raw.dtype == Name(dtype)) options.model.dtype = dtype;
  }
  options.model.fp8 = raw.quantize == "fp8";
  if (options.model_folder.empty() && (options.model.fp8 || options.model.batch_invariant)) {
    return Invalid(options.model.fp8 ? "--quantize" : "--batch-invariant", " needs --model");
  }
  if (options.model_folder.empty() && options.model.random_weights) {
    return Invalid("--random-weights needs --model");
  }
  if (options.model_folder.empty() && options.check_model) {
    return Invalid("--check-model needs --model");
  }
  if (options.model_folder.empty() &&
      (options.model.dtype || options.model.max_tokens > 0 || !options.model_name.empty())) {
    daemon::Log("warning: --dtype, --max-tokens and --model-name do nothing without --model");
  }
  if (options.model_name.empty()) {
    const auto folder = (std::filesystem::path(options.model_folder) / "").lexically_normal();
    options.model_name = folder.parent_path().filename();
  }
  if (options.model_name.empty()) options.model_name = options.model_folder;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Options> ParseOptions(int argc, char** argv) {
  RawFlags raw;
  Options options;
  RETURN_IF_ERROR(ParseFlags(argc, argv, raw, options));
  RETURN_IF_ERROR(ReadCredentials(options.credentials).status());
  RETURN_IF_ERROR(ClearReadyFile(options.ready_file));
  RETURN_IF_ERROR(ChooseModel(raw, options));
  if (options.check_model) return options;
  const std::vector<Gpu> gpus = raw.device == "cpu" ? std::vector<Gpu>() : VisibleGpus();
  RETURN_IF_ERROR(FindPlace(raw, gpus, options));
  RETURN_IF_ERROR(ChooseDevice(raw, gpus, options));
  return options;
}

}  // namespace ringattn::worker
