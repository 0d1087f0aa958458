#include "convert/typist.h"

#include <algorithm>
#include <atomic>

#include "convert/merge.h"
#include "convert/retype.h"
#include "core/fail.h"
#include "format/bits.h"

namespace mxfour::convert {
namespace {

bool is_exact_in_bf16(const View& view) {
  std::atomic<bool> is_exact = true;
  for_each_piece({&view, 1}, {}, [&](size_t, Window piece) {
    const Buffer<float> values = decode(view, piece);
    if (std::any_of(&values[0], &values[piece.size()], [](float v) { return to_bits(v) << 16; }))
      is_exact = false;
  });
  return is_exact;
}

/// The narrowest type that keeps the updates of the experts, or else of the others. None if there
/// are none. A GGUF can have F16's three further bits for nothing; a folder is read as one type.
std::optional<io::Type> keeping(const Model& model, const Adapter& updates, bool experts,
                                Target target) {
  constexpr double kNearlyAll = 0.98;
  const auto tally_in = [&](const io::Type& type) {
    std::optional<Tally> all;
    for (const Tensor& tensor : model.tensors) {
      const auto found = updates.loras.find(tensor.spec.name);
      if (found == updates.loras.end() || experts != (tensor.spec.role == Role::kExperts)) continue;
      all = all.value_or(Tally{}) += try_merge(tensor.view, found->second, updates.alpha, type);
    }
    return all;
  };
  const std::optional<Tally> all = tally_in(io::kBf16);
  if (!all) return std::nullopt;
  if (target == Target::kGguf && all->survived() < kNearlyAll) {
    const Tally finer = tally_in(io::kF16).value_or(*all);
    if (finer.is_kept() && finer.survived() > all->survived()) return io::kF16;
  }
  return all->is_kept() ? io::kBf16 : io::kF32;
}

}  // namespace

Typist::Typist(const Model& model, const Adapter* updates, const Options& options, Target target)
    : target_(target),
      is_from_gguf_(model.keys),
      is_llamas_kin_(model.family->is_llamas_kin),
      asked_(options.type),
      dense_(usual(model)),
      updates_(updates) {
  if (target == Target::kFolder && asked_ == io::kQ8)
    fail("--outtype", "a folder cannot hold q8_0; it can hold bf16, f16 and f32");
  if (options.experts != ExpertStorage::kAsFound) {
    experts_ = options.experts == ExpertStorage::kPacked ? io::kMxfp4 : io::kBf16;
  } else if (updates != nullptr) {
    experts_ = keeping(model, *updates, true, target);
    if (experts_ && asked_ == io::kF32) experts_ = asked_;
    // BF16 holds packed values exactly, and transformers reads it without further packages.
    unpacks_ = target == Target::kFolder && is_llamas_kin_;
  }
  if (updates != nullptr && !asked_) updated_ = keeping(model, *updates, false, target);
}

io::Type Typist::choose(const Tensor& tensor) {
  const io::Type& own = tensor.view.type;
  const bool is_experts = tensor.spec.role == Role::kExperts;
  if (is_experts && (experts_ || (own == io::kMxfp4 && !unpacks_))) return experts_.value_or(own);
  io::Type type = target_ == Target::kGguf ? in_gguf(tensor) : in_folder(tensor);
  if (updates_ != nullptr && !asked_ && type != io::kF32) {
    if (updates_->loras.contains(tensor.spec.name)) return updated_.value_or(type);
    if (const auto saved = updates_->wholes.find(tensor.spec.name); saved != updates_->wholes.end())
      return is_exact_in_bf16(saved->second) ? io::kBf16 : io::kF32;
  }
  if (tensor.view.columns() % type.block != 0) {
    notes_.insert(tensor.spec.name + " becomes F16, since its rows are not whole Q8_0 blocks");
    type = io::kF16;
  }
  if (is_experts && !is_llamas_kin_) {
    notes_.insert("the experts are not MXFP4 and become " + std::string(type.name) +
                  "; --experts mxfp4 packs them");
  }
  if (tensor.was_fp8 && type == io::kQ8)
    notes_.insert("FP8 to Q8_0 is lossy; without --outtype, every value is kept");
  if (own.block > 1 && own != io::kMxfp4 && type.bytes == 2)
    notes_.insert(std::string(own.name) +
                  " weights are rounded to 16 bits; --outtype f32 keeps every value");
  return type;
}

void Typist::warn(const Reporter& reporter) const {
  for (const std::string& note : notes_) reporter.warn(note);
}

io::Type Typist::usual(const Model& model) const {
  if (asked_ || target_ == Target::kFolder || model.tensors.empty())
    return asked_.value_or(io::kBf16);
  const Tensor& first = model.tensors[0];
  if (first.spec.role == Role::kKept) return io::kBf16;
  const io::Type& type = first.view.type;
  return type == io::kBf16 || (model.keys && type != io::kMxfp4) ? type : io::kF16;
}

io::Type Typist::in_gguf(const Tensor& tensor) const {
  if (tensor.spec.role == Role::kExact) return io::kF32;
  if (tensor.was_fp8)
    return asked_ || is_exact_in_bf16(tensor.view) ? asked_.value_or(io::kBf16) : io::kF32;
  return tensor.spec.role == Role::kKept || (is_from_gguf_ && !asked_) ? tensor.view.type : dense_;
}

io::Type Typist::in_folder(const Tensor& tensor) const {
  const io::Type& own = tensor.view.type;
  if (own == io::kI32) return own;
  if (tensor.was_fp8 || own.block > 1) return dense_;
  if (tensor.spec.role != Role::kExact) return asked_.value_or(own);
  if (asked_ == io::kF32) return io::kF32;
  return own == io::kF32 && is_exact_in_bf16(tensor.view) ? io::kBf16 : own;  // as published
}

}  // namespace mxfour::convert
