#include "worker/dialer.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <utility>

#include "base/status_macros.h"
#include "daemon/secrets.h"
#include "daemon/wire.h"

namespace ringattn::worker {

absl::StatusOr<Credentials> ReadCredentials(const Credentials& paths) {
  if (paths.certificate.empty() != paths.key.empty()) {
    return absl::InvalidArgumentError("--tls-cert and --tls-key must be given together");
  }
  if (!paths.key.empty() && paths.authority.empty()) {
    return absl::InvalidArgumentError("--tls-cert needs --tls-ca");
  }
  Credentials read;
  ASSIGN_OR_RETURN(read.token, daemon::ReadToken("--token-file", paths.token));
  ASSIGN_OR_RETURN(read.authority, daemon::ReadPem("--tls-ca", paths.authority));
  ASSIGN_OR_RETURN(read.certificate, daemon::ReadPem("--tls-cert", paths.certificate));
  ASSIGN_OR_RETURN(read.key, daemon::ReadPem("--tls-key", paths.key));
  return read;
}

std::shared_ptr<grpc::Channel> Dialer::ForJoin(grpc::ClientContext& context) {
  const absl::MutexLock lock(&mutex_);
  std::shared_ptr<grpc::Channel> channel = Dial();
  token_ = last_read_.token;
  tasks_ = nullptr;
  Authorize(context);
  return channel;
}

std::shared_ptr<grpc::Channel> Dialer::ForTasks(grpc::ClientContext& context) {
  const absl::MutexLock lock(&mutex_);
  // Left to itself, a channel would connect again with the certificates that it first had.
  const auto state = tasks_ == nullptr ? GRPC_CHANNEL_IDLE : tasks_->GetState(false);
  if (state != GRPC_CHANNEL_READY && state != GRPC_CHANNEL_CONNECTING) tasks_ = Dial();
  Authorize(context);
  return tasks_;
}

std::shared_ptr<grpc::Channel> Dialer::Dial() {
  if (auto read = ReadCredentials(options_.credentials); read.ok()) last_read_ = *std::move(read);
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 10'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetMaxReceiveMessageSize(daemon::kMaxMessageBytes);
  const Credentials& own = last_read_;
  const auto credentials = options_.credentials.authority.empty()
                               ? grpc::InsecureChannelCredentials()
                               : grpc::SslCredentials({own.authority, own.key, own.certificate});
  return grpc::CreateCustomChannel(options_.coordinator, credentials, arguments);
}

void Dialer::Authorize(grpc::ClientContext& context) const {
  if (!token_.empty()) context.AddMetadata("authorization", "Bearer " + token_);
}

}  // namespace ringattn::worker
