// The product kernel: persistent blocks, each with one producer warp and several consumer groups.
#pragma once

#include "core/fail.h"
#include "cuda/experts/consumer.cuh"
#include "cuda/experts/producer.cuh"

namespace mxfour::cuda {

template <Kernel kKernel, class Epilogue>
__global__ void __launch_bounds__(shape_of(kKernel).threads(), shape_of(kKernel).residents)
    product_kernel(const __grid_constant__ ProductParameters<Epilogue> p) {
  constexpr KernelShape kShape = shape_of(kKernel);
  constexpr int kConsumerWarps = kShape.consumers() / 32;
  static_assert(sizeof(Shared<kShape.octets>) <= kShape.fixed_bytes());

  constexpr int kPool = 65536 / kShape.threads() / 8 * 8 * kShape.threads();
  constexpr int kProducerRegisters = 32;
  constexpr int kConsumerRegisters =
      (kPool - 128 * kProducerRegisters) / kShape.consumers() / 8 * 8;

  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<Shared<kShape.octets>*>(memory);
  const Ring ring(ptx::shared_address(&shared.barriers), ptx::shared_address(&shared + 1), p.stages,
                  kShape.stage_bytes);
  ring.init<typename Producer<kKernel, Epilogue>::Copier>(threadIdx.x < 32, kConsumerWarps);

  const int warp = ptx::uniform(threadIdx.x / 32);
  if (warp >= kConsumerWarps) {
    if constexpr (kShape.trades_registers()) ptx::give_up_registers<kProducerRegisters>();
    if (warp == kConsumerWarps) Producer<kKernel, Epilogue>{p, shared.items, ring}.produce();
  } else {
    if constexpr (kShape.trades_registers()) ptx::claim_registers<kConsumerRegisters>();
    Consumer<kKernel, Epilogue>{p, shared, ring, warp / 4, warp % 4}.consume();
  }
}

template <Kernel kKernel>
void launch_product(const Stream& stream, const Launch& launch, const Product& product,
                    const Epilogue& epilogue) {
  const auto launch_with = [&]<class E>(const E& e) {
    if constexpr (E::kBackward && shape_of(kKernel).is_for_few()) {
      fail("experts", "the planned kernel has no backward product");
    } else {
      const tiles::Grid grid = tiles::grid_of(product.weights.shape);
      const ProductParameters<E> parameters{
          .product = product,
          .epilogue = e,
          .out_tiles = static_cast<int>(E::kBackward ? grid.columns : grid.rows),
          .chunks = static_cast<int>(E::kBackward ? grid.rows : grid.columns),
          .scaling_offset = tiles::scaling_offset(grid),
          .stages = launch.stages};
      stream.launch(product_kernel<kKernel, E>,
                    {.x = launch.blocks,
                     .threads = shape_of(kKernel).threads(),
                     .shared_bytes = launch.shared_bytes},
                    parameters);
    }
  };
  std::visit(launch_with, epilogue);
}

}  // namespace mxfour::cuda
