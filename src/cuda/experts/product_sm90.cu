#include "cuda/experts/product.cuh"

namespace mxfour::cuda {

template void launch_product<Kernel::kSm90Narrow>(const Stream&, const Launch&, const Product&, const Epilogue&);
template void launch_product<Kernel::kSm90Few>(const Stream&, const Launch&, const Product&, const Epilogue&);
template void launch_product<Kernel::kSm90Many>(const Stream&, const Launch&, const Product&, const Epilogue&);
template void launch_product<Kernel::kSm90C>(const Stream&, const Launch&, const Product&, const Epilogue&);
template void launch_product<Kernel::kSm90D>(const Stream&, const Launch&, const Product&, const Epilogue&);
template void launch_product<Kernel::kSm90E>(const Stream&, const Launch&, const Product&, const Epilogue&);

}  // namespace mxfour::cuda
