// The one matrix product: every run of a panel times its expert's weights, then an epilogue.
#pragma once

#include <variant>

#include "cuda/experts/lora.h"

namespace mxfour::cuda {

/// Lets the down product start on a run as soon as its activations are there, so that its blocks
/// take over each SM that the gate and up product leaves.
struct Relay {
  int* finished = nullptr;  // items of each run, from zero; null if it waits for the whole kernel
  int due = 0;
};

struct Product {
  Matrices weights;
  Panel in;
  Schedule schedule;
  int* queue;  // starts at zero
  Panel low;   // low . factor joins the sums
  Factor factor;
  Relay relay{};
};

/// Bias, activation and quantisation, into the down projection's panel.
struct GateUp {
  static constexpr bool kBackward = false;

  Recipe recipe;
  float limit;
  const float* bias;  // [experts, 2 * intermediate], or null
  int intermediate;
  Panel out;
  Panel saved;  // gate and up in the order of the accumulators; null if not wanted
};

/// From the activation's gradient to those of gate and up, into the panel of the last product.
struct GateUpGradient {
  static constexpr bool kBackward = true;

  Recipe recipe;
  float limit;
  bool weighted;
  Panel saved;
  Panel out;
  float* partials;  // activation . gradient by strips of 16: [octets][strips][8]; or null
};

/// Each row, plus a bias, to its slot's row of a matrix.
template <bool kTransposed>
struct Scatter {
  static constexpr bool kBackward = kTransposed;

  const float* bias;  // [experts, columns], or null
  bool round_before_bias;
  int columns;
  Rows<Bf16> out;        // or null
  Rows<float> wide_out;  // where `out` is null
};

using Epilogue = std::variant<GateUp, GateUpGradient, Scatter<false>, Scatter<true>>;

using Launcher = void(const Stream&, const Launch&, const Product&, const Epilogue&);

/// Defined in product.cuh, and compiled for each kernel in the file that names its architecture.
template <Kernel kKernel>
void launch_product(const Stream& stream, const Launch& launch, const Product& product,
                    const Epilogue& epilogue);

}  // namespace mxfour::cuda
