// Keys and values on their way to the pages. A block takes one KV head, with four lanes to a token.
#include "cuda/attention/head.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kThreads = 128;

/// For a whole warp, of which only those write that have a `page`.
template <int kSize>
__device__ __forceinline__ void store(const AttentionProblem& p, int64_t token, int64_t row,
                                      const Bf16* gain, Bf16* page, int place) {
  using Layout = PageLayout<kSize>;
  auto key = Head<kSize>::at(p.fresh(row, blockIdx.y, 0));
  auto value = Head<kSize>::at(p.fresh(row, blockIdx.y, 1));
  key.turn(Head<kSize>::at(p.turns + token * kSize), gain, p.eps);
  if (page == nullptr) return;
  contain(key, value);
  char* keys = reinterpret_cast<char*>(page);
  key.store(keys + Layout::key(place, 0), 128);
  value.store(keys + Layout::kBytes + Layout::value(place, 0), Layout::kValueOctetBytes);
}

/// The tokens whose first row a chunk has.
template <int kSize>
__global__ void __launch_bounds__(kThreads)
    store_kernel(const __grid_constant__ AttentionProblem p) {
  const Chunk chunk = p.chunks()[blockIdx.x];
  const int end = p.end_token(chunk);
  const auto page_of = [&](int position) {
    return p.page(p.words[chunk.pages + position / kPageTokens], blockIdx.y);
  };
  ptx::follow_previous_kernel();

  for (int first = p.first_stored(chunk); first < end; first += kThreads / 4) {
    const int own = first + threadIdx.x / 4;
    const int64_t token = chunk.token + min(own, end - 1);
    store<kSize>(p, token, token, p.key_gain, own < end ? page_of(chunk.position + own) : nullptr,
                 (chunk.position + own) % kPageTokens);
  }
  if (chunk.is_last != 0) {
    const int last = chunk.position + end - 1;
    clear_values<kSize>(reinterpret_cast<char*>(page_of(last) + kPageTokens * kSize),
                        last % kPageTokens + 1);
  }
}

template <int kSize>
__global__ void __launch_bounds__(kThreads)
    context_kernel(const __grid_constant__ ContextProblem p) {
  const int own = blockIdx.x * (kThreads / 4) + threadIdx.x / 4;
  const int token = min(own, p.sizes.tokens - 1);
  const int layer = blockIdx.z;
  ptx::follow_previous_kernel();
  const bool is_idle = own > token || p.slots[token] < 0;
  store<kSize>(p, token, int64_t{token} * p.layers + layer, p.key_gain + layer * kSize,
               is_idle ? nullptr : p.page_of(token, layer, blockIdx.y),
               p.slots[token] % kPageTokens);
}

}  // namespace

void launch_store(const Stream& stream, const AttentionProblem& p) {
  with_head_size(p.size, [&]<int kSize>() {
    stream.launch(store_kernel<kSize>, {.x = p.sizes.chunks, .y = p.kv_heads, .threads = kThreads},
                  p);
  });
}

void store_context(const ContextProblem& p, Device device, const Context& context) {
  with_head_size(p.size, [&]<int kSize>() {
    Stream(device, context)
        .launch(context_kernel<kSize>,
                {ceil_div(p.sizes.tokens, kThreads / 4), p.kv_heads, p.layers, kThreads}, p);
  });
}

}  // namespace mxfour::cuda
