#include "mxfour/mhc.h"

#include <algorithm>

#include "ops/arguments.h"

namespace mxfour {
namespace {

constexpr int64_t kMaxParts = 32;

bool is_aligned(const std::optional<Tensor>& rows) {
  return !rows || reinterpret_cast<uintptr_t>(rows->data) % 16 == 0;
}

class MhcArguments : public Arguments {
 public:
  MhcArguments(std::string_view op, const Tensor& x)
      : Arguments(op, x.device),
        streams{static_cast<int>(x.shape[0]), static_cast<int>(x.shape[1]),
                static_cast<int>(x.shape[2]), x.dtype == DType::kFloat32},
        type_(x.dtype) {
    const auto [tokens, count, hidden, unused] = x.shape;
    at_most("the number of tokens", tokens, kMaxSlots);
    if (count < 1 || count > MhcSite::kMaxStreams || hidden < 1 || count * hidden > kMaxSide) {
      fail(op, "there must be 1 to ", MhcSite::kMaxStreams, " streams, with 1 to ", kMaxSide,
           " values in all, got ", count, " of ", hidden);
    }
    expect("x", x, {DType::kBFloat16, DType::kFloat32}, {kAny, kAny, kAny});
  }

  /// Null for a tensor that is absent.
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
    MixProblem problem{};
    problem.streams = streams;
    problem.settings = {floats("scale", site.scale, {gates.post ? 3 : 1}),
                        floats("base", site.base, {mixes}), site.iterations, site.norm_eps,
                        site.eps};
    problem.mixes = floats("mixes", site.mixes, {tokens, mixes + 1});
    problem.pre = floats("pre", gates.pre, {tokens, n});
    problem.post = floats("post", gates.post, {tokens, n});
    problem.comb = floats("comb", gates.comb, {tokens, n, n});
    return problem;
  }

  [[nodiscard]] int mixes_of(const Tensor& fn) const {
    return fn.shape[0] == streams.count ? streams.count : streams.count * (streams.count + 2);
  }

  [[nodiscard]] int slices() const { return backend().slices(streams.count * streams.hidden); }

  [[nodiscard]] ProjectProblem project(const Tensor& x, const MhcProjection& projection) const {
    const auto [tokens, n, hidden, are_f32] = streams;
    const int mixes = mixes_of(projection.fn);
    return {streams,
            mixes,
            slices(),
            values("x", x, {tokens, n, hidden}),
            floats("fn", projection.fn, {mixes, int64_t{n} * hidden}),
            floats("sums", projection.sums, {tokens, slices(), mixes + 1})};
  }

  [[nodiscard]] BlendOperands operands(const MhcBlend& of, int64_t targets) const {
    const auto [tokens, n, hidden, are_f32] = streams;
    return {values("x", of.x, {tokens, n, hidden}), floats("comb", of.comb, {tokens, n, targets}),
            values("y", of.y, {tokens, hidden}), floats("post", of.post, {tokens, targets})};
  }

  template <class Problem>
  void run(Launcher<Problem> kernel, const Problem& problem, const Context& context) const {
    Arguments::run(kernel, problem, streams.tokens, context);
  }

  Streams streams;

 private:
  DType type_;
};

void blend(const MhcBlend& in, const Tensor& out, const MhcBlend* gradients,
           const std::optional<MhcProjection>& next, const Context& context) {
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
      gradients == nullptr ? BlendOperands{} : arguments.operands(*gradients, targets),
      next ? arguments.project(out, *next) : ProjectProblem{}};
  arguments.run(arguments.backend().blend, problem, context);
}

}  // namespace

int64_t mhc_slices(Device device, int64_t columns) {
  const Arguments arguments("mhc_mix", device);
  arguments.at_most("the number of values in all streams", columns, kMaxSide);
  return arguments.backend().slices(static_cast<int>(columns));
}

void mhc_project(const Tensor& x, const MhcProjection& projection, const Context& context) {
  const MhcArguments arguments("mhc_mix", x);
  arguments.run(arguments.backend().project, arguments.project(x, projection), context);
}

