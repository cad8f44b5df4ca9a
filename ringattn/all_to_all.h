// The ranks of a ring position trade rows for heads before they compute, and trade back after it.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/device.h"
#include "ringattn/exchange.h"
#include "ringattn/staging.h"

namespace ringattn::internal {

// Every copy and message is listed once, ahead of the passes. Each chunk of heads is a dense tensor
// of its own in the workspace, so that it travels and computes apart from the others.
class AllToAll {
 public:
  AllToAll(kernels::Device& device, const Assignment& job, Exchange& exchange,
           const kernels::Buffer& scratch);

  // For a ring share, whose peers must all hold as many rows and heads as it does.
  absl::Status SendToSelf();

  // The most sends or receives that two chunks have together.
  int64_t MostMessages() const;

  // Packs this rank's rows for each head group.
  absl::Status Pack(const AttentionTensors& tensors);

  // These add one chunk's messages to the next exchange.
  void AddInputs(int chunk) { Add(chunks_[chunk].inputs); }
  void AddResults(int chunk) { Add(chunks_[chunk].results); }

  kernels::Operands OperandsOf(int chunk, const AttentionTensors& tensors) const;

  // Puts all groups' results for this rank's rows in the caller's tensors.
  absl::Status Unpack(const AttentionTensors& tensors);

 private:
  enum TensorName { kQ, kK, kV, kOut, kLse, kTensors };

  // Some rows and heads of a caller's tensor, which lie dense in the inbox or the scratch.
  struct Piece {
    RowRun rows;
    HeadRange heads;
    bool in_inbox;
    int64_t offset;
  };

  struct Tensor {
    DType dtype;
    Side side;
    int size;  // Of a head, for the caller.
    int padded_size;
    int64_t staged;  // Offsets in the scratch and the inbox.
    int64_t received;
    std::vector<Piece> pieces;

    int64_t Bytes(int64_t rows, int heads) const {
      return rows * heads * padded_size * SizeOf(dtype);
    }
  };

  struct Message {
    int peer;
    int64_t from;  // In the sender's scratch.
    int64_t to;    // In the receiver's inbox.
    int64_t bytes;
  };
  struct Messages {
    std::vector<Message> sends;
    std::vector<Message> receives;
  };

  struct Chunk {
    Messages inputs;
    Messages results;
  };

  // What one rank of the position holds, of the queries or of the keys.
  struct Holding {
    int64_t rows = 0;
    std::vector<PlacedRun> runs;
  };

  struct Member {
    std::array<Holding, 2> sides;
    GroupHeads heads;
    std::vector<HeadChunk> chunks;

    const Holding& on(Side side) const { return sides[static_cast<int>(side)]; }
  };

  static HeadRange HeadsOf(const Tensor& tensor, const GroupHeads& heads) {
    return tensor.side == Side::kKey ? heads.kv : heads.query;
  }

  // How far into the position's tensor, as `member` holds it, a chunk's `row` lies.
  int64_t OffsetOf(const Tensor& tensor, const Member& member, int chunk, int64_t row = 0) const;

  void ListInputs(Tensor& tensor);
  void ListResults(Tensor& tensor);
  void Add(const Messages& messages);
  template <typename Visit>
  void ForEachPart(const Tensor& tensor, Visit visit) const;
  Rows Locate(const Tensor& tensor, const Piece& piece) const;
  absl::Status PackTensor(const Tensor& tensor, ConstRows from);
  absl::Status UnpackTensor(const Tensor& tensor, Rows to);

  kernels::Device& device_;
  const Assignment& job_;
  Exchange& exchange_;
  const kernels::Buffer& scratch_;
  std::vector<Member> members_;  // By head group.
  std::array<Tensor, kTensors> tensors_;
  std::vector<Chunk> chunks_;
  std::vector<kernels::HeadCopy> copies_;  // Room for any one tensor's.
};

}  // namespace ringattn::internal
