#include "convert/examine.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <mutex>

#include "convert/retype.h"
#include "core/fail.h"
#include "io/safetensors.h"

namespace mxfour::convert {
namespace {

std::vector<Named> views_of(const io::Tensors& tensors) {
  constexpr std::string_view kCodes = "blocks";
  constexpr std::string_view kScales = "scales";
  std::vector<Named> views;
  for (const auto& [name, tensor] : tensors) {
    const std::string stem = name.substr(0, name.size() - std::min(name.size(), kCodes.size()));
    const auto scales = tensors.find(stem + kScales.data());
    if (name.ends_with(kCodes) && scales != tensors.end()) {
      views.push_back({stem.substr(0, stem.size() - 1), packed_view(tensor, scales->second)});
    } else if (!name.ends_with(kScales) || !tensors.contains(stem + kCodes.data())) {
      views.push_back({name, stored_view(tensor)});
    }
  }
  return views;
}

std::vector<Named> views_of(Model model) {
  drop_tied_head(model);
  return gguf_tensors(model);
}

/// Whether it can be seen under GGUF's names and axes.
bool has_common_form(const io::Path& path) {
  if (is_gguf(path)) return true;
  if (!is_known_model(path)) return false;
  if (!read_model(path, false, {}).family->is_llamas_kin) return true;
  try {  // these families come in many other quantisations, which compare as they are stored
    read_model(path, true, {});
  } catch (const Error&) {
    return false;
  }
  return true;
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

Gap gap_of(const View& a, const View& b, Window piece) {
  if (!can_decode(a.type)) {  // then both have this type
    const int order =
        memcmp(a.fetch(piece).get(), b.fetch(piece).get(), a.type.bytes_of(piece.size()));
    return {.unequal = order == 0 ? 0 : 1};
  }
  const Buffer<float> first = decode(a, piece);
  const Buffer<float> second = decode(b, piece);
  Gap gap;
  for (int64_t i = 0; i < piece.size(); ++i) {
    const double x = first[i];
    const double y = second[i];
    gap.reference += x * x;
    if (x == y || (std::isnan(x) && std::isnan(y))) continue;
    gap.add({1, std::isnan(x - y) ? INFINITY : std::abs(x - y), (x - y) * (x - y), 0});
  }
  return gap;
}

std::string describe(const std::string& name, const View& view, const Gap& gap) {
  if (!can_decode(view.type))
    return name + ": the " + std::string(view.type.name) + " bytes differ";
  std::ostringstream text;
  text.precision(3);
  text << name << ": " << gap.unequal << " of " << io::elements_of(view.shape)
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
  std::vector<View> views;
  for (const Named& tensor : contents.tensors) {
    if (can_decode(tensor.view.type)) views.push_back(tensor.view);
  }
  for_each_piece(views, reporter, [&](size_t index, Window piece) {
    try {
      if (!are_finite(decode(views[index], piece).get(), piece.size()))
        fail(views[index].label, "holds a value that is not finite");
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
  const bool translate = has_common_form(first) && has_common_form(second);
  const auto open = [&](const io::Path& path) {
    return translate && !is_gguf(path) ? views_of(read_model(path, true, {}))
                                       : open_contents(path).tensors;
  };
  std::map<std::string, View> others;
  for (auto& [name, view] : open(second)) others.emplace(name, std::move(view));

  std::vector<std::string> names;
  std::vector<View> left;
  std::vector<View> right;
  std::vector<std::string> differences;
  for (const auto& [name, view] : open(first)) {
    const auto node = others.extract(name);
    if (node.empty()) {
      differences.push_back(name + ": only in " + first.native());
    } else if (const View& other = node.mapped(); other.shape != view.shape) {
      differences.push_back(name + ": shapes " + io::to_string(view.shape) + " and " +
                            io::to_string(other.shape));
    } else if (view.type != other.type && !(can_decode(view.type) && can_decode(other.type))) {
      differences.push_back(name + ": types " + std::string(view.type.name) + " and " +
                            std::string(other.type.name) + " cannot be compared");
    } else {
      names.push_back(name);
      left.push_back(view);
      right.push_back(other);
    }
  }
  for (const auto& other : others)
    differences.push_back(other.first + ": only in " + second.native());

  std::mutex mutex;
  std::vector<Gap> gaps(left.size());
  for_each_piece(left, reporter, [&](size_t index, Window piece) {
    const Gap gap = gap_of(left[index], right[index], piece);
    const std::lock_guard lock(mutex);
    gaps[index].add(gap);
  });
  for (size_t i = 0; i < left.size(); ++i) {
    if (gaps[i].unequal > 0) differences.push_back(describe(names[i], left[i], gaps[i]));
  }
  return {std::ssize(left), std::move(differences)};
}

}  // namespace mxfour::convert
