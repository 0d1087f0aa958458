#include "convert/pieces.h"

#include <algorithm>
#include <mutex>
#include <thread>

#include "core/fail.h"

namespace mxfour::convert {
namespace {

constexpr int64_t kPieceValues = int64_t{1} << 21;  // and so the longest row
constexpr unsigned kMaxThreads = 8;                 // which bounds the memory

int64_t rows_of(const View& view) {
  const int64_t elements = io::elements_of(view.shape);
  if (elements == 0) return 0;
  if (view.columns() > kPieceValues)
    fail(view.label, "has rows beyond the limit of ", kPieceValues, " values");
  return elements / view.columns();
}

Window piece_at(const View& view, int64_t row) {
  const int64_t left = view.matrix_rows() - row % view.matrix_rows();
  return {row, std::min(left, kPieceValues / view.columns()), 0, view.columns()};
}

}  // namespace

void for_each_piece(std::span<const View> views, const Reporter& reporter,
                    const std::function<void(size_t, Window)>& visit) {
  double total = 0;
  for (const View& view : views) total += rows_of(view) * view.columns();

  std::mutex mutex;
  size_t index = 0;
  int64_t row = 0;  // of that view
  double begun = 0;
  std::exception_ptr failure;
  const auto work = [&] {
    try {
      for (std::unique_lock lock(mutex); !failure; lock.lock()) {
        for (; index < views.size() && row == rows_of(views[index]); row = 0) ++index;
        if (index == views.size()) return;
        const size_t own = index;
        const Window piece = piece_at(views[own], row);
        row += piece.rows;
        reporter.progress((begun += piece.size()) / total);
        lock.unlock();
        visit(own, piece);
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
