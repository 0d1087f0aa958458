#pragma once

#include <map>
#include <sstream>

#include "objects.h"

namespace mxfour::binding {

/// Tensors under the names of their fields, which `names` lists with spaces between them.
class Named {
 public:
  Named(const std::string& names, const std::vector<TorchTensor>& tensors) {
    std::istringstream words(names);
    for (const TorchTensor& tensor : tensors) {
      std::string name;
      words >> name;
      all_[name] = view(name, tensor);
    }
  }

  [[nodiscard]] std::optional<Tensor> maybe(const std::string& name) const {
    return all_.contains(name) ? std::optional(all_.at(name)) : std::nullopt;
  }

  Tensor operator[](const std::string& name) const { return all_.at(name); }

  [[nodiscard]] Linear linear(const std::string& name) const {
    Linear found{all_.at(name), maybe(name + ".bias"), maybe(name + ".scales")};
    const auto has_side = [&](int axis) {
      return found.scales && found.scales->shape[axis] == (found.weight.shape[axis] + 127) / 128;
    };
    if (found.scales)
      found.block = has_side(found.weight.rank - 2) && has_side(found.weight.rank - 1) ? 128 : 32;
    return found;
  }

  [[nodiscard]] Connection connection(const std::string& name) const {
    return {all_.at(name + ".fn"), all_.at(name + ".scale"), all_.at(name + ".base")};
  }

  [[nodiscard]] Compressor compressor(const std::string& name) const {
    return {all_.at(name), all_.at(name + ".gain")};
  }

  template <class T>
  [[nodiscard]] std::optional<T> maybe(T (Named::*make)(const std::string&) const,
                                       const std::string& name) const {
    return all_.contains(name) ? std::optional((this->*make)(name)) : std::nullopt;
  }

  [[nodiscard]] ModelWeights model(int64_t layers) const {
    ModelWeights weights{all_.at("embedding"), *find<std::vector<LayerWeights>>(layers),
                         all_.at("gain"), all_.at("head")};
    if (maybe("last.fn")) weights.connection = connection("last");
    return weights;
  }

 private:
  std::map<std::string, Tensor> all_;
};

}  // namespace mxfour::binding
