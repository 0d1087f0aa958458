#include "convert/factors.h"

#include <deque>
#include <mutex>

#include "convert/retype.h"
#include "core/fail.h"

namespace mxfour::convert {

class Factors::Cache {
 public:
  std::shared_ptr<const float[]> load(const View& source) {
    constexpr size_t kKept = 4;  // two pairs, since threads work on two tensors where they meet
    const std::lock_guard lock(mutex_);
    for (const auto& [label, values] : kept_) {
      if (label == source.label) return values;
    }
    if (kept_.size() == kKept) kept_.pop_front();
    const Window whole{0, source.matrix_rows(), 0, source.columns()};
    Buffer<float> values = decode(source, whole);
    if (!are_finite(values.get(), whole.size()))
      fail(source.label, "holds a value that is not finite");
    return kept_.emplace_back(source.label, std::move(values)).second;
  }

 private:
  std::mutex mutex_;
  std::deque<std::pair<std::string, std::shared_ptr<const float[]>>> kept_;
};

Factors::Factors() : cache_(std::make_shared<Cache>()) {}

View Factors::view(const View& source, const io::Shape& shape, std::array<int64_t, 3> steps,
                   int64_t first, float scale) const {
  const auto read = [=, cache = cache_, rows = shape.end()[-2]](Window window, uint8_t* bytes) {
    const std::shared_ptr<const float[]> values = cache->load(source);
    auto* out = reinterpret_cast<float*>(bytes);
    for (int64_t row = window.row; row < window.row + window.rows; ++row) {
      const float* line = &values[first + row / rows * steps[0] + row % rows * steps[1]];
      for (int64_t column = window.column; column < window.column + window.columns; ++column)
        *out++ = scale * line[column * steps[2]];
    }
  };
  return {source.label, shape, io::kF32, read};
}

View zeros(const std::string& label, const io::Shape& shape) {
  return {label, shape, io::kF32, [](Window window, uint8_t* out) {
            std::fill_n(out, io::kF32.bytes_of(window.size()), 0);
          }};
}

View padded(const View& view, const io::Shape& shape) {
  if (view.shape == shape) return view;
  const auto read = [view, fill = zeros(view.label, shape).read](Window window, uint8_t* out) {
    fill(window, out);
    const int64_t columns = std::min(window.columns, view.columns() - window.column);
    for (int64_t row = 0; columns > 0 && row < std::min(window.rows, view.shape[0] - window.row);
         ++row)
      view.read({window.row + row, 1, window.column, columns},
                out + io::kF32.bytes_of(row * window.columns));
  };
  return {view.label, shape, io::kF32, read};
}

}  // namespace mxfour::convert
