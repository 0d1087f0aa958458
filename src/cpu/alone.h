#pragma once

namespace mxfour::cpu {

/// One thread as the team of lanes that code shared with the GPU expects.
struct Alone {
  static constexpr int kLanes = 1;
  int lane = 0;

  static void sync() {}
  static auto max(auto value) { return value; }
  static float sum(float value) { return value; }
  static float exchange(float value, int /*distance*/) { return value; }
};

}  // namespace mxfour::cpu
