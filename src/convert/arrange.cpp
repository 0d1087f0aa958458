#include "convert/arrange.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "convert/retype.h"

namespace mxfour::convert {
namespace {

/// `count` units of `bytes`; the steps are in units.
void copy_strided(int64_t count, int64_t bytes, const uint8_t* from, int64_t from_step, uint8_t* to,
                  int64_t to_step) {
  const auto copy = [&](auto size) {
    for (int64_t i = 0; i < count; ++i)
      memcpy(to + i * to_step * size, from + i * from_step * size, size);
  };
  switch (bytes) {
    case 2: return copy(std::integral_constant<int64_t, 2>());
    case 4: return copy(std::integral_constant<int64_t, 4>());
    default: return copy(bytes);
  }
}

int64_t& side_of(io::Shape& shape, Axis axis) { return shape.end()[axis == Axis::kRows ? -2 : -1]; }
int64_t& first_of(Window& window, Axis axis) {
  return axis == Axis::kRows ? window.row : window.column;
}
int64_t& count_of(Window& window, Axis axis) {
  return axis == Axis::kRows ? window.rows : window.columns;
}

void unify(std::vector<View>& views) {
  const io::Type type = views[0].type;
  if (std::all_of(views.begin(), views.end(), [&](const View& v) { return v.type == type; }))
    return;
  for (View& view : views) view = converted(view, io::kF32);
}

}  // namespace

View sliced(const View& view, int64_t first, int64_t count) {
  const Axis axis = view.shape.size() == 1 ? Axis::kColumns : Axis::kRows;
  View part = view;
  side_of(part.shape, axis) = count;
  part.read = [view, axis, first, count](Window window, uint8_t* out) {
    if (axis == Axis::kRows) window.row += window.row / count * (view.matrix_rows() - count);
    first_of(window, axis) += first;
    view.read(window, out);
  };
  return part;
}

View every_other(const View& view, Axis axis, int side) {
  View half = view;
  side_of(half.shape, axis) /= 2;
  half.read = [view, axis, side](Window window, uint8_t* out) {
    Window both = window;
    first_of(both, axis) *= 2;
    count_of(both, axis) *= 2;
    const int64_t unit = axis == Axis::kRows ? window.columns : 1;
    const int64_t bytes = view.type.bytes_of(unit);
    copy_strided(window.size() / unit, bytes, &view.fetch(both)[side * bytes], 2, out, 1);
  };
  return half;
}

View interleaved(const View& even, const View& odd, Axis axis) {
  std::vector<View> sides{even, odd};
  unify(sides);
  View both = sides[0];
  side_of(both.shape, axis) *= 2;
  both.read = [sides, axis](Window window, uint8_t* out) {
    const int64_t first = first_of(window, axis);
    const int64_t count = count_of(window, axis);
    const int64_t bytes = sides[0].type.bytes_of(axis == Axis::kRows ? window.columns : 1);
    const int64_t lines = axis == Axis::kRows ? 1 : window.rows;
    for (int64_t at = 0; at < std::min<int64_t>(2, count); ++at) {
      Window half = window;
      first_of(half, axis) = (first + at) / 2;
      const int64_t own = count_of(half, axis) = (count - at + 1) / 2;
      const Buffer<uint8_t> values = sides[(first + at) % 2].fetch(half);
      for (int64_t line = 0; line < lines; ++line) {
        copy_strided(own, bytes, &values[line * own * bytes], 1, out + (line * count + at) * bytes,
                     2);
      }
    }
  };
  return both;
}

View stacked(std::vector<View> parts) {
  unify(parts);
  View stack = parts[0];
  const int64_t each = stack.matrix_rows();
  stack.shape.insert(stack.shape.begin(), std::ssize(parts));
  stack.read = [all = std::make_shared<const std::vector<View>>(std::move(parts)), each](
                   Window window, uint8_t* out) {
    for (int64_t row = window.row; row < window.row + window.rows;) {
      const View& part = (*all)[row / each];
      const Window own{row % each, std::min(each - row % each, window.row + window.rows - row),
                       window.column, window.columns};
      part.read(own, out);
      out += part.type.bytes_of(own.size());
      row += own.rows;
    }
  };
  return stack;
}

std::vector<View> matrices_of(const View& view) {
  const auto stack = std::make_shared<const View>(view);
  std::vector<View> matrices;
  for (int64_t index = 0; index < view.shape[0]; ++index) {
    const auto read = [stack, index](Window window, uint8_t* out) {
      window.row += index * stack->matrix_rows();
      stack->read(window, out);
    };
    matrices.push_back({view.label, {view.matrix_rows(), view.columns()}, view.type, read});
  }
  return matrices;
}

View joined(const View& first, const View& second) {
  const std::array halves{matrices_of(first), matrices_of(second)};
  std::vector<View> parts;
  parts.reserve(2 * first.shape[0]);
  for (int64_t i = 0; i < 2 * first.shape[0]; ++i) parts.push_back(halves.at(i % 2)[i / 2]);
  View both = stacked(std::move(parts));
  both.shape = {first.shape[0], 2 * first.matrix_rows(), first.columns()};
  return both;
}

View halves_alternating(const View& view, int64_t length) {
  const Axis axis = view.shape.size() == 1 ? Axis::kColumns : Axis::kRows;
  View other = view;
  other.read = [view, axis, length](Window window, uint8_t* out) {
    const int64_t first = first_of(window, axis);
    const int64_t end = first + count_of(window, axis);
    const int64_t bytes = view.type.bytes_of(axis == Axis::kRows ? window.columns : 1);
    for (int64_t run = first / length * length; run < end; run += length) {
      first_of(window, axis) = run;
      count_of(window, axis) = length;
      const Buffer<uint8_t> values = view.fetch(window);
      for (int64_t i = std::max<int64_t>(first - run, 0); i < std::min(length, end - run); ++i)
        out = std::copy_n(&values[(i % 2 * length / 2 + i / 2) * bytes], bytes, out);
    }
  };
  return other;
}

View transposed(const View& view) {
  View other = view;
  std::swap(side_of(other.shape, Axis::kRows), side_of(other.shape, Axis::kColumns));
  other.read = [view](Window window, uint8_t* out) {
    constexpr int64_t kTile = 64;  // of the source's rows, whose cache lines serve several of ours
    const int64_t matrix = window.row / view.columns();
    const int64_t bytes = view.type.bytes;
    for (int64_t column = 0; column < window.columns; column += kTile) {
      const Window tile{matrix * view.matrix_rows() + window.column + column,
                        std::min(kTile, window.columns - column), window.row % view.columns(),
                        window.rows};
      const Buffer<uint8_t> values = view.fetch(tile);
      for (int64_t row = 0; row < window.rows; ++row) {
        copy_strided(tile.rows, bytes, &values[row * bytes], window.rows,
                     out + (row * window.columns + column) * bytes, 1);
      }
    }
  };
  return other;
}

}  // namespace mxfour::convert