void mhc_mix(const Tensor& x, const Tensor& sums, const MhcSite& site, const MhcGates& gates,
             const MhcCollapse& collapse, const Context& context) {
  const MhcArguments arguments("mhc_mix", x);
  const auto [tokens, n, hidden, are_f32] = arguments.streams;
  if (collapse.gain.has_value() != collapse.normed.has_value() || (collapse.gain && !collapse.sum))
    fail("mhc_mix", "gain and normed come together, and with a sum");
  MixProblem problem = arguments.mix(site, gates);
  problem.x = arguments.values("x", x, {tokens, n, hidden});
  problem.slices = arguments.slices();
  problem.sums = arguments.floats("sums", sums, {tokens, problem.slices, site.mixes.shape[1]});
  problem.given_pre = arguments.floats("pre", collapse.pre, {tokens, n});
  problem.collapsed = arguments.values("sum", collapse.sum, {tokens, hidden});
  problem.gain = arguments.floats("gain", collapse.gain, {hidden});
  problem.normed = arguments.values("normed", collapse.normed, {tokens, hidden});
  if (collapse.quantised) {
    if (!collapse.normed || hidden % 32 != 0)
      fail("mhc_mix", "quantised needs normed, and a multiple of 32 values");
    if (collapse.qdq_block != 32 && collapse.qdq_block != 128)
      fail("mhc_mix", "qdq_block must be 32 or 128, got ", collapse.qdq_block);
    problem.qdq_block = collapse.qdq_block;
    std::ignore =
        arguments.aligned<Bf16>("normed", *collapse.normed, DType::kBFloat16, {tokens, hidden});
    problem.quantised = arguments.aligned<Bf16>("quantised", *collapse.quantised, DType::kBFloat16,
                                                {tokens, hidden});
  }
  arguments.run(arguments.backend().mix, problem, context);
}

void mhc_mix_backward(const Tensor& x, const MhcSite& site, const MhcGates& gradients,
                      const Tensor& grad_mixes, const Tensor& terms, const Context& context) {
  const MhcArguments arguments("mhc_mix", x);
  MixProblem problem = arguments.mix(site, gradients);
  const int64_t mixes = site.base.shape[0];
  problem.grad_mixes = arguments.floats("grad_mixes", grad_mixes, {x.shape[0], mixes + 1});
  problem.terms = arguments.floats("terms", terms, {x.shape[0], mixes + site.scale.shape[0]});
  arguments.run(arguments.backend().mix, problem, context);
}

int64_t mhc_fn_parts(const Tensor& x, const Tensor& fn, const MhcInflows& inflows) {
  const auto [tokens, n, hidden, are_f32] = MhcArguments("mhc_mix", x).streams;
  const bool fits = x.device.is_cuda() && !are_f32 && n <= 4 && hidden % 8 == 0 && is_aligned(x) &&
                    is_aligned(fn) && is_aligned(inflows.grad_sum) && is_aligned(inflows.addend);
  return fits ? std::min(walks_over(tokens), kMaxParts) : 0;
}

void mhc_input_gradient(const Tensor& x, const Tensor& fn, const Tensor& grad_mixes,
                        const MhcInflows& inflows, const Tensor& grad_x, const Context& context,
                        const std::optional<Tensor>& fn_parts) {
  const MhcArguments arguments("mhc_mix", x);
  const auto [tokens, n, hidden, are_f32] = arguments.streams;
  const int mixes = arguments.mixes_of(fn);
  if (inflows.pre.has_value() != inflows.grad_sum.has_value())
    fail("mhc_mix", "pre and grad_sum come together or not at all");
  const int64_t parts = fn_parts ? mhc_fn_parts(x, fn, inflows) : 0;
  if (fn_parts && (parts == 0 || !is_aligned(grad_x)))
    fail("mhc_mix", "fn_parts needs a GPU, up to four BF16 streams, and aligned rows");
  const InputGradientProblem problem{
      arguments.streams,
      mixes,
      arguments.values("x", x, {tokens, n, hidden}),
      arguments.floats("fn", fn, {mixes, int64_t{n} * hidden}),
      arguments.floats("grad_mixes", grad_mixes, {tokens, mixes + 1}),
      arguments.floats("pre", inflows.pre, {tokens, n}),
      arguments.values("grad_sum", inflows.grad_sum, {tokens, hidden}),
      arguments.values("addend", inflows.addend, {tokens, n, hidden}),
      arguments.values("grad_x", grad_x, {tokens, n, hidden}),
      arguments.floats("fn_parts", fn_parts, {parts, mixes, int64_t{n} * hidden}),
      static_cast<int>(parts)};
  arguments.run(arguments.backend().input_gradient, problem, context);
}

void mhc_blend(const MhcBlend& in, const Tensor& out, const std::optional<MhcProjection>& next,
               const Context& context) {
  blend(in, out, nullptr, next, context);
}

void mhc_blend_backward(const MhcBlend& in, const Tensor& grad_out, const MhcBlend& gradients,
                        const Context& context) {
  blend(in, grad_out, &gradients, std::nullopt, context);
}

}  // namespace mxfour
