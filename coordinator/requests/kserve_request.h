// Restates a KServe v2 request as one of the service's own. Pure.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "inference/kserve.pb.h"
#include "ringattn/v1/ringattn.pb.h"

namespace ringattn::coordinator {

const char* KServeName(v1::DType dtype);

struct AttentionInference {
  v1::AttendHeader header;
  std::map<std::string, std::string_view> bytes;  // Of the header's tensors, within the request.
};

absl::StatusOr<AttentionInference> ParseAttentionInference(
    const inference::ModelInferRequest& request);

struct EncoderInference {
  v1::EncodeRequest request;        // Without the padding.
  int64_t length = 0;               // Of a row of input_ids.
  std::vector<int64_t> first_rows;  // Where each sequence begins, in [batch * length].
};

absl::StatusOr<EncoderInference> ParseEncoderInference(const inference::ModelInferRequest& request);

}  // namespace ringattn::coordinator
