#include "io/stored.h"

#include <algorithm>
#include <numeric>

#include "core/fail.h"
#include "io/text.h"

namespace mxfour::io {
namespace {

void check_extent(const Stored& tensor) {
  if (tensor.name.size() > kMaxNameBytes || !is_utf8(tensor.name)) {
    fail(tensor.file->name(), "a tensor's name must be UTF-8, of at most ", kMaxNameBytes,
         " bytes");
  }
  int64_t room = kMaxElements;
  for (const int64_t side : tensor.shape) {
    if (side < 0 || side > room)
      fail(tensor.label(), "has too large a shape, ", to_string(tensor.shape));
    room /= std::max<int64_t>(side, 1);
  }
  if ((tensor.shape.empty() ? 1 : tensor.shape.back()) % tensor.type.block != 0) {
    fail(tensor.label(), "has rows that are not whole ", tensor.type.name, " blocks");
  }
  if (tensor.offset < 0 || tensor.offset > tensor.file->size() - tensor.bytes()) {
    fail(tensor.label(), "lies beyond the end of the file, which may be truncated");
  }
}

}  // namespace

int64_t elements_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

std::string to_string(const Shape& shape) {
  std::string text;
  for (const int64_t side : shape) text += (text.empty() ? "" : ", ") + std::to_string(side);
  return "[" + text + "]";
}

void check_extents(const std::vector<Stored>& tensors) {
  std::vector<const Stored*> filled;
  for (const Stored& tensor : tensors) {
    check_extent(tensor);
    if (tensor.bytes() > 0) filled.push_back(&tensor);
  }
  std::sort(filled.begin(), filled.end(), [](auto* a, auto* b) { return a->offset < b->offset; });
  for (size_t i = 1; i < filled.size(); ++i) {
    if (filled[i]->offset < filled[i - 1]->offset + filled[i - 1]->bytes()) {
      fail(filled[i]->label(), "overlaps ", filled[i - 1]->name);
    }
  }
}

void add_all(Tensors& all, std::vector<Stored> more) {
  for (Stored& tensor : more) {
    if (const auto other = all.find(tensor.name); other != all.end()) {
      fail(tensor.label(), "appears twice; the first is in ", other->second.file->name());
    }
    const std::string name = tensor.name;
    all.emplace(name, std::move(tensor));
  }
}

}  // namespace mxfour::io
