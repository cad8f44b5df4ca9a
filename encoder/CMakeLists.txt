ringattn_library(ringattn_encoder
  SOURCES architecture.cc encoder.cc layers.cc pass.cc pooling.cc positions.cc projection.cc
          rotary.cc checkpoint/fingerprint.cc checkpoint/json.cc checkpoint/safetensors.cc
          checkpoint/sentence_files.cc checkpoint/text_file.cc checkpoint/weights.cc
          families/bert.cc families/families.cc families/llama.cc families/modernbert.cc
          families/t5.cc
  PUBLIC ringattn
  PRIVATE ringattn_encoder_ops absl::strings nlohmann_json::nlohmann_json PkgConfig::RapidJSON)
