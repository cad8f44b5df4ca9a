// Bounds the memory of a request before it is parsed. Pure.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "google/protobuf/descriptor.h"

namespace ringattn::coordinator {

// Two bytes on the wire can become an object of a hundred, so a limit on bytes is not enough.
struct Footprint {
  int64_t parts = int64_t{1} << 21;  // Nested messages, strings and unknown fields.
  int64_t numbers = int64_t{1} << 25;
};

// INVALID_ARGUMENT if `wire`, a serialised `type`, is malformed or holds more than `limit`.
absl::Status CheckFootprint(std::string_view wire, const google::protobuf::Descriptor& type,
                            const Footprint& limit = {});

// No message of this size or less can pass the default limit.
inline constexpr int64_t kHarmlessBytes = 2 * Footprint().parts;

}  // namespace ringattn::coordinator
