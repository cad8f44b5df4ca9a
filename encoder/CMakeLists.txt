ringattn_library(ringattn_encoder
  SOURCES architecture.cc encoder.cc invariance.cc layers.cc pass.cc pooling.cc positions.cc
          prefix.cc readout.cc rotary.cc
          checkpoint/adapter.cc checkpoint/description.cc checkpoint/fingerprint.cc
          checkpoint/json.cc checkpoint/quantization.cc checkpoint/safetensors.cc
          checkpoint/sentence_files.cc
          checkpoint/tensors.cc checkpoint/text_file.cc checkpoint/text_settings.cc
          checkpoint/weights.cc families/bert.cc families/families.cc families/llama.cc
          families/modernbert.cc families/rotary_bert.cc families/t5.cc
          families/experts.cc hidden_states.cc logprobs.cc mixture.cc
          streaming/host_block.cc streaming/weight_split.cc streaming/weight_stream.cc
  PUBLIC ringattn
  PRIVATE ringattn_encoder_ops absl::cleanup absl::strings absl::time
          nlohmann_json::nlohmann_json PkgConfig::RapidJSON)
# The GPU is idle while these loop over a batch's tokens and vectors.
set_source_files_properties(pass.cc pooling.cc positions.cc
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
