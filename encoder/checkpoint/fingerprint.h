// A hash of all that loading a model has read. It takes the bytes as they pass, so it costs no
// second reading, cannot miss a file that matters, and owes nothing to the folder's other files.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

struct XXH3_state_s;

namespace ringattn::encoder {

// While one exists, Add feeds it on the thread that made it.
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
};

}  // namespace ringattn::encoder
