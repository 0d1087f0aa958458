// Objects that Python holds by a number, until it releases them.
#pragma once

#include <any>
#include <memory>

#include "convert.h"
#include "mxfour/model.h"

namespace mxfour::binding {

/// Python counts a LayerAdapter's: its dense sites, and then the experts' two.
constexpr int kAdapterFields = kSites + 2;

int64_t keep_object(std::any object);
std::any find_object(int64_t number);

template <class T>
int64_t keep(std::shared_ptr<T> object) {
  return keep_object(std::move(object));
}

/// Null for number 0.
template <class T>
std::shared_ptr<T> find(int64_t number) {
  return number == 0 ? nullptr : std::any_cast<std::shared_ptr<T>>(find_object(number));
}

/// Calls Python's mxfour::run_experts.
void run_experts_in_python(int layer, const Adapter* adapter, const Tensor& x,
                           const Routing& routing, const Tensor& out);

/// Calls Python's mxfour::differentiate_experts.
void differentiate_experts_in_python(const Tensor& x, const Routing& routing,
                                     const Tensor& grad_out, const Tensor& grad_x,
                                     const Tensor& grad_weights);

}  // namespace mxfour::binding
