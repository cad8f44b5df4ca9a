#include "coordinator/requests/footprint.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"

namespace ringattn::coordinator {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using Wire = google::protobuf::internal::WireFormatLite;

// A varint ends at a byte without its top bit.
int64_t CountPacked(std::string_view bytes, Wire::WireType element) {
  if (element != Wire::WIRETYPE_VARINT) return std::ssize(bytes) / 4;
  return std::ranges::count_if(bytes, [](unsigned char byte) { return byte < 0x80; });
}

// False if `wire` is malformed. No request's type contains itself, so the recursion is shallow.
bool Count(std::string_view wire, const Descriptor& type, Footprint& count) {
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(wire.data()),
                                               static_cast<int>(wire.size()));
  while (input.CurrentPosition() < std::ssize(wire)) {
    const uint32_t tag = input.ReadTag();
    const Wire::WireType given = Wire::GetTagWireType(tag);
    if (given == Wire::WIRETYPE_START_GROUP) return false;  // proto3 has none.
    const FieldDescriptor* field = type.FindFieldByNumber(Wire::GetTagFieldNumber(tag));
    const Wire::WireType expected =
        field == nullptr ? Wire::WIRETYPE_END_GROUP
                         : Wire::WireTypeForFieldType(static_cast<Wire::FieldType>(field->type()));
    if (given != Wire::WIRETYPE_LENGTH_DELIMITED) {
      if (!Wire::SkipField(&input, tag)) return false;
      ++(given == expected ? count.numbers : count.parts);
      continue;
    }
    int size = 0;
    if (!input.ReadVarintSizeAsInt(&size) || !input.Skip(size)) return false;
    const std::string_view bytes = wire.substr(input.CurrentPosition() - size, size);
    if (field != nullptr && field->is_packable()) {
      count.numbers += CountPacked(bytes, expected);
      continue;
    }
    ++count.parts;
    const Descriptor* nested = field == nullptr ? nullptr : field->message_type();
    if (nested != nullptr && !Count(bytes, *nested, count)) return false;
  }
  return true;
}

absl::Status CheckCount(int64_t count, int64_t limit, const char* what) {
  if (count <= limit) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the request holds ", count, " ", what, ", but the limit is ", limit));
}

}  // namespace

absl::Status CheckFootprint(std::string_view wire, const Descriptor& type, const Footprint& limit) {
  Footprint count = {.parts = 0, .numbers = 0};
  if (!Count(wire, type, count)) {
    return absl::InvalidArgumentError("the request is not a valid " + type.full_name());
  }
  absl::Status status = CheckCount(count.parts, limit.parts, "nested messages and strings");
  status.Update(CheckCount(count.numbers, limit.numbers, "numbers"));
  return status;
}

}  // namespace ringattn::coordinator
