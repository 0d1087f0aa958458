#include "core/backend.h"

#include <algorithm>

#include "core/parallel.h"
#include "cpu/block.h"
#include "cpu/dense.h"
#include "cpu/kernels.h"
#include "cpu/mhc.h"
#include "cpu/model_ops.h"
#include "cpu/qdq.h"
#include "cpu/rows.h"

namespace mxfour::cpu {
namespace {

std::vector<std::string> kernel_names(Device /*device*/) {
  std::vector<std::string> names;
  for (const Kernels* kernels : supported_kernels()) names.emplace_back(kernels->name);
  return names;
}

void qdq(const QdqProblem& problem, Device /*device*/, const Context& context) {
  parallel_for(context.threads, problem.rows, [&](int64_t row) {
    qdq_row(problem.in[row], problem.columns, problem.block, problem.out[row]);
  });
}

void clear(std::span<float> values, Device /*device*/, const Context& /*context*/) {
  std::fill(values.begin(), values.end(), 0);
}

std::shared_ptr<void> allocate(int64_t bytes, Device /*device*/) {
  static constexpr std::align_val_t kLine{64};
  return {operator new(bytes, kLine), [](void* memory) { operator delete(memory, kLine); }};
}

void copy(void* to, const void* from, int64_t bytes, Device /*device*/,
          const Context& /*context*/) {
  std::memcpy(to, from, bytes);
}

std::function<void()> mark(Device /*device*/, const Context& /*context*/) {
  return [] {};
}

bool reads_transposed(const std::string& /*kernels*/) { return false; }

bool norm_and_route(const NormAndRouteProblem& /*problem*/, Device /*device*/,
                    const Context& /*context*/) {
  return false;
}

constexpr Runtime kRuntime{allocate, allocate, copy, copy, mark, nullptr};

}  // namespace

const Backend& backend() {
  static constexpr Backend kBackend{kernel_names,
                                    workspace_bytes,
                                    saved_bytes,
                                    forward,
                                    backward,
                                    linear_workspace_bytes,
                                    linear,
                                    dense_workspace_bytes,
                                    dense,
                                    transpose,
                                    reads_transposed,
                                    slices,
                                    project,
                                    mix,
                                    blend,
                                    input_gradient,
                                    attend,
                                    attend_backward,
                                    store_context,
                                    sparse_store,
                                    sparse_choose,
                                    sparse_attend,
                                    run_tasks,
                                    sample,
                                    score,
                                    look_up,
                                    expand,
                                    join,
                                    add,
                                    checksum,
                                    norm,
                                    rope,
                                    route,
                                    norm_and_route,
                                    qdq,
                                    clear,
                                    &kRuntime};
  return kBackend;
}

}  // namespace mxfour::cpu
