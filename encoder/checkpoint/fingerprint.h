// A hash of all that loading a model has read. It takes the bytes as they pass, so it costs no
// second reading, cannot miss a file that matters, and owes nothing to the folder's other files.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

struct XXH3_state_s;

namespace ringattn::encoder {

// Add feeds the newest one that exists on its thread.
class Fingerprint {
 public:
  Fingerprint();
  ~Fingerprint();

  // For whatever reads a checkpoint's files.
  static void Add(std::span<const char> bytes);

  // 32 hexadecimal digits.
  std::string Digest() const;

 private:
  const std::unique_ptr<XXH3_state_s> state_;
  XXH3_state_s* const outer_;
};

}  // namespace ringattn::encoder
