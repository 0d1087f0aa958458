// From shapes and a card to launch choices. Pure functions, so they are tested without a GPU.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cuda/plan/kernels.h"

namespace mxfour::cuda {

struct Card {
  int multiprocessors;
  int shared_bytes;  // the most that one thread block may have
  bool sm90;         // use Hopper's instructions
};

struct Launch {
  Kernel kernel;
  int blocks;
  int stages;
  int shared_bytes;
};

/// What the host knows of the routing.
struct Load {
  int tokens;
  int slots;
  int experts;
  bool spans_128;  // whether activations are quantised 128 at a time
};

constexpr int kMaxDirectTopK = 8;

/// Whether a forward pass that keeps nothing is faster without a schedule (experts/direct.h).
bool goes_directly(const Load& load, const MatrixShape& down);

/// The most octets that a schedule can have, each expert's rows being padded to a whole one.
int64_t max_octets(int64_t slots, int experts);

/// The longest run that the schedule may make. Every product planned for this load can take it.
int run_octets(const Card& card, const Load& load);

struct ProductShape {
  MatrixShape matrix;
  bool backward;
};

/// One for each slab of output tiles.
int items_of_run(const Card& card, const Load& load, const ProductShape& product);

/// The most work items that any routing can make.
int64_t max_items(const Card& card, const Load& load, const ProductShape& product);

Launch plan_product(const Card& card, const Load& load, const ProductShape& product);

}  // namespace mxfour::cuda
