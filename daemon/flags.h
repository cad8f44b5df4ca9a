// A daemon's flags, from the command line or else from the environment.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

// CLI11 is slow to compile, so only flags.cc includes it.
namespace CLI {
class App;
}

namespace ringattn::daemon {

// Each target keeps its value unless its flag is given. RINGATTN_MAX_CALLS stands in for an absent
// --max-calls, and so on, unless it is empty.
class Flags {
 public:
  explicit Flags(const std::string& summary);
  ~Flags();

  void Switch(const std::string& name, bool* target, const std::string& help);
  void Text(const std::string& name, const std::string& placeholder, std::string* target,
            const std::string& help);
  void Choice(const std::string& name, const std::vector<std::string>& choices, std::string* target,
              const std::string& help);
  void Integer(const std::string& name, int64_t min, int64_t max, int64_t* target,
               const std::string& help);
  // A count of bytes, or a number with a unit, such as 8GiB or 1.5GB.
  void Bytes(const std::string& name, int64_t min, int64_t max, int64_t* target,
             const std::string& help);
  void Seconds(const std::string& name, absl::Duration* target, const std::string& help);

  // Answers --help and --version by ending the process.
  absl::Status Parse(int argc, char** argv);

 private:
  // A switch has no `placeholder`. If `set` refuses a value, the error says what was `expected`.
  void Add(const std::string& name, const std::string& placeholder, const std::string& help,
           const std::string& expected, const std::function<bool(const std::string&)>& set);

  std::unique_ptr<CLI::App> app_;
  absl::Status status_;
};

}  // namespace ringattn::daemon
