#include <algorithm>
#include <utility>

#include "base/status_macros.h"
#include "client/cpp/results.h"
#include "client/cpp/routes.h"

namespace ringattn::client {
namespace {

constexpr size_t kAlignment = 4096;
constexpr size_t kCopyBytes = size_t{1} << 26;

// Inputs that are in shared memory stay there. One region of the pool takes the others, and the
// results.
class SharedTransfer final : public Transfer {
 public:
  SharedTransfer(TransferJob job, std::shared_ptr<RegionPool> pool)
      : job_(std::move(job)), pool_(std::move(pool)) {}

  absl::Status Open() {
    std::vector<link::Connection> connections;
    for (const v1::RankPlan& rank : job_.plan.ranks()) {
      ASSIGN_OR_RETURN(link::Descriptor socket, link::DialUnix(rank.socket()));
      connections.emplace_back(std::move(socket), Within(kHandshakeTimeout, job_.cancelled));
    }
    RETURN_IF_ERROR(PlaceTensors());
    v1::RankHello hello;
    std::vector<int> descriptors;
    for (const auto& [name, place] : places_) {
      v1::SharedTensor& tensor = *hello.add_tensors();
      tensor.set_name(name);
      tensor.set_region(place.region->key);
      tensor.set_offset(place.offset);
      descriptors.insert(descriptors.end(),
                         {place.region->memory.get(), place.region->lifeline.get()});
    }
    for (int rank = 0; rank < job_.plan.ranks_size(); ++rank) {
      hello.set_ticket(job_.plan.ranks(rank).ticket());
      RETURN_IF_ERROR(Handshake(connections[rank], hello, descriptors));
    }
    for (const auto& [name, bytes] : job_.inputs) {
      if (places_[name].region == own_) RETURN_IF_ERROR(Copy(bytes, Bytes(name, bytes.size())));
    }
    return absl::OkStatus();
  }

  absl::Status Finish() override {
    RETURN_IF_ERROR(AllocateResults(job_.plan.results(), job_.result));
    const std::shared_ptr<void> loan(nullptr,
                                     [pool = pool_, region = own_](void*) { pool->Give(region); });
    for (const v1::TensorInfo& info : job_.plan.results().tensors()) {
      Tensor* tensor = FindResult(job_.result, info.name());
      if (tensor == nullptr) continue;
      const std::span<std::byte> bytes = Bytes(info.name(), BytesOf(info));
      if (lends_) tensor->data = Buffer(bytes, loan);
      if (!lends_) RETURN_IF_ERROR(Copy(bytes, tensor->data));
    }
    return absl::OkStatus();
  }

 private:
  struct Place {
    std::shared_ptr<Region> region;
    size_t offset = 0;
  };

  absl::Status PlaceTensors() {
    size_t end = 0;
    const auto append = [&](const std::string& name, size_t bytes) {
      places_[name].offset = std::exchange(end, end + (bytes / kAlignment + 1) * kAlignment);
    };
    for (const auto& [name, bytes] : job_.inputs) {
      if (const std::shared_ptr<Region> region = Region::Containing(bytes)) {
        places_[name] = {region, static_cast<size_t>(bytes.data() - region->bytes.data())};
        lends_ = true;
      } else {
        append(name, bytes.size());
      }
    }
    for (const auto& info : job_.plan.results().tensors()) append(info.name(), BytesOf(info));
    ASSIGN_OR_RETURN(own_, pool_->Take(end));
    for (auto& [name, place] : places_) {
      if (place.region == nullptr) place.region = own_;
    }
    return absl::OkStatus();
  }

  std::span<std::byte> Bytes(const std::string& name, size_t count) {
    return own_->bytes.subspan(places_[name].offset, count);
  }

  absl::Status Copy(std::span<const std::byte> from, std::span<std::byte> to) const {
    for (size_t at = 0; at < from.size(); at += kCopyBytes) {
      RETURN_IF_ERROR(job_.cancelled());
      std::copy_n(&from[at], std::min(kCopyBytes, from.size() - at), &to[at]);
    }
    return absl::OkStatus();
  }

  const TransferJob job_;
  const std::shared_ptr<RegionPool> pool_;
  std::map<std::string, Place> places_;
  std::shared_ptr<Region> own_;
  bool lends_ = false;  // A caller who uses shared memory gets the results in it, uncopied.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transfer>> OpenShared(const TransferJob& job,
                                                     std::shared_ptr<RegionPool> pool) {
  auto transfer = std::make_unique<SharedTransfer>(job, std::move(pool));
  RETURN_IF_ERROR(transfer->Open());
  return transfer;
}

}  // namespace ringattn::client
