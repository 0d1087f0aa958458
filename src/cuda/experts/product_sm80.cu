#include "cuda/experts/product.cuh"

namespace mxfour::cuda {

template void launch_product<Kernel::kSm80Few>(const Stream&, const Launch&, const Product&, const Epilogue&);
template void launch_product<Kernel::kSm80Many>(const Stream&, const Launch&, const Product&, const Epilogue&);

}  // namespace mxfour::cuda
