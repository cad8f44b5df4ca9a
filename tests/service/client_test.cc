// The C++ client: its name, its retries and resident contexts.
#include <gmock/gmock.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <csignal>
#include <future>
#include <map>

#include "absl/strings/str_cat.h"
#include "ringattn/v1/ringattn.grpc.pb.h"
#include "tests/service/calls.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

using absl::StatusCode;
using testing::ElementsAre;
using testing::HasSubstr;

// Says which client has called, and is always too busy to encode.
class Busy final : public v1::RingAttention::Service {
  grpc::Status GetModel(grpc::ServerContext* context, const v1::GetModelRequest*,
                        v1::Model* model) override {
    for (const auto& [key, value] : context->client_metadata()) {
      if (key == "ringattn-client") model->set_name(std::string(value.begin(), value.end()));
    }
    return grpc::Status::OK;
  }

  grpc::Status Encode(grpc::ServerContext* context, const v1::EncodeRequest*,
                      grpc::ServerWriter<v1::EncodeResponse>*) override {
    context->AddTrailingMetadata("grpc-retry-pushback-ms", "1500");
    return {grpc::StatusCode::RESOURCE_EXHAUSTED, "busy"};
  }
};

// As a service of release 0.1.0, its reports say nothing of weights.
class Earlier final : public v1::RingAttention::Service {
  grpc::Status Encode(grpc::ServerContext*, const v1::EncodeRequest*,
                      grpc::ServerWriter<v1::EncodeResponse>* writer) override {
    v1::EncodeResponse response;
    response.mutable_report()->set_cp_size(1);
    writer->Write(response);
    return grpc::Status::OK;
  }
};

std::unique_ptr<grpc::Server> Serve(grpc::Service& service, int& port) {
  return grpc::ServerBuilder()
      .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
      .RegisterService(&service)
      .BuildAndStart();
}

TEST(Client, RefusesAResultThatIgnoresASetting) {
  Earlier earlier;
  int port = 0;
  const auto server = Serve(earlier, port);
  const client::Client client(absl::StrCat("127.0.0.1:", port));
  v1::EncodeRequest plain;
  plain.add_sequences()->add_ids(1);
  EXPECT_OK(client.Encode(plain));

  std::map<std::string, v1::EncodeRequest> requests;
  (requests["layers"] = plain).add_layers(0);
  (requests["prefix_ids"] = plain).add_prefix_ids(0);
  (requests["token_types"] = plain).mutable_sequences(0)->add_token_types(1);
  for (const auto& [field, request] : requests) {
    const absl::Status status = client.Encode(request).status();
    EXPECT_EQ(status.code(), StatusCode::kUnimplemented);
    EXPECT_THAT(status.message(), HasSubstr(field));
  }
}

TEST(Client, NamesItselfAndTellsWhenToReturn) {
  Busy busy;
  int port = 0;
  const auto server = Serve(busy, port);
  const client::Client one(absl::StrCat("127.0.0.1:", port));
  const client::Client other(absl::StrCat("127.0.0.1:", port));
  EXPECT_EQ(one.GetModel().value().name(), one.GetModel().value().name());
  EXPECT_NE(one.GetModel().value().name(), other.GetModel().value().name());
  EXPECT_EQ(client::RetryAfter(one.Encode({}).status()), absl::Milliseconds(1500));
  EXPECT_EQ(client::RetryAfter(absl::ResourceExhaustedError("too large")), std::nullopt);
}

TEST(Client, WaitsForACoordinatorThatItHasReached) {
  Service service({.ranks = 1});
  ASSERT_TRUE(service.Start());
  const client::Client client = service.client();
  const EncodeCall call({}, {9}, 1);
  EXPECT_TRUE(call.IsRight(call.Run(client)));
  service.coordinator().Signal(SIGKILL);
  service.coordinator().Wait();

  EXPECT_TRUE(FailsWith(service.client().Encode(call.request), StatusCode::kUnavailable));
  EXPECT_TRUE(FailsWith(client.Encode(call.request, {.retry_for = absl::ZeroDuration()}),
                        StatusCode::kUnavailable));
  std::stop_source stop;
  auto stopped =
      std::async([&] { return client.Encode(call.request, {.stop = stop.get_token()}); });
  auto waiting = std::async([&] { return call.Run(client); });
  EXPECT_EQ(waiting.wait_for(std::chrono::milliseconds(300)), std::future_status::timeout);
  stop.request_stop();
  EXPECT_TRUE(FailsWith(stopped.get(), StatusCode::kCancelled));
  ASSERT_TRUE(service.StartCoordinator());
  EXPECT_TRUE(call.IsRight(waiting.get()));
}

TEST(Client, KeepsAContextAndNotesANan) {
  Service service({.ranks = 2});
  ASSERT_TRUE(service.Start());
  const client::Client client = service.client();
  AttendCall call({.heads = 2, .head_size = 8, .lengths = {70}, .causal = true}, 2);
  v1::CreateContextRequest create;
  create.set_dtype(call.header.tensors(0).dtype());
  create.set_kv_heads(2);
  create.set_head_size(8);
  create.set_max_tokens(70);
  const std::string id = client.CreateContext(create).value().id();

  v1::ContextHeader append, attend;
  client::TensorBytes keys, queries;
  for (const v1::TensorInfo& info : call.header.tensors()) {
    *(info.name() == "q" ? attend : append).add_tensors() = info;
    (info.name() == "q" ? queries : keys)[info.name()] =
        std::as_bytes(std::span(call.bytes[info.name()]));
  }
  append.set_context(id);
  append.set_position(0);
  attend.set_context(id);
  attend.mutable_options()->set_causal(true);
  EXPECT_EQ(client.AppendContext(append, keys).value().tokens(), 70);
  EXPECT_TRUE(call.IsRight(client.AttendContext(attend, queries)));
  EXPECT_THAT(client.AttendContext(attend, queries).value().report.notes(), ElementsAre());
  for (const v1::Route route : {v1::ROUTE_DIRECT, v1::ROUTE_SHARED_MEMORY}) {
    EXPECT_OK(client.AppendContext(append, {{"k", keys["v"]}, {"v", keys["k"]}}));
    EXPECT_EQ(client.AppendContext(append, keys, {.route = route}).value().tokens(), 70);
    const auto result = client.AttendContext(attend, queries, {.route = route});
    ASSERT_TRUE(call.IsRight(result));
    EXPECT_NE(result->report.route(), "coordinator");
  }

  std::fill_n(call.bytes["v"].end() - 300, 8, '\xff');
  EXPECT_EQ(client.AppendContext(append, keys).value().tokens(), 70);
  for (const auto& result : {client.AttendContext(attend, queries), call.Run(client)}) {
    EXPECT_THAT(result.value().report.notes(), testing::Contains(HasSubstr("NaN")));
  }

  EXPECT_OK(client.DropContext(id));
  EXPECT_TRUE(FailsWith(client.AppendContext(append, keys), StatusCode::kNotFound));
}

}  // namespace
}  // namespace ringattn::test
