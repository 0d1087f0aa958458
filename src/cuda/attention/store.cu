// A block stores one KV head of the tokens whose first row a chunk has, four lanes to a token.
#include "cuda/attention/head.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kThreads = 128;

template <int kSize>
__global__ void __launch_bounds__(kThreads)
    store_kernel(const __grid_constant__ AttentionProblem p) {
  using Layout = PageLayout<kSize>;
  const Chunk chunk = p.chunks()[blockIdx.x];
  const int kv_head = blockIdx.y;
  const int end = p.end_token(chunk);
  const auto page_of = [&](int position) {
    return reinterpret_cast<char*>(p.page(p.words[chunk.pages + position / kPageTokens], kv_head));
  };
  ptx::follow_previous_kernel();

  for (int first = p.first_stored(chunk); first < end; first += kThreads / 4) {
    const int own = first + threadIdx.x / 4;
    const int64_t token = chunk.token + min(own, end - 1);
    auto key = Head<kSize>::at(p.fresh(token, kv_head, 0));
    auto value = Head<kSize>::at(p.fresh(token, kv_head, 1));
    key.turn(Head<kSize>::at(p.turns + token * kSize), p.key_gain, p.eps);
    if (own >= end) continue;
    contain(key, value);
    char* page = page_of(chunk.position + own);
    const int place = (chunk.position + own) % kPageTokens;
    key.store(page + Layout::key(place, 0), 128);
    value.store(page + Layout::kBytes + Layout::value(place, 0), Layout::kValueOctetBytes);
  }
  if (chunk.is_last != 0) {
    const int last = chunk.position + end - 1;
    clear_values<kSize>(page_of(last) + Layout::kBytes, last % kPageTokens + 1);
  }
}

}  // namespace

void launch_store(const Stream& stream, const AttentionProblem& p) {
  with_head_size(p.size, [&]<int kSize>() {
    stream.launch(store_kernel<kSize>, {.x = p.sizes.chunks, .y = p.kv_heads, .threads = kThreads},
                  p);
  });
}

}  // namespace mxfour::cuda
