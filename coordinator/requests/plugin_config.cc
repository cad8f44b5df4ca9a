#include "coordinator/requests/plugin_config.h"

#include <algorithm>

#include "base/status_macros.h"
#include "coordinator/requests/request_limits.h"
#include "daemon/wire.h"

namespace ringattn::coordinator {
namespace {

template <typename T>
absl::Status Agree(const char* field, T in_plugin, bool is_set, T elsewhere) {
  if (!is_set || in_plugin == elsewhere) return absl::OkStatus();
  return Invalid("plugin_config.", field, " is ", in_plugin, ", but ", field, " is ", elsewhere);
}

const char* Spelt(bool value) { return value ? "true" : "false"; }

std::string Spelt(const Sage& sage) {
  return sage == Sage{} ? "auto" : absl::StrCat(sage.q_block, ",", sage.k_block, ",", sage.v_block);
}

absl::Status CheckTensors(const v1::PluginConfig& plugin, bool padded, const AttentionSpec& spec) {
  if (plugin.has_head_size() && plugin.head_size() != spec.head_size) {
    return Invalid("plugin_config.head_size is ", plugin.head_size(),
                   ", but the tensors' head size is ", spec.head_size);
  }
  constexpr int kTypeIds[] = {0, 1, 7};  // TensorRT's DataType, by DType.
  const int type_id = kTypeIds[static_cast<int>(spec.dtype)];
  if (plugin.has_type_id() && plugin.type_id() != type_id) {
    return Invalid("plugin_config.type_id is ", plugin.type_id(), ", but the tensors are ",
                   std::string(Name(spec.dtype)), ", which is ", type_id);
  }
  if (plugin.has_remove_padding() && plugin.remove_padding() == padded) {
    return Invalid("plugin_config.remove_padding is ", Spelt(padded), ", but the tensors are ",
                   padded ? "padded" : "packed");
  }
  const bool biased = spec.bucketed_bias || spec.dense_bias;
  if (plugin.has_do_relative_attention() && plugin.do_relative_attention() != biased) {
    return Invalid("plugin_config.do_relative_attention is ", Spelt(!biased),
                   ", but relative_attention_bias is ", biased ? "given" : "missing");
  }
  return absl::OkStatus();
}

absl::Status ApplyKernel(const v1::PluginConfig& plugin, v1::Execution& execution) {
  if (!plugin.has_context_fmha_type()) return absl::OkStatus();
  RETURN_IF_ERROR(CheckRange("plugin_config.context_fmha_type", plugin.context_fmha_type(), 0, 2));
  const bool fused = plugin.context_fmha_type() != 0;
  const v1::Kernel kernel = execution.kernel();
  if (fused ? kernel == v1::KERNEL_UNFUSED
            : kernel == v1::KERNEL_HOPPER || kernel == v1::KERNEL_CUDNN ||
                  kernel == v1::KERNEL_PORTABLE) {
    return Invalid("plugin_config.context_fmha_type is ", plugin.context_fmha_type(),
                   ", but kernel is ", std::string(Name(daemon::FromProto(kernel))));
  }
  if (!fused && kernel == v1::KERNEL_AUTO) execution.set_kernel(v1::KERNEL_UNFUSED);
  return absl::OkStatus();
}

absl::Status ApplySage(const v1::PluginConfig& plugin, v1::Execution& execution) {
  const Sage blocks = {plugin.sage_attn_q_block_size(), plugin.sage_attn_k_block_size(),
                       plugin.sage_attn_v_block_size()};
  // The plugin carries block sizes even when it does not use them.
  if (plugin.sage_attn() || std::min({blocks.q_block, blocks.k_block, blocks.v_block}) < 0) {
    RETURN_IF_ERROR(CheckSage(daemon::ToProto(blocks), "plugin_config.sage_attn_", "_block_size"));
  }
  if (!plugin.has_sage_attn()) return absl::OkStatus();
  if (execution.has_sage()) {
    const Sage asked = daemon::FromProto(execution.sage());
    if (!plugin.sage_attn()) {
      return Invalid("plugin_config.sage_attn is false, but sage is ", Spelt(asked));
    }
    if (asked != blocks) {
      return Invalid("plugin_config.sage_attn's block sizes mean ", Spelt(blocks), ", but sage is ",
                     Spelt(asked));
    }
  }
  if (plugin.sage_attn()) *execution.mutable_sage() = daemon::ToProto(blocks);
  return absl::OkStatus();
}

absl::Status ApplyGroup(const v1::PluginConfig& plugin, int ranks, AttendJob& job) {
  v1::Execution& execution = job.execution;
  if (plugin.has_cp_size()) {
    RETURN_IF_ERROR(CheckRange("plugin_config.cp_size", plugin.cp_size(), 1, ranks));
    RETURN_IF_ERROR(
        Agree("cp_size", plugin.cp_size(), execution.cp_size() > 0, execution.cp_size()));
    execution.set_cp_size(plugin.cp_size());
  }
  for (const int rank : plugin.cp_group()) {
    const std::string field = absl::StrCat("plugin_config.cp_group[", job.cp_group.size(), "]");
    RETURN_IF_ERROR(CheckRange(field, rank, 0, ranks - 1));
    if (std::ranges::count(job.cp_group, rank) > 0) {
      return Invalid(field, " is ", rank, ", which the group already has");
    }
    job.cp_group.push_back(rank);
  }
  if (!job.cp_group.empty()) {
    if (execution.cp_size() > 0 && execution.cp_size() != plugin.cp_group_size()) {
      return Invalid("plugin_config.cp_group has ", plugin.cp_group_size(),
                     " ranks, but cp_size is ", execution.cp_size());
    }
    execution.set_cp_size(plugin.cp_group_size());
  }
  const int size = execution.cp_size() > 0 ? execution.cp_size() : ranks;
  return CheckRange("plugin_config.cp_rank", plugin.cp_rank(), 0, size - 1);
}

}  // namespace

absl::Status MergePluginOptions(const v1::PluginConfig& plugin, v1::AttentionOptions& options) {
  if (plugin.has_num_heads()) {
    RETURN_IF_ERROR(
        Agree("num_heads", plugin.num_heads(), options.has_num_heads(), options.num_heads()));
    options.set_num_heads(plugin.num_heads());
  }
  if (plugin.has_q_scaling()) {
    RETURN_IF_ERROR(
        Agree("q_scaling", plugin.q_scaling(), options.has_q_scaling(), options.q_scaling()));
    options.set_q_scaling(plugin.q_scaling());
  }
  if (plugin.has_max_distance()) {
    RETURN_IF_ERROR(Agree("max_distance", plugin.max_distance(), options.has_max_distance(),
                          options.max_distance()));
    // The plugin carries a max_distance even when it has no bias to use it on.
    const bool unused = plugin.has_do_relative_attention() && !plugin.do_relative_attention();
    if (!unused || plugin.max_distance() < 0) options.set_max_distance(plugin.max_distance());
  }
  return absl::OkStatus();
}

absl::Status ApplyPluginConfig(const v1::PluginConfig& plugin, bool padded, int ranks,
                               AttendJob& job) {
  RETURN_IF_ERROR(CheckTensors(plugin, padded, *job.spec));
  RETURN_IF_ERROR(ApplyKernel(plugin, job.execution));
  RETURN_IF_ERROR(ApplySage(plugin, job.execution));
  return ApplyGroup(plugin, ranks, job);
}

}  // namespace ringattn::coordinator
