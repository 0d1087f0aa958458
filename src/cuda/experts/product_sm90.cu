#include "cuda/experts/product.cuh"

namespace mxfour::cuda {

template Launcher launch_product<Kernel::kSm90Narrow>;
template Launcher launch_product<Kernel::kSm90Few>;
template Launcher launch_product<Kernel::kSm90Mid>;
template Launcher launch_product<Kernel::kSm90Many>;
template Launcher launch_product<Kernel::kSm90Some>;

}  // namespace mxfour::cuda
