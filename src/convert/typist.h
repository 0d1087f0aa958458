// Each tensor's type, and the warnings that go with them.
#pragma once

#include "convert/adapter.h"
#include "convert/options.h"

namespace mxfour::convert {

class Typist {
 public:
  /// Unless a type is asked for, weights that `updates` change get one that keeps the change.
  Typist(const Model& model, const Adapter* updates, const Options& options, Target target);

  [[nodiscard]] const io::Type& dense() const { return dense_; }

  io::Type choose(const Tensor& tensor);
  void warn(const Reporter& reporter) const;

 private:
  [[nodiscard]] io::Type usual(const Model& model) const;
  [[nodiscard]] io::Type in_gguf(const Tensor& tensor) const;
  [[nodiscard]] io::Type in_folder(const Tensor& tensor) const;

  Target target_;
  bool is_from_gguf_;
  bool is_llamas_kin_;
  bool unpacks_ = false;  // experts that get no update
  std::optional<io::Type> asked_;
  io::Type dense_;
  const Adapter* updates_;
  std::optional<io::Type> experts_;
  std::optional<io::Type> updated_;  // dense weights
  std::set<std::string> notes_;
};

}  // namespace mxfour::convert
