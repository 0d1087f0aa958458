#include "cuda/experts/product.cuh"

namespace mxfour::cuda {

template void launch_product<Kernel::kSm90A>(const Stream&, const Launch&, const Product&, const Epilogue&);
template void launch_product<Kernel::kSm90B>(const Stream&, const Launch&, const Product&, const Epilogue&);

}  // namespace mxfour::cuda
