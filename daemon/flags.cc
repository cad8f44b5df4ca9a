#include "daemon/flags.h"

#include <getopt.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/status_macros.h"
#include "daemon/process.h"

namespace ringattn::daemon {

void Flags::Switch(std::string name, bool* target, std::string help) {
  flags_.push_back(
      {std::move(name), "", std::move(help), "1, true, yes, 0, false or no",
       [target](const std::string& value) { return absl::SimpleAtob(value, target); }});
}

void Flags::Text(std::string name, std::string placeholder, std::string* target, std::string help) {
  flags_.push_back({std::move(name), std::move(placeholder), std::move(help), "some text",
                    [target](const std::string& value) { return !(*target = value).empty(); }});
}

void Flags::Choice(std::string name, std::vector<std::string> choices, std::string* target,
                   std::string help) {
  const std::string list = absl::StrJoin(choices, "|");
  flags_.push_back({std::move(name), list, std::move(help), "one of " + list,
                    [target, choices = std::move(choices)](const std::string& value) {
                      *target = value;
                      return std::ranges::count(choices, value) > 0;
                    }});
}

void Flags::Integer(std::string name, int64_t min, int64_t max, int64_t* target, std::string help) {
  flags_.push_back({std::move(name), "N", std::move(help),
                    absl::StrCat("an integer from ", min, " to ", max),
                    [=](const std::string& value) {
                      return absl::SimpleAtoi(value, target) && *target >= min && *target <= max;
                    }});
}

void Flags::Seconds(std::string name, absl::Duration* target, const std::string& help) {
  flags_.push_back({std::move(name), "SECONDS",
                    absl::StrCat(help, " Default: ", absl::ToDoubleSeconds(*target), "."),
                    "a number above 0 and up to 1e6", [target](const std::string& value) {
                      double seconds = 0;
                      if (!absl::SimpleAtod(value, &seconds)) return false;
                      *target = absl::Seconds(seconds);
                      return seconds > 0 && seconds <= 1e6;
                    }});
}

absl::Status Flags::Flag::Set(const std::string& source, const std::string& value) const {
  if (set(value)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(source, " is '", value, "', but must be ", expected));
}

absl::Status Flags::Flag::SetFromEnvironment() const {
  const std::string variable =
      "RINGATTN_" + absl::AsciiStrToUpper(absl::StrReplaceAll(name, {{"-", "_"}}));
  const char* value = std::getenv(variable.c_str());
  return value == nullptr || *value == '\0' ? absl::OkStatus() : Set(variable, value);
}

void Flags::PrintHelp(const char* program) const {
  std::printf("Usage: %s [FLAGS]\n\n%s\n\n", program, summary_.c_str());
  for (const Flag& flag : flags_) {
    std::printf("  --%s %s\n      %s\n", flag.name.c_str(), flag.placeholder.c_str(),
                flag.help.c_str());
  }
  std::puts("\nA flag --some-name can also come from the environment, as RINGATTN_SOME_NAME.");
}

absl::Status Flags::Parse(int argc, char** argv) const {
  constexpr int kFirstFlag = 256;  // Past every short option.
  std::vector<option> options = {{"help", no_argument, nullptr, 'h'},
                                 {"version", no_argument, nullptr, 'v'}};
  int code = kFirstFlag;
  for (const Flag& flag : flags_) {
    const int argument = flag.placeholder.empty() ? no_argument : required_argument;
    options.push_back({flag.name.c_str(), argument, nullptr, code++});
  }
  options.push_back({});

  std::vector<bool> given(flags_.size());
  optind = 0;
  for (int at = 1; (code = getopt_long(argc, argv, "+:h", options.data(), nullptr)) != -1;
       at = optind) {
    if (code == 'h') PrintHelp(argv[0]);
    if (code == 'v') std::puts(kVersion);
    if (code == 'h' || code == 'v') Exit(absl::OkStatus());
    if (code == ':') return absl::InvalidArgumentError(absl::StrCat(argv[at], " needs a value"));
    if (code < kFirstFlag) {
      return absl::InvalidArgumentError(absl::StrCat("unknown flag ", argv[at], ": see --help"));
    }
    const Flag& flag = flags_[code - kFirstFlag];
    RETURN_IF_ERROR(flag.Set("--" + flag.name, optarg == nullptr ? "true" : optarg));
    given[code - kFirstFlag] = true;
  }
  if (optind < argc) {
    return absl::InvalidArgumentError(absl::StrCat("unexpected argument '", argv[optind], "'"));
  }
  for (size_t index = 0; index < flags_.size(); ++index) {
    if (!given[index]) RETURN_IF_ERROR(flags_[index].SetFromEnvironment());
  }
  return absl::OkStatus();
}

}  // namespace ringattn::daemon
