#pragma once

#include <atomic>
#include <cstdint>

#include "mxfour/context.h"

namespace mxfour {

/// Calls task(i) for each i below `count`, on whichever thread is free. Tasks must not throw.
template <class Task>
void parallel_for(const Threads& threads, int64_t count, const Task& task) {
  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    for (int64_t i = next++; i < count; i = next++) task(i);
  };
  if (threads.run && count > 1) {
    threads.run(work);
  } else {
    work();
  }
}

}  // namespace mxfour
