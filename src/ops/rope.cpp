#include "mxfour/rows.h"
#include "ops/arguments.h"

namespace mxfour {

void rope(const Tensor& x, const Rotation& rotation, const Tensor& out, const Context& context) {
  const Arguments arguments("rope", x.device);
  const void* in = arguments.dense("x", x, {DType::kBFloat16, DType::kFloat32}, {kAny, kAny, kAny});
  const auto [tokens, heads, size, unused] = x.shape;
  const float* frequencies = arguments.floats("frequencies", rotation.frequencies, {kAny});
  const int64_t pairs = rotation.frequencies.shape[0];
  arguments.at_most("the number of tokens", tokens, kMaxSlots);
  arguments.at_most("the size of all heads together", heads * size, kMaxSide);
  arguments.at_most("the number of frequencies", pairs, Rotation::kMaxPairs);
  if (2 * pairs > size)
    fail("rope", pairs, " frequencies need heads of at least ", 2 * pairs, ", got ", size);
  if (x.size() > 0 && out.data == x.data) fail("rope", "out must not be x");
  const RopeProblem problem{.tokens = static_cast<int>(tokens),
                            .heads = static_cast<int>(heads),
                            .size = static_cast<int>(size),
                            .pairs = static_cast<int>(pairs),
                            .is_f32 = x.dtype == DType::kFloat32,
                            .halves = rotation.halves,
                            .inverse = rotation.inverse,
                            .amplitude = rotation.amplitude,
                            .positions = arguments.dense<int64_t>("positions", rotation.positions,
                                                                  {DType::kInt64}, {tokens}),
                            .frequencies = frequencies,
                            .x = in,
                            .out = arguments.dense("out", out, {x.dtype}, {tokens, heads, size})};
  arguments.run(arguments.backend().rope, problem, x.size(), context);
}

}  // namespace mxfour
