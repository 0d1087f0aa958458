// The two kinds of layer, which have the same members.
#pragma once

#include "model/layer.h"
#include "model/v4_layer.h"

namespace mxfour::model {

template <class Visit>
void with_layer(const Place& place, const Visit& visit) {
  place.model.architecture().v4 ? visit(V4Layer(place)) : visit(Layer(place));
}

}  // namespace mxfour::model
