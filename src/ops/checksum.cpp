#include "mxfour/model.h"
#include "ops/arguments.h"

namespace mxfour {

void checksum(std::span<const Tensor> tensors, const Tensor& sum, const Context& context) {
  const Arguments arguments("checksum", sum.device);
  std::vector<std::span<const std::byte>> ranges;
  for (const Tensor& tensor : tensors) {
    if (tensor.device != sum.device || !tensor.is_contiguous())
      fail("checksum", "every tensor must be contiguous, and on the device of the sum");
    ranges.emplace_back(tensor.as<const std::byte>(), tensor.size() * element_bytes(tensor.dtype));
  }
  const ChecksumProblem problem{ranges,
                                arguments.dense<uint64_t>("sum", sum, {DType::kInt64}, {1})};
  arguments.run(arguments.backend().checksum, problem, std::ssize(ranges), context);
}

}  // namespace mxfour
