#include "ringattn/all_to_all.h"

#include <algorithm>

#include "base/status_macros.h"

namespace ringattn::internal {

// Calls visit(rows, consecutive heads of the caller's, where those lie in the workspace) for all of
// the tensor's pieces. A piece has several such parts if the layout has reordered the heads.
template <typename Visit>
void AllToAll::ForEachPart(const Tensor& tensor, Visit visit) const {
  const int sharing = tensor.side == Side::kKey ? job_.spec->heads / job_.spec->kv_heads : 1;
  const auto head_at = [&](int place) { return job_.layout.HeadAt(place * sharing) / sharing; };
  for (const Piece& piece : tensor.pieces) {
    const Rows whole = Locate(tensor, piece);
    for (int done = 0; piece.rows.length > 0 && done < piece.heads.count;) {
      const int place = piece.heads.first + done;
      HeadRange heads = {head_at(place), 1};
      while (done + heads.count < piece.heads.count &&
             head_at(place + heads.count) == heads.first + heads.count) {
        ++heads.count;
      }
      visit(piece.rows, heads,
            Rows{static_cast<std::byte*>(whole.data) + tensor.Bytes(1, done), whole.stride});
      done += heads.count;
    }
  }
}

AllToAll::AllToAll(kernels::Device& device, const Assignment& job, Exchange& exchange,
                   const kernels::Buffer& scratch)
    : device_(device),
      job_(job),
      exchange_(exchange),
      scratch_(scratch),
      members_(job.mesh().head_groups),
      chunks_(CountHeadChunks(job.spec, job.layout)) {
  for (const Side side : {Side::kQuery, Side::kKey}) {
    const std::vector<TokenRange> whole = PositionShard(job.spec, side, job.layout, job.position);
    for (int group = 0; group < std::ssize(members_); ++group) {
      const auto shard = ShardOf(job.spec, side, job.layout, job.RankOf(job.position, group));
      members_[group].sides[static_cast<int>(side)] = {CountRows(shard), PlaceRows(shard, whole)};
    }
  }
  for (int group = 0; group < std::ssize(members_); ++group) {
    // A ring share stands in for every peer, and so keeps to its own heads.
    const int computing = job.ring_share ? job.group : group;
    members_[group].heads = HeadsOfGroup(job.spec, job.layout, computing);
    members_[group].chunks = ChunksOfGroup(job.spec, job.layout, computing);
  }

  const AttentionSpec& spec = *job.spec;
  const HeadFormat& format = job.format;
  const TensorOffsets& staged = job.space.staged;
  const TensorOffsets& received = job.space.received;
  tensors_ = {
      {{spec.dtype, Side::kQuery, spec.head_size, format.qk_size, staged.q, received.q},
       {spec.dtype, Side::kKey, spec.head_size, format.qk_size, staged.k, received.k},
       {spec.dtype, Side::kKey, spec.v_head_size, format.v_size, staged.v, received.v},
       {spec.dtype, Side::kQuery, spec.v_head_size, format.v_size, staged.out, received.out},
       {DType::kF32, Side::kQuery, 1, 1, staged.lse, received.lse}}};
  for (const TensorName name : {kQ, kK, kV}) ListInputs(tensors_[name]);
  // Another rank may want the log-sum-exp even if this one does not.
  for (const TensorName name : {kOut, kLse}) ListResults(tensors_[name]);
  for (const Tensor& tensor : tensors_) {
    size_t parts = 0;
    for (const Piece& piece : tensor.pieces)
      parts += job.layout.head_order.empty() ? 1 : piece.heads.count;
    copies_.reserve(parts);
  }
}

int64_t AllToAll::OffsetOf(const Tensor& tensor, const Member& member, int chunk,
                           int64_t row) const {
  const int64_t rows = tensor.side == Side::kKey ? job_.plan.key_rows : job_.plan.query_rows;
  const HeadRange heads = HeadsOf(tensor, member.chunks[chunk]);
  return tensor.Bytes(rows, heads.first - HeadsOf(tensor, member.heads).first) +
         tensor.Bytes(row, heads.count);
}

// Gives each head group its heads of this rank's rows, and gets this group's heads of all theirs.
void AllToAll::ListInputs(Tensor& tensor) {
  const Member& own = members_[job_.group];
  const Holding& held = own.on(tensor.side);
  int64_t packed = tensor.staged;
  for (int chunk = 0; chunk < std::ssize(chunks_); ++chunk) {
    Messages& messages = chunks_[chunk].inputs;
    const auto wanted_by = [&](const Member& member) {
      const HeadChunk& heads = member.chunks[chunk];
      return tensor.side == Side::kQuery || heads.brings_kv ? HeadsOf(tensor, heads) : HeadRange{};
    };
    const auto place = [&](const Member& member, const PlacedRun& run) {
      return tensor.received + OffsetOf(tensor, member, chunk, run.position_row);
    };
    for (int group = 0; group < std::ssize(members_); ++group) {
      const Member& other = members_[group];
      const HeadRange heads = wanted_by(other);
      if (group == job_.group) {
        for (const PlacedRun& run : held.runs) {
          tensor.pieces.push_back({{run.row, run.length}, heads, true, place(own, run)});
        }
        continue;
      }
      const int peer = job_.RankOf(job_.position, group);
      tensor.pieces.push_back({{0, held.rows}, heads, false, packed});
      for (const PlacedRun& run : held.runs) {
        messages.sends.push_back({peer, packed + tensor.Bytes(run.row, heads.count),
                                  place(other, run), tensor.Bytes(run.length, heads.count)});
      }
      packed += tensor.Bytes(held.rows, heads.count);
      for (const PlacedRun& run : other.on(tensor.side).runs) {
        messages.receives.push_back(
            {peer, 0, place(own, run), tensor.Bytes(run.length, wanted_by(own).count)});
      }
    }
  }
}

// Sends each rank this group's results for its rows. They lie there one chunk after another.
void AllToAll::ListResults(Tensor& tensor) {
  const Member& own = members_[job_.group];
  const Holding& held = own.on(Side::kQuery);
  for (int chunk = 0; chunk < std::ssize(chunks_); ++chunk) {
    Messages& messages = chunks_[chunk].results;
    const HeadRange own_heads = own.chunks[chunk].query;
    const auto computed = [&](const PlacedRun& run) {
      return tensor.staged + OffsetOf(tensor, own, chunk, run.position_row);
    };
    const auto place = [&](const Holding& at, HeadRange heads, int64_t row) {
      return tensor.received + tensor.Bytes(at.rows, heads.first) + tensor.Bytes(row, heads.count);
    };
    for (int group = 0; group < std::ssize(members_); ++group) {
      if (group == job_.group) {
        for (const PlacedRun& run : held.runs) {
          tensor.pieces.push_back({{run.row, run.length}, own_heads, false, computed(run)});
        }
        continue;
      }
      const int peer = job_.RankOf(job_.position, group);
      const Holding& theirs = members_[group].on(Side::kQuery);
      for (const PlacedRun& run : theirs.runs) {
        messages.sends.push_back({peer, computed(run), place(theirs, own_heads, run.row),
                                  tensor.Bytes(run.length, own_heads.count)});
      }
      HeadRange heads = members_[group].chunks[chunk].query;
      if (job_.ring_share) heads.first += (group - job_.group) * own.heads.query.count;
      tensor.pieces.push_back({{0, held.rows}, heads, true, place(held, heads, 0)});
      for (const PlacedRun& run : held.runs) {
        messages.receives.push_back(
            {peer, 0, place(held, heads, run.row), tensor.Bytes(run.length, heads.count)});
      }
    }
  }
}

absl::Status AllToAll::SendToSelf() {
  for (Chunk& chunk : chunks_) {
    for (Messages* messages : {&chunk.inputs, &chunk.results}) {
      if (!std::ranges::equal(messages->sends, messages->receives, {}, &Message::bytes,
                              &Message::bytes)) {
        return absl::InvalidArgumentError("ring_share: the ranks must hold equal shards");
      }
      for (size_t i = 0; i < messages->sends.size(); ++i) {
        messages->sends[i].peer = messages->receives[i].peer = 0;
        messages->sends[i].to = messages->receives[i].to;
      }
    }
  }
  return absl::OkStatus();
}

int64_t AllToAll::MostMessages() const {
  size_t most = 0;
  for (const Chunk& chunk : chunks_) {
    for (const Messages* messages : {&chunk.inputs, &chunk.results}) {
      most = std::max({most, messages->sends.size(), messages->receives.size()});
    }
  }
  return static_cast<int64_t>(2 * most);
}

void AllToAll::Add(const Messages& messages) {
  for (const Message& send : messages.sends) {
    exchange_.AddSend(send.peer, scratch_.data() + send.from, send.bytes, send.to);
  }
  for (const Message& receive : messages.receives) {
    exchange_.AddReceive(receive.peer, receive.to, receive.bytes);
  }
}

kernels::Operands AllToAll::OperandsOf(int chunk, const AttentionTensors& tensors) const {
  const Member& own = members_[job_.group];
  const auto rows = [&](TensorName name) {
    const Tensor& tensor = tensors_[name];
    const bool input = name < kOut;
    return Locate(tensor, {.heads = HeadsOf(tensor, own.chunks[chunk]),
                           .in_inbox = input,
                           .offset = (input ? tensor.received : tensor.staged) +
                                     OffsetOf(tensor, own, chunk)});
  };
  const auto input = [&](TensorName name) { return ConstRows{rows(name).data, rows(name).stride}; };
  return {.q = input(kQ),
          .k = input(kK),
          .v = input(kV),
          .key_rows = job_.plan.key_rows,
          .out = rows(kOut),
          .lse = static_cast<float*>(rows(kLse).data),
          .dense_bias = tensors.dense_bias,
          .block_mask = tensors.block_mask};
}

absl::Status AllToAll::Pack(const AttentionTensors& tensors) {
  RETURN_IF_ERROR(PackTensor(tensors_[kQ], tensors.q));
  RETURN_IF_ERROR(PackTensor(tensors_[kK], tensors.k));
  return PackTensor(tensors_[kV], tensors.v);
}

absl::Status AllToAll::Unpack(const AttentionTensors& tensors) {
  RETURN_IF_ERROR(UnpackTensor(tensors_[kOut], tensors.out));
  if (tensors.lse == nullptr) return absl::OkStatus();
  return UnpackTensor(tensors_[kLse], {tensors.lse, job_.spec->heads});
}

Rows AllToAll::Locate(const Tensor& tensor, const Piece& piece) const {
  return {piece.in_inbox ? exchange_.inbox(piece.offset) : scratch_.data() + piece.offset,
          piece.heads.count * tensor.padded_size};
}

absl::Status AllToAll::PackTensor(const Tensor& tensor, ConstRows from) {
  copies_.clear();
  ForEachPart(tensor, [&](RowRun rows, HeadRange heads, Rows to) {
    const int64_t first = rows.row * from.stride + heads.first * tensor.size;
    copies_.push_back(
        {.dtype = tensor.dtype,
         .rows = rows.length,
         .heads = heads.count,
         .from = {static_cast<const std::byte*>(from.data) + first * SizeOf(tensor.dtype),
                  from.stride},
         .from_size = tensor.size,
         .to = to,
         .to_size = tensor.padded_size});
  });
  return device_.CopyManyHeads(copies_);
}

absl::Status AllToAll::UnpackTensor(const Tensor& tensor, Rows to) {
  copies_.clear();
  ForEachPart(tensor, [&](RowRun rows, HeadRange heads, Rows from) {
    const int64_t first = rows.row * to.stride + heads.first * tensor.size;
    copies_.push_back(
        {.dtype = tensor.dtype,
         .rows = rows.length,
         .heads = heads.count,
         .from = {from.data, from.stride},
         .from_size = tensor.padded_size,
         .to = {static_cast<std::byte*>(to.data) + first * SizeOf(tensor.dtype), to.stride},
         .to_size = tensor.size});
  });
  return device_.CopyManyHeads(copies_);
}

}  // namespace ringattn::internal
