#include "convert/pieces.h"

#include <algorithm>
#include <mutex>
#include <thread>

namespace mxfour::convert {

void for_each_piece(std::span<const View> views, const Reporter& reporter,
                    const std::function<void(size_t, Piece, Scratches&)>& visit) {
  constexpr unsigned kMaxThreads = 8;  // which bounds the memory
  double total = 0;
  for (const View& view : views) total += view.pieces() > 0 ? io::elements_of(view.shape) : 0;

  std::mutex mutex;
  size_t index = 0;
  int64_t next = 0;  // piece of that view
  double begun = 0;
  std::exception_ptr failure;
  const auto work = [&] {
    Scratches scratches;
    try {
      for (std::unique_lock lock(mutex); !failure; lock.lock()) {
        for (; index < views.size() && next == views[index].pieces(); next = 0) ++index;
        if (index == views.size()) return;
        const size_t own = index;
        const Piece piece = views[own].piece(next++);
        reporter.progress((begun += piece.rows * views[own].columns()) / total);
        lock.unlock();
        visit(own, piece, scratches);
      }
    } catch (...) {
      const std::lock_guard lock(mutex);
      if (!failure) failure = std::current_exception();
    }
  };
  {
    // More threads than cores, so that some compute while others wait for the disk.
    std::vector<std::jthread> threads(
        std::clamp(2 * std::thread::hardware_concurrency(), 1U, kMaxThreads));
    for (std::jthread& thread : threads) thread = std::jthread(work);
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace mxfour::convert
