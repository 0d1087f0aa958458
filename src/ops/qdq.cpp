#include "mxfour/quantize.h"
#include "ops/arguments.h"

namespace mxfour {

void qdq(const Tensor& x, int64_t block, const Tensor& out, const Context& context) {
  const Arguments arguments("qdq", x.device);
  if (block != 32 && block != 64 && block != 128) {
    fail("qdq", "block must be 32, 64 or 128, got ", block);
  }
  const auto in = arguments.rows<const Bf16>("x", x, DType::kBFloat16, {kAny, kAny});
  const int64_t rows = x.shape[0];
  const int64_t columns = x.shape[1];
  arguments.at_most("the length of a row of x", columns, kMaxSide);
  if (columns % 32 != 0) fail("qdq", "a row of x must be a multiple of 32 long, got ", columns);
  const QdqProblem problem{in, arguments.rows<Bf16>("out", out, DType::kBFloat16, {rows, columns}),
                           rows, static_cast<int>(columns), static_cast<int>(block)};
  arguments.run(arguments.backend().qdq, problem, x.size(), context);
}

}  // namespace mxfour
