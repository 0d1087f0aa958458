#include "convert/examine.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "core/fail.h"
#include "io/safetensors.h"

namespace mxfour::convert {
namespace {

bool is_gguf(const io::Path& path) {
  if (is_directory(path)) return false;
  const io::InputFile file(path);
  return path.extension() == ".gguf" || (file.size() >= 4 && file.read(0, 4) == "GGUF");
}

std::vector<View> views_of(const io::Tensors& tensors) {
  constexpr std::string_view kCodes = "_blocks";
  constexpr std::string_view kScales = "_scales";
  std::vector<View> views;
  for (const auto& [name, tensor] : tensors) {
    const std::string stem = name.substr(0, name.size() - std::min(name.size(), kCodes.size()));
    const auto scales = tensors.find(stem + kScales.data());
    if (name.ends_with(kCodes) && scales != tensors.end()) {
      views.push_back(View::packed(stem, tensor, scales->second));
    } else if (!name.ends_with(kScales) || !tensors.contains(stem + kCodes.data())) {
      views.push_back(View::of(tensor));
    }
  }
  return views;
}

struct Gap {
  int64_t unequal = 0;
  double largest = 0;
  double squares = 0;    // of the differences
  double reference = 0;  // the first tensor's squares

  void add(const Gap& other) {
    unequal += other.unequal;
    largest = std::max(largest, other.largest);
    squares += other.squares;
    reference += other.reference;
  }
};

Gap gap_of(const View& a, const View& b, Piece piece, Scratches& scratch) {
  const int64_t count = piece.rows * a.columns();
  if (!a.can_decode()) {  // then both have this type
    a.encode(piece, a.type(), scratch[0]);
    b.encode(piece, a.type(), scratch[1]);
    const bool same =
        std::equal(scratch[0].blocks.data(), scratch[0].blocks.data() + a.type().bytes_of(count),
                   scratch[1].blocks.data());
    return {.unequal = same ? 0 : 1};
  }
  a.decode(piece, scratch[0]);
  b.decode(piece, scratch[1]);
  Gap gap;
  for (int64_t i = 0; i < count; ++i) {
    const double x = scratch[0].values[i];
    const double y = scratch[1].values[i];
    gap.reference += x * x;
    if (x == y || (std::isnan(x) && std::isnan(y))) continue;
    gap.add({1, std::isnan(x - y) ? INFINITY : std::abs(x - y), (x - y) * (x - y), 0});
  }
  return gap;
}

std::string describe(const View& view, const Gap& gap) {
  if (!view.can_decode())
    return view.name + ": the " + std::string(view.type().name) + " bytes differ";
  std::ostringstream text;
  text.precision(3);
  text << view.name << ": " << gap.unequal << " of " << io::elements_of(view.shape)
       << " values differ, by at most " << gap.largest << "; relative L2 "
       << std::sqrt(gap.squares / gap.reference);
  return text.str();
}

}  // namespace

Contents open_contents(const io::Path& path) {
  if (!is_gguf(path)) return {false, {}, views_of(io::read_safetensors(path))};
  io::gguf::File file = io::gguf::read(path);
  return {true, std::move(file.keys), views_of(file.tensors)};
}

std::vector<std::string> find_problems(const Contents& contents, const Reporter& reporter) {
  std::mutex mutex;
  std::map<size_t, std::string> found;
  for_each_piece(contents.views, reporter, [&](size_t index, Piece piece, Scratches& scratch) {
    const View& view = contents.views[index];
    if (!view.can_decode()) return;
    try {
      view.decode(piece, scratch[0]);
      const float* values = scratch[0].values.data();
      if (!std::all_of(values, values + piece.rows * view.columns(),
                       [](float v) { return std::isfinite(v); })) {
        fail(view.data.label(), "holds a value that is not finite");
      }
    } catch (const Error& error) {
      const std::lock_guard lock(mutex);
      found.try_emplace(index, error.what());
    }
  });
  std::vector<std::string> problems;
  problems.reserve(found.size());
  for (auto& entry : found) problems.push_back(std::move(entry.second));
  return problems;
}

Comparison compare(const io::Path& first, const io::Path& second, const Reporter& reporter) {
  // Models take GGUF's names and axes, unless the other side could not follow.
  const auto has_common_form = [](const io::Path& path) {
    return is_gguf(path) || is_known_model(path);
  };
  const bool translate = has_common_form(first) && has_common_form(second);
  const auto open = [&](const io::Path& path) {
    return translate && !is_gguf(path) ? read_model(path, true, {}).views
                                       : open_contents(path).views;
  };
  std::map<std::string, View> others;
  for (const View& view : open(second)) others.emplace(view.name, view);

  std::vector<View> left;
  std::vector<View> right;
  std::vector<std::string> differences;
  for (const View& view : open(first)) {
    const auto node = others.extract(view.name);
    if (node.empty()) {
      differences.push_back(view.name + ": only in " + first.native());
    } else if (const View& other = node.mapped(); other.shape != view.shape) {
      differences.push_back(view.name + ": shapes " + io::to_string(view.shape) + " and " +
                            io::to_string(other.shape));
    } else if (view.type() != other.type() && !(view.can_decode() && other.can_decode())) {
      differences.push_back(view.name + ": types " + std::string(view.type().name) + " and " +
                            std::string(other.type().name) + " cannot be compared");
    } else {
      left.push_back(view);
      right.push_back(other);
    }
  }
  for (const auto& other : others)
    differences.push_back(other.first + ": only in " + second.native());

  std::mutex mutex;
  std::vector<Gap> gaps(left.size());
  for_each_piece(left, reporter, [&](size_t index, Piece piece, Scratches& scratch) {
    const Gap gap = gap_of(left[index], right[index], piece, scratch);
    const std::lock_guard lock(mutex);
    gaps[index].add(gap);
  });
  for (size_t i = 0; i < left.size(); ++i) {
    if (gaps[i].unequal > 0) differences.push_back(describe(left[i], gaps[i]));
  }
  return {std::ssize(left), std::move(differences)};
}

}  // namespace mxfour::convert
