// The meaning of TensorRT-LLM's BertAttention fields. Pure.
#pragma once

#include "absl/status/status.h"
#include "coordinator/requests/attend_request.h"

namespace ringattn::coordinator {

// Copies into `options` what the plugin sets too, before the tensors are looked at.
absl::Status MergePluginOptions(const v1::PluginConfig& plugin, v1::AttentionOptions& options);

// Holds the other fields against the job, and adds those that say how to run it.
absl::Status ApplyPluginConfig(const v1::PluginConfig& plugin, bool padded, int ranks,
                               AttendJob& job);

}  // namespace ringattn::coordinator
