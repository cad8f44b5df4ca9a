// Checked access to JSON, with errors that name the file, the field and its value.
#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "nlohmann/json_fwd.hpp"

namespace ringattn::encoder {

// A value in a document, or the place where one is missing. Every error is INVALID_ARGUMENT.
class Json {
 public:
  // As Python's json module reads it, with Infinity and NaN. The latter becomes null.
  static absl::StatusOr<Json> Parse(const std::string& text, const std::filesystem::path& file);
  static absl::StatusOr<Json> ReadObject(const std::filesystem::path& file);
  // An empty object if there is no such file.
  static absl::StatusOr<Json> ReadOptionalObject(const std::filesystem::path& file);

  Json operator[](const std::string& key) const;

  const std::string& field() const { return field_; }

  // False for null, too.
  bool present() const;
  bool is_null() const;
  bool is_array() const;
  // As Python takes it: false also for false, 0, and an empty string, array or object.
  bool truthy() const;
  bool operator==(const Json& other) const;  // For strings, numbers and booleans.

  // For a setting that has two names or places.
  Json Or(const Json& other) const { return present() ? *this : other; }

  absl::StatusOr<int64_t> Int(int64_t min, int64_t max) const;
  absl::StatusOr<double> Number() const;
  absl::StatusOr<std::string> String() const;
  absl::StatusOr<std::vector<Json>> Items() const;
  absl::StatusOr<std::map<std::string, Json>> Members() const;

  // These give `fallback` for a value that is not present.
  absl::StatusOr<int64_t> IntOr(int64_t fallback, int64_t min, int64_t max) const;
  absl::StatusOr<double> NumberOr(double fallback) const;
  absl::StatusOr<bool> BoolOr(bool fallback) const;
  absl::StatusOr<std::string> StringOr(const std::string& fallback) const;

  // For a setting that can run with one value alone, which `literal` spells in JSON. It may be
  // left out.
  absl::Status Require(const std::string& literal) const;
  // For settings that can run only while they are off.
  absl::Status RefuseAnyOf(std::initializer_list<const char*> keys) const;

  // "FILE: FIELD is VALUE, but `expectation`".
  absl::Status Refuse(const std::string& expectation) const;

 private:
  Json(std::shared_ptr<const nlohmann::json> value, std::string file, std::string field)
      : value_(std::move(value)), file_(std::move(file)), field_(std::move(field)) {}

  std::shared_ptr<const nlohmann::json> value_;  // Null if missing. It keeps the document alive.
  std::string file_;
  std::string field_;
};

template <typename Value>
struct Named {
  const char* name;
  Value value;
};

// The entry for `name`, which came from `field`. A refusal lists the supported `what`.
template <typename Value, size_t kCount>
absl::StatusOr<Value> LookUp(const Json& field, const std::string& name, const char* what,
                             const Named<Value> (&table)[kCount]) {
  std::string known;
  for (const Named<Value>& entry : table) {
    if (name == entry.name) return entry.value;
    absl::StrAppend(&known, known.empty() ? "" : ", ", entry.name);
  }
  return field.Refuse(absl::StrCat("the supported ", what, " are: ", known));
}

}  // namespace ringattn::encoder
