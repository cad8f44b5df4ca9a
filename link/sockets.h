// Non-blocking stream sockets: TCP, and Unix ones in Linux's abstract namespace, which leave no
// file.
#pragma once

#include <functional>
#include <string>
#include <utility>

#include "absl/status/statusor.h"

namespace ringattn::link {

// Asked many times a second during a transfer or a wait. An error ends that with the same status.
using CancelCheck = std::function<absl::Status()>;

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }

 private:
  int number_;
};

// UNAVAILABLE, with errno's text.
absl::Status SystemError(const std::string& what);

// For tickets, and for names that nobody can guess.
absl::StatusOr<std::string> RandomKey();

// Waits a moment for poll's `events`. False if they have not come.
bool AwaitBriefly(const Descriptor& socket, short events);

absl::StatusOr<Descriptor> DialTcp(const std::string& host, int port, const CancelCheck& cancelled);
absl::StatusOr<Descriptor> DialUnix(const std::string& name);

// A `port` of 0 becomes a free one.
absl::StatusOr<Descriptor> ListenTcp(const std::string& host, int& port);
absl::StatusOr<Descriptor> ListenUnix(const std::string& name);

// Waits a moment for a connection.
absl::StatusOr<Descriptor> Accept(const Descriptor& listener);

}  // namespace ringattn::link
