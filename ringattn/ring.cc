#include "ringattn/ring.h"

#include "base/status_macros.h"
#include "ringattn/rank.h"

#ifdef RINGATTN_CUDA
#include "kernels/cuda/runtime.h"
#endif

namespace ringattn {
namespace {

// What a ring shares with its attentions, so that they may be destroyed in any order.
struct Connection {
  std::unique_ptr<internal::Rank> rank;
#ifdef RINGATTN_CUDA
  kernels::cuda::UniqueEvent handover;
#endif

  // Runs `queue_work`, whose work goes on the device's own queue, as if that queue were `stream`.
  template <typename QueueWork>
  absl::Status InOrderOn([[maybe_unused]] void* stream, QueueWork queue_work) {
#ifdef RINGATTN_CUDA
    if (rank->device().info().kind == DeviceKind::kCuda) {
      cudaStream_t queue = kernels::cuda::Activate(rank->device());
      if (handover == nullptr) {
        ASSIGN_OR_RETURN(handover, kernels::cuda::CreateEvent(kernels::cuda::Timing::kOff));
      }
      RETURN_IF_CUDA_ERROR(cudaEventRecord(handover.get(), static_cast<cudaStream_t>(stream)));
      RETURN_IF_CUDA_ERROR(cudaStreamWaitEvent(queue, handover.get()));
      RETURN_IF_ERROR(queue_work());
      RETURN_IF_CUDA_ERROR(cudaEventRecord(handover.get(), queue));
      RETURN_IF_CUDA_ERROR(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream), handover.get()));
      return absl::OkStatus();
    }
#endif
    return queue_work();
  }
};

class PreparedAttention final : public Attention {
 public:
  PreparedAttention(std::shared_ptr<Connection> connection, internal::PreparedJob job)
      : connection_(std::move(connection)), job_(std::move(job)) {}

  std::span<const TokenRange> query_shard() const override { return job_.queries; }
  std::span<const TokenRange> key_shard() const override { return job_.keys; }
  int64_t query_rows() const override { return internal::CountRows(job_.queries); }
  int64_t key_rows() const override { return internal::CountRows(job_.keys); }
  KernelKind kernel() const override { return job_.executor->kernel(); }
  bool sage() const override { return job_.sage; }
  std::string_view sage_obstacle() const override { return job_.sage_obstacle; }

  absl::Status Run(const AttentionTensors& tensors, void* stream) override {
    return connection_->InOrderOn(stream, [&] { return job_.executor->Run(tensors); });
  }

 private:
  const std::shared_ptr<Connection> connection_;
  const internal::PreparedJob job_;
};

class ConnectedRing final : public Ring {
 public:
  explicit ConnectedRing(std::shared_ptr<Connection> connection)
      : connection_(std::move(connection)) {}

  absl::StatusOr<std::unique_ptr<Attention>> Prepare(const AttentionSpec& spec,
                                                     const AttentionOptions& options) override {
    ASSIGN_OR_RETURN(internal::PreparedJob job, connection_->rank->Prepare(spec, options));
    return std::make_unique<PreparedAttention>(connection_, std::move(job));
  }

  absl::Status Wait() override { return connection_->rank->transport().Drain(); }
  void Abort() override { connection_->rank->transport().Abort(); }

 private:
  const std::shared_ptr<Connection> connection_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Ring>> Ring::Connect(int rank, int size,
                                                    const Rendezvous& rendezvous,
                                                    const RingOptions& options) {
  auto own = std::make_shared<Connection>();
  ASSIGN_OR_RETURN(own->rank, internal::Rank::Connect(
                                  {.rank = rank, .size = size, .rendezvous = rendezvous}, options));
  RETURN_IF_ERROR(own->rank->MeasureRates());
  return std::make_unique<ConnectedRing>(std::move(own));
}

}  // namespace ringattn
