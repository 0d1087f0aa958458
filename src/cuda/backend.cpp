#include "core/backend.h"

#include "cuda/attention/attention.h"
#include "cuda/dense/dense.h"
#include "cuda/experts/block.h"
#include "cuda/mhc/mhc.h"
#include "cuda/qdq.h"
#include "cuda/rows/rows.h"
#include "cuda/runtime.h"
#include "cuda/sampling/sample.h"
#include "cuda/sparse/sparse.h"

namespace mxfour::cuda {

const Backend& backend() {
  static constexpr Backend kBackend{kernels_of,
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

}  // namespace mxfour::cuda
