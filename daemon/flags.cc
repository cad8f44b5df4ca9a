#include "daemon/flags.h"

#include <algorithm>

#include "CLI/CLI.hpp"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "daemon/process.h"

namespace ringattn::daemon {

Flags::Flags(const std::string& summary) : app_(std::make_unique<CLI::App>(summary)) {
  app_->allow_extras()->set_version_flag("--version", std::string(kVersion));
}

Flags::~Flags() = default;

void Flags::Switch(const std::string& name, bool* target, const std::string& help) {
  Add(name, "", help, "1, true, yes, 0, false or no",
      [=](const std::string& value) { return absl::SimpleAtob(value, target); });
}

void Flags::Text(const std::string& name, const std::string& placeholder, std::string* target,
                 const std::string& help) {
  Add(name, placeholder, help, "some text",
      [=](const std::string& value) { return !(*target = value).empty(); });
}

void Flags::Choice(const std::string& name, const std::vector<std::string>& choices,
                   std::string* target, const std::string& help) {
  const std::string list = absl::StrJoin(choices, "|");
  Add(name, list, help, "one of " + list,
      [=](const std::string& value) { return std::ranges::count(choices, *target = value) > 0; });
}

// CLI11's own conversion would read 010 as 8.
void Flags::Integer(const std::string& name, int64_t min, int64_t max, int64_t* target,
                    const std::string& help) {
  Add(name, "N", help, absl::StrCat("an integer from ", min, " to ", max),
      [=](const std::string& value) {
        return absl::SimpleAtoi(value, target) && *target >= min && *target <= max;
      });
}

void Flags::Bytes(const std::string& name, int64_t min, int64_t max, int64_t* target,
                  const std::string& help) {
  static constexpr std::pair<const char*, double> kUnits[] = {
      {"", 1},         {"kb", 1e3},     {"mb", 1e6},     {"gb", 1e9},    {"tb", 1e12},
      {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  Add(name, "BYTES", help,
      absl::StrCat("from ", min, " to ", max, " bytes, as an integer or with a unit, such as 8GiB"),
      [=](const std::string& value) {
        const size_t end = std::min(value.find_first_not_of("+0123456789. "), value.size());
        const std::string unit = absl::AsciiStrToLower(value.substr(end));
        const auto* found =
            std::ranges::find(kUnits, unit, [](const auto& one) { return one.first; });
        double bytes = 0;
        if (found == std::end(kUnits) || !absl::SimpleAtod(value.substr(0, end), &bytes))
          return false;
        if (unit.empty() && value.find('.') != std::string::npos) return false;
        bytes *= found->second;
        if (bytes < static_cast<double>(min) || bytes > static_cast<double>(max)) return false;
        *target = static_cast<int64_t>(bytes);
        return true;
      });
}

void Flags::Seconds(const std::string& name, absl::Duration* target, const std::string& help) {
  const bool endless = *target == absl::InfiniteDuration();
  Add(name, "SECONDS",
      endless ? help : absl::StrCat(help, " Default: ", absl::ToDoubleSeconds(*target), "."),
      "a number above 0 and up to 1e6", [=](const std::string& value) {
        double seconds = 0;
        if (!absl::SimpleAtod(value, &seconds)) return false;
        *target = absl::Seconds(seconds);
        return seconds > 0 && seconds <= 1e6;
      });
}

void Flags::Add(const std::string& name, const std::string& placeholder, const std::string& help,
                const std::string& expected, const std::function<bool(const std::string&)>& set) {
  CLI::Option* flag = placeholder.empty() ? app_->add_flag("--" + name)
                                          : app_->add_option("--" + name)->type_name(placeholder);
  flag->description(help)->take_all();
  flag->envname("RINGATTN_" + absl::AsciiStrToUpper(absl::StrReplaceAll(name, {{"-", "_"}})));
  flag->each([=, this](const std::string& value) {
    if (set(value)) return;
    const bool typed = std::ranges::count(app_->parse_order(), flag) > 0;
    status_.Update(
        absl::InvalidArgumentError(absl::StrCat(typed ? flag->get_name() : flag->get_envname(),
                                                " is '", value, "', but must be ", expected)));
  });
}

absl::Status Flags::Parse(int argc, char** argv) {
  std::vector<std::string> words;  // Last first, as CLI11 takes them.
  for (int at = argc - 1; at > 0; --at) {
    std::string word = argv[at];
    // Released spellings that CLI11 lacks: the start of just one flag's name, and an empty --name=.
    const std::string name = word.substr(0, word.find('='));
    const auto flags = app_->get_options([&](const CLI::Option* flag) {
      return name.size() > 2 && flag->get_name().starts_with(name);
    });
    if (flags.size() == 1) word.replace(0, name.size(), flags[0]->get_name());
    if (!flags.empty() && word.find('=') == word.size() - 1) {
      word.pop_back();
      words.emplace_back();
    }
    words.push_back(word);
  }
  try {
    app_->name(argv[0])->parse(words);
  } catch (const CLI::Success& answer) {
    app_->exit(answer);
    Exit(absl::OkStatus());
  } catch (const CLI::ArgumentMismatch&) {
    return absl::InvalidArgumentError(absl::StrCat(argv[argc - 1], " needs a value"));
  }
  for (const std::string& extra : app_->remaining()) {
    if (extra == "--") continue;
    return absl::InvalidArgumentError(extra.starts_with('-')
                                          ? absl::StrCat("unknown flag ", extra, ": see --help")
                                          : absl::StrCat("unexpected argument '", extra, "'"));
  }
  return status_;
}

}  // namespace ringattn::daemon
