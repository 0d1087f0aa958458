// A block stores one KV head of the tokens whose first row a chunk has, four lanes to a token.
#include "cuda/attention/head.cuh"

namespace mxfour::cuda {
namespace {

constexpr int kThreads = 128;

template <int kSize>
__global__ void __launch_bounds__(kThreads) store_kernel(const __grid_constant__ AttentionProblem p) {
  using Layout = PageLayout<kSize>;
  const Chunk chunk = p.chunks()[blockIdx.x];
  const int kv_head = blockIdx.y;
  const int end = ceil_div(chunk.end_row, p.group);
  const auto page_of = [&](int position) {
    return reinterpret_cast<char*>(p.page(p.words[chunk.pages + position / kPageTokens], kv_head));
  };
  ptx::follow_previous_kernel();

  for (int first = ceil_div(chunk.first_row, p.group); first < end; first += kThreads / 4) {
    const int own = first + threadIdx.x / 4;
    const int64_t token = chunk.first_token + min(own, end - 1);
    auto key = Head<kSize>::at(p.fresh(token, kv_head, 0));
    auto value = Head<kSize>::at(p.fresh(token, kv_head, 1));
    key.turn(Head<kSize>::at(p.turns + token * kSize), p.key_gain, p.eps);
    if (own >= end) continue;
    contain(key, value);
    char* page = page_of(chunk.start + own);
    const int place = (chunk.start + own) % kPageTokens;
    key.store(page + Layout::key(place, 0), 128);
    value.store(page + Layout::kBytes + Layout::value(place, 0), Layout::kValueOctetBytes);
  }
  if (chunk.end_row == chunk.count * p.group) {
    const int last = chunk.start + chunk.count - 1;
    clear_values<kSize>(page_of(last) + Layout::kBytes, last % kPageTokens + 1);
  }
}

}  // namespace

void launch_store(const Stream& stream, const AttentionProblem& p) {
  with_head_size(p.size, [&]<int kSize>() {
    stream.launch(store_kernel<kSize>, {.x = p.sizes.chunks, .y = p.kv_heads, .threads = kThreads}, p);
  });
}

}  // namespace mxfour::cuda
