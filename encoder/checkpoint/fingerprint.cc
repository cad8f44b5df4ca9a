#include "encoder/checkpoint/fingerprint.h"

#define XXH_STATIC_LINKING_ONLY
#define XXH_IMPLEMENTATION
#include <xxhash.h>

#include "absl/strings/str_cat.h"

namespace ringattn::encoder {
namespace {

thread_local XXH3_state_t* current = nullptr;

}  // namespace

Fingerprint::Fingerprint() : state_(std::make_unique<XXH3_state_t>()), outer_(current) {
  current = state_.get();
  XXH3_128bits_reset(current);
}

Fingerprint::~Fingerprint() { current = outer_; }

void Fingerprint::Add(std::span<const char> bytes) {
  if (current != nullptr) XXH3_128bits_update(current, bytes.data(), bytes.size());
}

std::string Fingerprint::Digest() const {
  const XXH128_hash_t hash = XXH3_128bits_digest(state_.get());
  return absl::StrCat(absl::Hex(hash.high64, absl::kZeroPad16),
                      absl::Hex(hash.low64, absl::kZeroPad16));
}

}  // namespace ringattn::encoder
