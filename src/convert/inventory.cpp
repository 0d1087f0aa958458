#include "convert/inventory.h"

#include "convert/arrange.h"
#include "convert/retype.h"
#include "core/fail.h"

namespace mxfour::convert {
namespace {

void check_shape(const std::string& label, const io::Shape& found, const io::Shape& implied) {
  if (found == implied) return;
  fail(label, "has shape ", io::to_string(found), ", and the config implies ",
       io::to_string(implied));
}

std::string owner_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

}  // namespace

std::string numbered(std::string pattern, int64_t number) {
  return pattern.replace(pattern.rfind('#'), 1, std::to_string(number));
}

const io::Stored& Inventory::take(const std::string& name) {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) fail(where_, name, " is missing");
  return **used_.insert(&found->second).first;
}

const io::Stored& Inventory::take(const std::string& name, const io::Shape& shape) {
  const io::Stored& tensor = take(name);
  check_shape(tensor.label(), tensor.shape, shape);
  return tensor;
}

const io::Stored& Inventory::take_scales(const std::string& name) {
  for (const std::string& scales : {name + "_scale_inv", name + "_scale"}) {
    if (has(scales)) return take(scales);
  }
  if (name.ends_with(".weight") && has(owner_of(name) + "scale"))
    return take(owner_of(name) + "scale");
  fail(take(name).label(), "is ", take(name).type.name, ", and its scales are missing");
}

View Inventory::find_values(const std::string& name, const io::Shape& shape) {
  for (const char* joint : {"_", "."}) {
    const std::string codes = name + joint + "blocks";
    const std::string scales = name + joint + "scales";
    if (!has(name) && (has(codes) || has(scales))) return packed_view(take(codes), take(scales));
  }
  if (!has(name) && has(name + "_packed"))
    return packed_view(take(name + "_packed"), take(name + "_scale"));
  if (!has(name)) fail(where_, name, " is missing; expected shape ", io::to_string(shape));
  const io::Stored& tensor = take(name);
  if (tensor.type == io::kI8 || tensor.type == io::kU8)
    return packed_view(tensor, take_scales(name));
  if (tensor.type == io::kE4m3 || tensor.type == io::kE5m2) {
    met_fp8_ = true;
    // These say how to round a layer's input, which decoded weights have no need of.
    for (const std::string& input : {owner_of(name) + "input_scale", name + "_input_scale"}) {
      if (has(input)) take(input);
    }
    return fp8_view(tensor, take_scales(name), fp8_block_);
  }
  if (!can_decode(tensor.type) || tensor.type == io::kE8m0)
    fail(tensor.label(), "must be F32, F16, BF16, FP8, MXFP4 or one of ggml's Q types, got ",
         tensor.type.name);
  return stored_view(tensor);
}

View Inventory::values(const std::string& name, const io::Shape& shape) {
  View view = find_values(name, shape);
  check_shape(view.label, view.shape, shape);
  return view;
}

View Inventory::stack(const std::string& names, const io::Shape& shape) {
  const io::Shape each(shape.begin() + 1, shape.end());
  std::vector<View> parts;
  parts.reserve(shape[0]);
  for (int64_t index = 0; index < shape[0]; ++index)
    parts.push_back(values(numbered(names, index), each));
  return stacked(std::move(parts));
}

std::vector<io::Stored> Inventory::take_all(const std::string& prefix) {
  std::vector<io::Stored> found;
  for (auto at = tensors_.lower_bound(prefix);
       at != tensors_.end() && at->first.starts_with(prefix); ++at) {
    if (used_.insert(&at->second).second) found.push_back(at->second);
  }
  return found;
}

void Inventory::check_used(std::string_view complaint) const {
  for (const auto& entry : tensors_) {
    if (!used_.contains(&entry.second)) fail(entry.second.label(), complaint);
  }
}

}  // namespace mxfour::convert
