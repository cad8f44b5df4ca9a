#include "encoder/checkpoint/json.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "encoder/checkpoint/text_file.h"
#include "nlohmann/json.hpp"

namespace ringattn::encoder {
namespace {

constexpr size_t kMaxQuotedBytes = 200;

std::string Describe(const nlohmann::json* value) {
  if (value == nullptr) return "missing";
  // Printing recurses, and a document may nest deeper than the stack.
  const auto is_flat = [](const nlohmann::json& item) { return item.is_primitive(); };
  if (!std::all_of(value->begin(), value->end(), is_flat)) {
    return absl::StrCat("an ", value->type_name());
  }
  const std::string text = value->dump(/*indent=*/-1, ' ', /*ensure_ascii=*/true);
  return text.size() <= kMaxQuotedBytes ? text : text.substr(0, kMaxQuotedBytes) + "...";
}

// Outside strings, JSON has no word that starts with I or N.
std::string WithoutPythonNumbers(std::string text) {
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') {
      quoted = !quoted;
    } else if (quoted) {
      if (text[i] == '\\') ++i;
    } else if (text[i] == 'I' && text.compare(i, 8, "Infinity") == 0) {
      text.replace(i, 8, "1.00e308");
    } else if (text[i] == 'N' && text.compare(i, 3, "NaN") == 0) {
      text.replace(i, 3, "null");
    }
  }
  return text;
}

}  // namespace

absl::StatusOr<Json> Json::Parse(const std::string& text, const std::filesystem::path& file) {
  try {
    auto value =
        std::make_shared<nlohmann::json>(nlohmann::json::parse(WithoutPythonNumbers(text)));
    return Json(std::move(value), file.string(), "");
  } catch (const nlohmann::json::exception& error) {
    // Keeps the line, the column and the cause. The rest is a tag, and bytes that may not be text.
    std::string cause = error.what();
    cause = cause.substr(0, cause.find("; last read")).substr(cause.find(' ') + 1, kMaxQuotedBytes);
    return absl::InvalidArgumentError(absl::StrCat(file.string(), " is not valid JSON: ", cause));
  }
}

absl::StatusOr<Json> Json::ReadObject(const std::filesystem::path& file) {
  ASSIGN_OR_RETURN(const std::string text, ReadText(file));
  ASSIGN_OR_RETURN(Json document, Parse(text, file));
  if (!document.value_->is_object()) return document.Refuse("must be an object");
  return document;
}

absl::StatusOr<Json> Json::ReadOptionalObject(const std::filesystem::path& file) {
  return Exists(file) ? ReadObject(file) : Parse("{}", file);
}

Json Json::operator[](const std::string& key) const {
  std::string field = field_.empty() ? key : absl::StrCat(field_, ".", key);
  if (!value_ || !value_->contains(key)) return {nullptr, file_, std::move(field)};
  return {{value_, &value_->at(key)}, file_, std::move(field)};
}

bool Json::present() const { return value_ && !value_->is_null(); }
bool Json::is_null() const { return value_ && value_->is_null(); }
bool Json::is_array() const { return value_ && value_->is_array(); }

bool Json::truthy() const {
  if (!present()) return false;
  if (value_->is_string()) return !value_->get_ref<const std::string&>().empty();
  return !value_->empty() && *value_ != false && *value_ != 0;
}

// Arrays and objects never count as equal, since comparing them would recurse.
bool Json::operator==(const Json& other) const {
  if (!present() || !other.present()) return present() == other.present();
  return value_->is_primitive() && *value_ == *other.value_;
}

absl::StatusOr<int64_t> Json::Int(int64_t min, int64_t max) const {
  const bool fits = value_ && value_->is_number_integer() &&
                    !(value_->is_number_unsigned() && value_->get<uint64_t>() > INT64_MAX);
  if (!fits || value_->get<int64_t>() < min || value_->get<int64_t>() > max) {
    return Refuse(absl::StrCat("must be an integer from ", min, " to ", max));
  }
  return value_->get<int64_t>();
}

absl::StatusOr<double> Json::Number() const {
  if (!value_ || !value_->is_number()) return Refuse("must be a number");
  return value_->get<double>();
}

absl::StatusOr<std::string> Json::String() const {
  if (!value_ || !value_->is_string()) return Refuse("must be a string");
  return value_->get<std::string>();
}

absl::StatusOr<std::vector<Json>> Json::Items() const {
  if (!is_array()) return Refuse("must be an array");
  std::vector<Json> items;
  for (const nlohmann::json& item : *value_) {
    items.push_back({{value_, &item}, file_, absl::StrCat(field_, "[", items.size(), "]")});
  }
  return items;
}

absl::StatusOr<std::map<std::string, Json>> Json::Members() const {
  if (!value_ || !value_->is_object()) return Refuse("must be an object");
  std::map<std::string, Json> members;
  for (const auto& member : value_->items()) members.emplace(member.key(), (*this)[member.key()]);
  return members;
}

absl::StatusOr<int64_t> Json::IntOr(int64_t fallback, int64_t min, int64_t max) const {
  return present() ? Int(min, max) : fallback;
}

absl::StatusOr<double> Json::NumberOr(double fallback) const {
  return present() ? Number() : fallback;
}

absl::StatusOr<bool> Json::BoolOr(bool fallback) const {
  if (!present()) return fallback;
  if (!value_->is_boolean()) return Refuse("must be true or false");
  return value_->get<bool>();
}

absl::StatusOr<std::string> Json::StringOr(const std::string& fallback) const {
  return present() ? String() : fallback;
}

absl::Status Json::Require(const std::string& literal) const {
  ASSIGN_OR_RETURN(const Json supported, Parse(literal, file_));
  if (!present() || *this == supported) return absl::OkStatus();
  return Refuse(absl::StrCat("only ", literal, " is supported"));
}

absl::Status Json::RefuseAnyOf(std::initializer_list<const char*> keys) const {
  for (const char* key : keys) {
    if (const Json field = (*this)[key]; field.truthy())
      return field.Refuse("that is not supported");
  }
  return absl::OkStatus();
}

absl::Status Json::Refuse(const std::string& expectation) const {
  const std::string field = field_.empty() ? "the document" : absl::Utf8SafeCEscape(field_);
  return absl::InvalidArgumentError(
      absl::StrCat(file_, ": ", field, " is ", Describe(value_.get()), ", but ", expectation));
}

}  // namespace ringattn::encoder
