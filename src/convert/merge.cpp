#include "convert/merge.h"

#include <algorithm>
#include <cmath>

#include "convert/retype.h"
#include "core/fail.h"

namespace mxfour::convert {
namespace {

/// One row of scale B A, from that row of B.
void multiply(const float* b, const float* a, int64_t rank, float scale,
              std::vector<float>& update) {
  std::fill(update.begin(), update.end(), 0);
  for (int64_t r = 0; r < rank; ++r, a += update.size()) {
    const float factor = scale * b[r];
    for (size_t i = 0; i < update.size(); ++i) update[i] += factor * a[i];
  }
}

void count_row(const float* before, const float* update, const float* after, int64_t count,
               Tally& tally) {
  for (int64_t i = 0; i < count; ++i) {
    const double meant = update[i];
    const double made = double{after[i]} - before[i];
    tally.update += meant * meant;
    tally.overlap += made * meant;
    tally.change += made * made;
    tally.weights += double{before[i]} * before[i];
  }
}

Tally merge_window(const View& base, const Lora& lora, float alpha, const io::Type& type,
                   Window window, uint8_t* out) {
  const int64_t rank = lora.b.columns();
  const int64_t count = window.columns;
  const int64_t matrix = window.row / base.matrix_rows();
  const Buffer<float> weights = decode(base, window);
  const Buffer<float> a = decode(lora.a, {matrix * rank, rank, window.column, count});
  const Buffer<float> b = decode(lora.b, {window.row, window.rows, 0, rank});
  std::vector<float> update(count);
  std::vector<float> sum(count);
  Tally tally;
  for (int64_t row = 0; row < window.rows; ++row, out += type.bytes_of(count)) {
    const float* before = &weights[row * count];
    multiply(&b[row * rank], a.get(), rank, alpha / rank, update);
    if (!are_finite(update.data(), count)) fail(lora.b.label, "gives an update that overflows F32");
    for (int64_t i = 0; i < count; ++i) sum[i] = before[i] + update[i];
    narrow(base.label, type, sum.data(), count, out);
    widen(base.label, type, out, count, sum.data());
    count_row(before, update.data(), sum.data(), count, tally);
  }
  return tally;
}

}  // namespace

double Tally::noise() const {
  return std::sqrt(std::max(0.0, change - overlap * survived()) / update);
}

double Tally::size() const { return std::sqrt(update / weights); }

Tally& Tally::operator+=(const Tally& other) {
  update += other.update;
  overlap += other.overlap;
  change += other.change;
  weights += other.weights;
  return *this;
}

Tally try_merge(const View& base, const Lora& lora, float alpha, const io::Type& type) {
  constexpr int64_t kRows = 64;
  const int64_t rows = io::elements_of(base.shape) / base.columns();
  std::vector<uint8_t> out(type.bytes_of(base.columns()));
  Tally tally;
  for (int64_t i = 0; i < kRows; ++i)
    tally +=
        merge_window(base, lora, alpha, type, {i * rows / kRows, 1, 0, base.columns()}, out.data());
  return tally;
}

View merged(const Tensor& tensor, const Lora& lora, float alpha, const io::Type& type,
            Survival& survival) {
  View view = converted(tensor.view, type);  // which checks that the type fits
  const std::string group =
      (tensor.spec.role == Role::kExperts ? "experts in " : "dense weights in ") +
      std::string(type.name);
  view.read = [=, base = tensor.view, &survival](Window window, uint8_t* out) {
    const Tally own = merge_window(base, lora, alpha, type, window, out);
    const std::lock_guard lock(survival.mutex);
    survival.groups[group] += own;
  };
  return view;
}

}  // namespace mxfour::convert
