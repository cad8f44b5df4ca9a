// The vocabulary that every layer shares.
#pragma once

#include <cstdint>
#include <string_view>

namespace ringattn {

enum class DType { kF32, kF16, kBF16 };

constexpr int64_t SizeOf(DType dtype) { return dtype == DType::kF32 ? 4 : 2; }

constexpr std::string_view Name(DType dtype) {
  constexpr std::string_view kNames[] = {"f32", "f16", "bf16"};
  return kNames[static_cast<int>(dtype)];
}

enum class DeviceKind { kCpu, kCuda };

constexpr std::string_view Name(DeviceKind kind) {
  return kind == DeviceKind::kCpu ? "cpu" : "cuda";
}

// The attention back ends. docs/kernels.md gives the order in which they are tried.
enum class KernelKind { kAuto, kHopper, kPortable, kUnfused, kCpu, kCudnn };

constexpr std::string_view Name(KernelKind kind) {
  constexpr std::string_view kNames[] = {"auto", "hopper", "portable", "unfused", "cpu", "cudnn"};
  return kNames[static_cast<int>(kind)];
}

// A [rows, heads, size] tensor in a device's memory. Each row's heads lie side by side.
template <typename Pointer>
struct BasicRows {
  Pointer data = nullptr;
  int64_t stride = 0;  // Elements from one row to the next. 0 means heads * size.
};
using Rows = BasicRows<void*>;
using ConstRows = BasicRows<const void*>;

}  // namespace ringattn
