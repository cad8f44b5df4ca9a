#include "kernels/cudnn/backend.h"

#include <dlfcn.h>

#include <array>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace ringattn::kernels::cudnn {
namespace {

constexpr size_t kOldestVersion = 91900;

// Of cudnnBackendAttributeType_t.
constexpr int kHandleType = 0;
constexpr int kDataTypeType = 1;
constexpr int kBoolType = 2;
constexpr int kInt64Type = 3;
constexpr int kPointerType = 6;
constexpr int kHeuristicsType = 8;
constexpr int kPointwiseType = 14;
constexpr int kDescriptorType = 15;
constexpr int kReductionType = 18;

struct Library {
  template <typename Function>
  Function* Find(const char* name) {
    void* function = file != nullptr ? dlsym(file, name) : nullptr;
    complete = complete && function != nullptr;
    return reinterpret_cast<Function*>(function);
  }

  using Raw = void*;
  using GetVersion = size_t();
  using GetErrorName = const char*(int);
  using GetLastError = void(char*, size_t);
  using Create = int(Handle*);
  using SetStream = int(Handle, cudaStream_t);
  using CreateRaw = int(DescriptorType, Raw*);
  using OnRaw = int(Raw);
  using SetAttribute = int(Raw, Attribute, int, int64_t, const void*);
  using GetAttribute = int(Raw, Attribute, int, int64_t, int64_t*, void*);
  using Execute = int(Handle, Raw, Raw);

  void* file = dlopen("libcudnn.so.9", RTLD_NOW);
  bool complete = true;
  GetVersion* version = Find<GetVersion>("cudnnGetVersion");
  GetErrorName* error_name = Find<GetErrorName>("cudnnGetErrorString");
  GetLastError* last_error = Find<GetLastError>("cudnnGetLastErrorString");
  Create* create_handle = Find<Create>("cudnnCreate");
  SetStream* set_stream = Find<SetStream>("cudnnSetStream");
  CreateRaw* create = Find<CreateRaw>("cudnnBackendCreateDescriptor");
  OnRaw* destroy = Find<OnRaw>("cudnnBackendDestroyDescriptor");
  OnRaw* finalize = Find<OnRaw>("cudnnBackendFinalize");
  SetAttribute* set = Find<SetAttribute>("cudnnBackendSetAttribute");
  GetAttribute* get = Find<GetAttribute>("cudnnBackendGetAttribute");
  Execute* execute = Find<Execute>("cudnnBackendExecute");
};

const Library& Cudnn() {
  static const Library library;
  return library;
}

absl::Status ToStatus(int result, const char* what) {
  if (result == 0) return absl::OkStatus();
  std::array<char, 512> detail = {};
  Cudnn().last_error(detail.data(), detail.size() - 1);
  return absl::InternalError(absl::StrCat("cuDNN could not ", what, ": ",
                                          Cudnn().error_name(result), ". ", detail.data()));
}

}  // namespace

bool IsInstalled() { return Cudnn().complete && Cudnn().version() >= kOldestVersion; }

absl::StatusOr<Handle> CreateHandle() {
  Handle handle = nullptr;
  RETURN_IF_ERROR(ToStatus(Cudnn().create_handle(&handle), "start"));
  return handle;
}

struct Descriptor::State {
  State() = default;
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    if (raw != nullptr) Cudnn().destroy(raw);
  }

  void* raw = nullptr;
  absl::Status status;
  std::vector<Descriptor> parts;
};

Descriptor::Descriptor(DescriptorType type) : state_(std::make_shared<State>()) {
  state_->status = ToStatus(Cudnn().create(type, &state_->raw), "create a descriptor");
}

Descriptor& Descriptor::SetArray(Attribute name, int type, size_t count, const void* values) {
  if (!state_->status.ok()) return *this;
  state_->status =
      ToStatus(Cudnn().set(state_->raw, name, type, static_cast<int64_t>(count), values),
               "set an attribute");
  return *this;
}

Descriptor& Descriptor::Set(Attribute name, bool value) {
  return SetArray(name, kBoolType, 1, &value);
}
Descriptor& Descriptor::Set(Attribute name, int64_t value) {
  return SetArray(name, kInt64Type, 1, &value);
}
Descriptor& Descriptor::Set(Attribute name, std::span<const int64_t> values) {
  return SetArray(name, kInt64Type, values.size(), values.data());
}
Descriptor& Descriptor::Set(Attribute name, std::span<const void* const> pointers) {
  return SetArray(name, kPointerType, pointers.size(), pointers.data());
}
Descriptor& Descriptor::Set(Attribute name, DataType value) {
  return SetArray(name, kDataTypeType, 1, &value);
}
Descriptor& Descriptor::Set(Attribute name, Heuristics value) {
  return SetArray(name, kHeuristicsType, 1, &value);
}
Descriptor& Descriptor::Set(Attribute name, Pointwise value) {
  return SetArray(name, kPointwiseType, 1, &value);
}
Descriptor& Descriptor::Set(Attribute name, Reduction value) {
  return SetArray(name, kReductionType, 1, &value);
}
Descriptor& Descriptor::Set(Attribute name, Handle handle) {
  return SetArray(name, kHandleType, 1, &handle);
}
Descriptor& Descriptor::Set(Attribute name, const Descriptor& other) {
  return Set(name, std::span(&other, 1));
}

Descriptor& Descriptor::Set(Attribute name, std::span<const Descriptor> others) {
  std::vector<void*> raw;
  for (const Descriptor& other : others) {
    state_->status.Update(other.status());
    state_->parts.push_back(other);
    raw.push_back(other.state_->raw);
  }
  return SetArray(name, kDescriptorType, raw.size(), raw.data());
}

Descriptor& Descriptor::Finalize() {
  if (state_->status.ok()) state_->status = ToStatus(Cudnn().finalize(state_->raw), "build a plan");
  return *this;
}

absl::Status Descriptor::status() const { return state_->status; }

absl::StatusOr<int64_t> Descriptor::GetInteger(Attribute name) const {
  RETURN_IF_ERROR(status());
  int64_t count = 0;
  int64_t value = 0;
  RETURN_IF_ERROR(
      ToStatus(Cudnn().get(state_->raw, name, kInt64Type, 1, &count, &value), "give an attribute"));
  return value;
}

absl::StatusOr<std::vector<Descriptor>> Descriptor::GetUpTo(int count, DescriptorType type,
                                                            Attribute name) const {
  RETURN_IF_ERROR(status());
  std::vector<Descriptor> results;
  std::vector<void*> raw;
  for (int i = 0; i < count; ++i) {
    const Descriptor& result = results.emplace_back(type);
    RETURN_IF_ERROR(result.status());
    result.state_->parts.push_back(*this);
    raw.push_back(result.state_->raw);
  }
  int64_t given = 0;
  RETURN_IF_ERROR(ToStatus(
      Cudnn().get(state_->raw, name, kDescriptorType, count, &given, raw.data()), "give a list"));
  while (std::ssize(results) > given) results.pop_back();
  return results;
}

absl::Status Descriptor::Execute(Handle handle, const Descriptor& pack, cudaStream_t stream) const {
  RETURN_IF_ERROR(pack.status());
  RETURN_IF_ERROR(ToStatus(Cudnn().set_stream(handle, stream), "take a stream"));
  return ToStatus(Cudnn().execute(handle, state_->raw, pack.state_->raw), "run attention");
}

}  // namespace ringattn::kernels::cudnn
