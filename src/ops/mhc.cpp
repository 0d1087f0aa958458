#include "mxfour/mhc.h"

#include "ops/arguments.h"

namespace mxfour {
namespace {

class MhcArguments : public Arguments {
 public:
  MhcArguments(std::string_view op, Device device, int64_t tokens, int64_t count, int64_t hidden,
               DType type)
      : Arguments(op, device),
        streams{static_cast<int>(tokens), static_cast<int>(count), static_cast<int>(hidden),
                type == DType::kFloat32},
        type_(type) {
    at_most("the number of tokens", tokens, kMaxSlots);
    if (count < 1 || count > MhcSite::kMaxStreams || hidden < 1 || count * hidden > kMaxSide) {
      fail(op, "there must be 1 to ", MhcSite::kMaxStreams, " streams, with 1 to ", kMaxSide,
           " values in all, got ", count, " of ", hidden);
    }
  }

  MhcArguments(std::string_view op, const Tensor& x)
      : MhcArguments(op, x.device, x.shape[0], x.shape[1], x.shape[2], x.dtype) {
    expect("x", x, {DType::kBFloat16, DType::kFloat32}, {kAny, kAny, kAny});
  }

  /// These give null for a tensor that is absent.
  [[nodiscard]] float* floats(std::string_view name, const std::optional<Tensor>& tensor,
                              Shape shape) const {
    return tensor ? dense<float>(name, *tensor, {DType::kFloat32}, shape) : nullptr;
  }

  [[nodiscard]] void* values(std::string_view name, const std::optional<Tensor>& tensor,
                             Shape shape) const {
    return tensor ? dense(name, *tensor, {type_}, shape) : nullptr;
  }

  [[nodiscard]] MixProblem mix(const MhcSite& site, const MhcGates& gates) const {
    const auto [tokens, n, hidden, are_f32] = streams;
    const int mixes = gates.post ? n * (n + 2) : n;
    if (gates.post.has_value() != gates.comb.has_value())
      fail("mhc_mix", "post and comb come together or not at all");
    if (site.iterations < 1 || site.iterations > MhcSite::kMaxIterations)
      fail("mhc_mix", "iters must be from 1 to ", MhcSite::kMaxIterations, ", got ",
           site.iterations);
    if (!(site.norm_eps >= 0) || !(site.eps >= 0))
      fail("mhc_mix", "eps and norm_eps must be at least 0");
    return {
        .streams = streams,
        .settings = {floats("scale", site.scale, {gates.post ? 3 : 1}),
                     floats("base", site.base, {mixes}), site.iterations, site.norm_eps, site.eps},
        .x = nullptr,
        .projected = floats("projected", site.projected, {tokens, mixes}),
        .inverse_rms = floats("inverse_rms", site.inverse_rms, {tokens}),
        .pre = floats("pre", gates.pre, {tokens, n}),
        .post = floats("post", gates.post, {tokens, n}),
        .comb = floats("comb", gates.comb, {tokens, n, n}),
        .collapsed = nullptr,
        .grad_logits = nullptr};
  }

  [[nodiscard]] BlendOperands operands(const MhcBlend& of, int64_t targets) const {
    const auto [tokens, n, hidden, are_f32] = streams;
    return {values("x", of.x, {tokens, n, hidden}), floats("comb", of.comb, {tokens, n, targets}),
            values("y", of.y, {tokens, hidden}), floats("post", of.post, {tokens, targets})};
  }

  template <class Problem>
  void run(void (*kernel)(const Problem&, Device, const Context&), const Problem& problem,
           const Context& context) const {
    const Context resolved = resolve(context, 0);
    if (streams.tokens > 0) kernel(problem, device(), resolved);
  }

  Streams streams;

 private:
  DType type_;
};

void blend(const MhcBlend& in, const Tensor& out, const MhcBlend* gradients,
           const Context& context) {
  if (!in.x || !in.comb || in.y.has_value() != in.post.has_value())
    fail("mhc_blend", "x and comb are needed, and y and post come together or not at all");
  if (gradients != nullptr && !in.y && (gradients->y || gradients->post))
    fail("mhc_blend", "there is no y or post to have a gradient");
  const MhcArguments arguments("mhc_blend", *in.x);
  const Streams& streams = arguments.streams;
  const int64_t targets = in.comb->shape[2];
  if (targets != 1 && targets != streams.count)
    fail("mhc_blend", "comb must have 1 or ", streams.count, " targets, got ", targets);
  const BlendProblem problem{
      streams,
      static_cast<int>(targets),
      arguments.operands(in, targets),
      arguments.values("out", out, {streams.tokens, targets, streams.hidden}),
      gradients != nullptr,
      gradients == nullptr ? BlendOperands{} : arguments.operands(*gradients, targets)};
  arguments.run(arguments.backend().blend, problem, context);
}

}  // namespace

void mhc_mix(const Tensor& x, const MhcSite& site, const MhcGates& gates,
             const std::optional<Tensor>& collapsed, const Context& context) {
  const MhcArguments arguments("mhc_mix", x);
  MixProblem problem = arguments.mix(site, gates);
  problem.x = arguments.values("x", x, {kAny, kAny, kAny});
  problem.collapsed = arguments.values("collapsed", collapsed, {x.shape[0], x.shape[2]});
  arguments.run(arguments.backend().mix, problem, context);
}

void mhc_mix_backward(const MhcSite& site, const MhcGates& gradients, const Tensor& grad_logits,
                      const Context& context) {
  const Tensor& pre = gradients.pre;
  const MhcArguments arguments("mhc_mix", pre.device, pre.shape[0], pre.shape[1], 1, pre.dtype);
  MixProblem problem = arguments.mix(site, gradients);
  problem.grad_logits =
      arguments.floats("grad_logits", grad_logits, {pre.shape[0], site.projected.shape[1]});
  arguments.run(arguments.backend().mix, problem, context);
}

void mhc_input_gradient(const Tensor& x, const Tensor& fn, const Tensor& grad_projected,
                        const Tensor& slope, const std::optional<Tensor>& pre,
                        const std::optional<Tensor>& grad_collapsed, const Tensor& grad_x,
                        const Context& context) {
  const MhcArguments arguments("mhc_mix", x);
  const auto [tokens, n, hidden, are_f32] = arguments.streams;
  const int mixes = fn.shape[0] == n ? n : n * (n + 2);
  if (pre.has_value() != grad_collapsed.has_value())
    fail("mhc_mix", "pre and grad_collapsed come together or not at all");
  const InputGradientProblem problem{
      arguments.streams,
      mixes,
      arguments.values("x", x, {tokens, n, hidden}),
      arguments.floats("fn", fn, {mixes, int64_t{n} * hidden}),
      arguments.floats("grad_projected", grad_projected, {tokens, mixes}),
      arguments.floats("slope", slope, {tokens}),
      arguments.floats("pre", pre, {tokens, n}),
      arguments.values("grad_collapsed", grad_collapsed, {tokens, hidden}),
      arguments.values("grad_x", grad_x, {tokens, n, hidden})};
  arguments.run(arguments.backend().input_gradient, problem, context);
}

void mhc_blend(const MhcBlend& in, const Tensor& out, const Context& context) {
  blend(in, out, nullptr, context);
}

void mhc_blend_backward(const MhcBlend& in, const Tensor& grad_out, const MhcBlend& gradients,
                        const Context& context) {
  blend(in, grad_out, &gradients, context);
}

}  // namespace mxfour
