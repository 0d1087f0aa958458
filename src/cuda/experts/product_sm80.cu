#include "cuda/experts/product.cuh"

namespace mxfour::cuda {

template Launcher launch_product<Kernel::kSm80Narrow>;
template Launcher launch_product<Kernel::kSm80Few>;
template Launcher launch_product<Kernel::kSm80Many>;

}  // namespace mxfour::cuda
