// gpt-oss's attention on a cache, and the choice of the next token. Tensors are contiguous.
#pragma once

#include "mxfour/context.h"
#include "mxfour/tensor.h"

namespace mxfour {

/// Heads have a size D of 32 or 64, and up to 16 share a key and a value. There are 64 slots or
/// more.
///
/// A token's result has the same bits from attend_prompt() and attend_step(), in any batch.
struct CachedAttention {
  Tensor cache;    ///< BF16 [B, KV heads, slots, 2 D]: position p's key and value are in p % slots
  Tensor turns;    ///< BF16 [positions, D]: cosines, then sines, for the pairs (i, i + D / 2)
  Tensor sinks;    ///< FP32 [heads]
  int window = 0;  ///< How many keys a token sees, or 0 for all. At most `slots`.
};

/// Tokens from position `start` of the cache's one sequence. `qkv` is BF16
/// [T, heads + 2 KV heads, D], whose keys are rotated in place, and `out` BF16 [T, heads, D].
void attend_prompt(const Tensor& qkv, const CachedAttention& attention, int64_t start,
                   const Tensor& out, const Context& context);

int64_t attend_step_workspace_bytes(const CachedAttention& attention);

/// One token of each sequence, at int32 `positions` [B]. A negative position gives zeros, and one
/// beyond the cache or `turns` NaN; neither is stored.
///
/// With any overlap, the kernel just before this call must not write the cache or `positions`.
void attend_step(const Tensor& qkv, const CachedAttention& attention, const Tensor& positions,
                 const Tensor& out, const Context& context);

/// Each sequence's state between steps.
struct Sequences {
  Tensor settings;   ///< FP32 [B, 3]: temperature (0 is greedy), top-k (0 is all) and top-p
  Tensor seeds;      ///< int64 [B]. A draw depends on the seed, the position and the logits alone.
  Tensor ends;       ///< int32 [B]: the position of the last token to draw
  Tensor positions;  ///< int32 [B]: of the latest token, or -1 once the sequence has ended
  Tensor tokens;     ///< int32 [B]
  Tensor log_probs;  ///< FP32 [B]: of `tokens`, at temperature 1 and before any filter
};

int64_t sample_workspace_bytes(int64_t rows, int64_t vocabulary);

/// Draws from FP32 `logits` [B, V] and advances the sequences that have not ended. Top-p applies to
/// what top-k leaves, and both keep ties. A greedy tie goes to the lower id.
void sample(const Tensor& logits, const Sequences& sequences, const Context& context);

}  // namespace mxfour
