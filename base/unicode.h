// Turns a file's bytes into text, however an editor or a shell saved it.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "rapidjson/encodedstream.h"
#include "rapidjson/stringbuffer.h"

namespace ringattn {

// UTF-8 without a byte order mark, from UTF-8, UTF-16 or UTF-32 that has one or starts with ASCII.
// UTF-8 is not validated. An error names `source`.
inline absl::StatusOr<std::string> ToUtf8(std::string bytes, const std::string& source) {
  namespace json = rapidjson;
  json::MemoryStream stream(bytes.data(), bytes.size());
  json::AutoUTFInputStream<unsigned, json::MemoryStream> units(stream);
  if (units.GetType() == json::kUTF8) {
    bytes.erase(0, units.HasBOM() ? 3 : 0);
    return bytes;
  }
  json::StringBuffer text;
  bool valid = bytes.size() % (units.GetType() < json::kUTF32LE ? 2 : 4) == 0;
  while (valid && units.Peek() != 0) {
    valid = json::Transcoder<json::AutoUTF<unsigned>, json::UTF8<>>::Transcode(units, text);
  }
  if (valid && stream.Tell() == bytes.size()) return std::string(text.GetString(), text.GetSize());
  constexpr const char* kNames[] = {"UTF-8", "UTF-16LE", "UTF-16BE", "UTF-32LE", "UTF-32BE"};
  return absl::InvalidArgumentError(
      absl::StrCat(source, " is not valid ", kNames[units.GetType()]));
}

}  // namespace ringattn
