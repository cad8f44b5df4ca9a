// The library behind a C interface, for client/python/ringattn/torch/_library.py, which mirrors it.
// It is internal: the two ship together. Tensors cross by DLPack, so no framework is linked.
//
// A function that returns an int gives an absl::StatusCode, and ringattn_error then says more.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>

#pragma GCC visibility push(default)
extern "C" {

struct RingattnRank;
struct RingattnPlan;

// Gives every rank's bytes, which last until the next call. 0 means success.
using RingattnRendezvous = int (*)(const char* own, int64_t size, const char** all, int64_t* sizes);

struct RingattnConnection {
  int64_t gpu;  // Its ordinal, or -1 for the CPU.
  int64_t threads;
  int64_t rank;
  int64_t size;
  int64_t timeout_ms;  // For a peer to answer.
  const char* address;
  RingattnRendezvous rendezvous;
};

// Lengths are by sequence. A range is a rank, a sequence, a position and a length.
struct RingattnTokens {
  const int64_t* lengths;
  const int64_t* ranges;
  int64_t range_count;
};

struct RingattnBlockMask {
  int64_t block_size;  // 0 without a mask.
  int64_t heads;
  int64_t query_blocks;
  int64_t key_blocks;
  const uint8_t* kept;  // On the host. Null if the values come with each pass.
};

struct RingattnJob {
  int64_t dtype;  // As DType and Strategy count.
  int64_t strategy;
  int64_t heads;
  int64_t kv_heads;
  int64_t head_size;
  int64_t v_head_size;
  int64_t causal;
  int64_t sage;
  int64_t window_left;  // -1 without a window.
  int64_t window_right;
  double q_scaling;
  double softcap;
  int64_t sequences;
  RingattnTokens queries;
  RingattnTokens keys;  // Those that no rank holds are masked.
  RingattnBlockMask block_mask;
};

// Its strings last as long as the plan.
struct RingattnPrepared {
  RingattnPlan* plan;
  int64_t workspace_bytes;
  const char* strategy;
  const char* sage_obstacle;
};

// Of this thread's last failure.
const char* ringattn_error();

// Collective. A rank takes one call at a time, and outlives its plans. Calls leave its GPU current.
int ringattn_connect(const RingattnConnection* connection, RingattnRank** rank);
int ringattn_measure_rates(RingattnRank* rank);
int ringattn_all_gather(RingattnRank* rank, const char* own, int64_t size, char* all);

// The device memory that the rank has allocated itself: its plans' tables.
int64_t ringattn_allocated_bytes(const RingattnRank* rank);

// Its first failure. It does not wait for the device.
int ringattn_check(RingattnRank* rank);
void ringattn_abort(RingattnRank* rank);
void ringattn_close(RingattnRank* rank);

// It waits for no stream of the caller's, and may be called while one is being captured.
int ringattn_prepare(RingattnRank* rank, const RingattnJob* job, RingattnPrepared* prepared);

// Collective. Queues one pass on `stream`. Tensors are [rows, heads, size] or [batch, rows, heads,
// size], and `lse` lacks the size. `lse` may be null, and so may a workspace of 0 bytes.
// `block_mask` is flat, and null unless the job has a mask without its values. A plan keeps no
// state, so its passes may run on several streams at once, and in CUDA graphs.
int ringattn_run(RingattnPlan* plan, const DLTensor* q, const DLTensor* k, const DLTensor* v,
                 const DLTensor* out, const DLTensor* lse, const DLTensor* block_mask,
                 const DLTensor* workspace, void* stream);

// Once its passes have ended.
void ringattn_release(RingattnPlan* plan);
}
#pragma GCC visibility pop
