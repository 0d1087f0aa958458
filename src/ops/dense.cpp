#include "mxfour/dense.h"

#include <algorithm>

#include "core/arena.h"
#include "core/compress.h"
#include "ops/arguments.h"

namespace mxfour {
namespace {

constexpr int64_t kMaxOutputs = int64_t{1} << 34;  // which keeps the count of items within 31 bits
constexpr int64_t kSlabBytes = int64_t{256} << 20;

DenseFormat format_of(const DenseWeight& weight) {
  if (weight.values.dtype == DType::kUInt8) return DenseFormat::kFp8;
  return weight.values.dtype == DType::kFloat32 ? DenseFormat::kF32 : DenseFormat::kBf16;
}

/// The stride of an axis that has one entry means nothing, so it becomes a harmless one.
Grid3 grid_of(const Tensor& tensor, int row_axis) {
  const auto stride = [&](int axis) {
    const int64_t bytes = element_bytes(tensor.dtype);
    return tensor.shape[axis] > 1 ? tensor.strides[axis] * bytes
                                  : round_up(tensor.shape[2] * bytes, 16);
  };
  return {tensor.as<char>(), stride(row_axis), stride(1 - row_axis)};
}

class DenseArguments : Arguments {
 public:
  explicit DenseArguments(const DenseWeight& weight)
      : Arguments("linear", weight.values.device),
        groups(weight.values.shape[0]),
        columns(weight.values.shape[2]) {
    expect("weight", weight.values, {DType::kBFloat16, DType::kFloat32, DType::kUInt8},
           {kAny, kAny, kAny});
    check_sides(weight.values);
  }

  using Arguments::backend;
  using Arguments::device;
  using Arguments::resolve;

  [[nodiscard]] DenseMatrix matrix(const DenseWeight& weight, DType type) const {
    const Tensor& values = weight.values;
    const Grid3 grid = input("weight", values, type, {groups, kAny, columns}, 1);
    check_sides(values);
    DenseMatrix matrix{grid, static_cast<int>(values.shape[1]), {}, nullptr};
    if (weight.scales.has_value() != (type == DType::kUInt8))
      fail("linear", "FP8 weights, and no others, must have scales");
    if (weight.scales) matrix.scales = scales(*weight.scales, weight.block, matrix.rows);
    if (!weight.compressed) return matrix;
    matrix.compressed = dense<uint8_t>("compressed", *weight.compressed, {DType::kUInt8}, {kAny});
    if (type != DType::kBFloat16 || groups != 1 || !weight.compressed->has_aligned_rows() ||
        weight.compressed->shape[0] < compressed::bytes_of(matrix.rows, columns)) {
      fail("linear", "compressed must be what compress() made of one BF16 matrix, aligned");
    }
    return matrix;
  }

  [[nodiscard]] Grid3 input(std::string_view name, const Tensor& tensor, DType type, Shape shape,
                            int row_axis = 0) const {
    const Grid3 grid = rows_of(name, tensor, {type}, shape, row_axis);
    const auto bits = reinterpret_cast<intptr_t>(grid.data) | grid.row_stride | grid.group_stride;
    if (tensor.size() > 0 && (bits % 16 != 0 || grid.row_stride <= 0 || grid.group_stride <= 0))
      fail("linear", name, " must have rows of their own that start on 16-byte boundaries");
    return grid;
  }

  [[nodiscard]] Grid3 output(std::string_view name, const Tensor& tensor, int64_t tokens,
                             int64_t outputs) const {
    at_most("the number of tokens", tokens, kMaxSlots);
    at_most("the number of outputs", tokens * groups * outputs, kMaxOutputs);
    return rows_of(name, tensor, {DType::kBFloat16, DType::kFloat32}, {tokens, groups, outputs}, 0);
  }

  [[nodiscard]] DensePart part(const Projection& projection, DType type, int64_t tokens) const {
    DensePart part{};
    part.weight = matrix(projection.weight, type);
    const int rows = part.weight.rows;
    part.out = output("out", projection.out, tokens, rows);
    part.out_is_f32 = projection.out.dtype == DType::kFloat32;
    if (const auto& bias = projection.bias) {
      part.bias = dense("bias", *bias, {DType::kBFloat16, DType::kFloat32}, {groups, rows});
      part.bias_is_f32 = bias->dtype == DType::kFloat32;
    }
    if (const auto& addend = projection.addend)
      part.addend = rows_of("addend", *addend, {DType::kFloat32}, {tokens, groups, rows}, 0);
    return part;
  }

  int64_t groups;
  int64_t columns;

 private:
  static void check_sides(const Tensor& values) {
    if (values.size() > 0 && values.shape[0] * values.shape[1] <= 4 * kMaxSide &&
        values.shape[1] <= kMaxSide && values.shape[2] <= kMaxSide) {
      return;
    }
    fail("linear", "a weight's sides must be from 1 to ", kMaxSide, ", with at most ", 4 * kMaxSide,
         " rows in all, got ", values.shape[0], " x ", values.shape[1], " x ", values.shape[2]);
  }

  [[nodiscard]] Grid3 rows_of(std::string_view name, const Tensor& tensor, Types types, Shape shape,
                              int row_axis) const {
    expect(name, tensor, types, shape);
    if (tensor.size() > 0 && tensor.shape[2] > 1 && tensor.strides[2] != 1)
      fail("linear", name, " must have contiguous rows");
    return grid_of(tensor, row_axis);
  }

  [[nodiscard]] BlockScales scales(const Tensor& tensor, int block, int rows) const {
    if (block != 32 && block != 128) fail("linear", "block must be 32 or 128, got ", block);
    const void* data = dense("scales", tensor, {DType::kUInt8, DType::kFloat32},
                             {groups, kAny, ceil_div(columns, block)});
    if (tensor.shape[1] < ceil_div(rows, block))
      fail("linear", "scales must have ", ceil_div(rows, block), " rows, got ", tensor.shape[1]);
    return {data, tensor.dtype == DType::kUInt8, block == 32 ? 5 : 7,
            static_cast<int>(tensor.shape[1]), static_cast<int>(tensor.shape[2])};
  }
};

/// Rows on 16-byte boundaries, cut from the workspace.
Grid3 take_rows(Arena& arena, int64_t groups, int64_t rows, int64_t row_bytes) {
  const int64_t stride = round_up(row_bytes, 16);
  return {arena.take<char>(groups * rows * stride), stride, rows * stride};
}

/// The backend's own scratch follows what `arena` has given out.
Context with_rest(Context context, const Arena& arena) {
  context.workspace = context.workspace.subspan(arena.used());
  return context;
}

Grid3 take_quantised(Arena& arena, const DenseArguments& arguments, int64_t tokens, int block) {
  if (block == 0) return {};
  if ((block != 32 && block != 64 && block != 128) || arguments.columns % 32 != 0) {
    fail("linear", "qdq needs blocks of 32, 64 or 128 and a multiple of 32 inputs, got ", block,
         " and ", arguments.columns);
  }
  return take_rows(arena, arguments.groups, tokens, arguments.columns * 2);
}

/// Unless the kernels read the weight either way round, the backward pass multiplies by a few of
/// its columns at a time, decoded and transposed. FP32 holds them unless BF16 does so exactly.
struct Slab {
  bool is_f32;
  int64_t columns;
  Grid3 values{};

  Slab(Arena& arena, const DenseWeight& weight)
      : is_f32(weight.scales.value_or(weight.values).dtype == DType::kFloat32) {
    const auto& [groups, rows, all, unused] = weight.values.shape;
    const int64_t row_bytes = rows * (is_f32 ? 4 : 2);
    columns = std::clamp<int64_t>(kSlabBytes / groups / round_up(row_bytes, 16), 1, all);
    if (columns < all && columns > 128) columns -= columns % 128;
    values = take_rows(arena, groups, columns, row_bytes);
  }
};

}  // namespace

int64_t dense_workspace_bytes(const DenseWeight& weight, int64_t tokens, DenseOptions options) {
  const DenseArguments arguments(weight);
  Arena arena;
  take_quantised(arena, arguments, tokens, options.qdq_block);
  return arena.used() +
         arguments.backend().dense_workspace_bytes(tokens * arguments.groups, arguments.columns);
}

void dense_forward(std::span<const Projection> projections, const Tensor& x, DenseOptions options,
                   const Context& context) {
  if (projections.empty() || projections.size() > 2)
    fail("linear", "there must be one or two projections, got ", projections.size());
  const DenseWeight& first = projections[0].weight;
  const DenseArguments arguments(first);
  const int64_t tokens = x.shape[0];
  DenseProblem problem{
      .format = format_of(first),
      .groups = static_cast<int>(arguments.groups),
      .columns = static_cast<int>(arguments.columns),
      .tokens = static_cast<int>(tokens),
      .x = arguments.input("x", x, DType::kBFloat16, {kAny, arguments.groups, arguments.columns}),
      .parts = {},
      .invariant = options.invariant,
      .second_rides = options.second_rides};
  for (size_t i = 0; i < projections.size(); ++i)
    problem.parts[i] = arguments.part(projections[i], first.values.dtype, tokens);
  const Context resolved =
      arguments.resolve(context, dense_workspace_bytes(first, tokens, options));
  if (tokens == 0) return;

  Arena arena(resolved.workspace.data());
  if (const Grid3 rounded = take_quantised(arena, arguments, tokens, options.qdq_block);
      options.qdq_block != 0) {
    for (int group = 0; group < problem.groups; ++group) {
      arguments.backend().qdq({{problem.x.row<Bf16>(group, 0), problem.x.row_stride / 2},
                               {rounded.row<Bf16>(group, 0), rounded.row_stride / 2},
                               tokens,
                               problem.columns,
                               options.qdq_block},
                              arguments.device(), resolved);
    }
    problem.x = rounded;
  }
  arguments.backend().dense(problem, arguments.device(), with_rest(resolved, arena));
}

int64_t dense_backward_workspace_bytes(const DenseWeight& weight, int64_t tokens) {
  const DenseArguments arguments(weight);
  Arena arena;
  std::ignore = Slab(arena, weight);
  return arena.used() + arguments.backend().dense_workspace_bytes(tokens * arguments.groups,
                                                                  weight.values.shape[1]);
}

void dense_backward(const DenseWeight& weight, const Tensor& grad_out, const Tensor& grad_x,
                    bool invariant, const Context& context) {
  const DenseArguments arguments(weight);
  const DenseMatrix matrix = arguments.matrix(weight, weight.values.dtype);
  const auto groups = static_cast<int>(arguments.groups);
  const int64_t tokens = grad_out.shape[0];
  const Grid3 in =
      arguments.input("grad_out", grad_out, DType::kBFloat16, {kAny, groups, matrix.rows});
  const Grid3 out = arguments.output("grad_x", grad_x, tokens, arguments.columns);
  Context resolved = arguments.resolve(context, dense_backward_workspace_bytes(weight, tokens));
  // Here the product's weights come from the kernel just before it.
  resolved.overlap = std::min(resolved.overlap, Overlap::kPrepare);
  DensePart part{};
  part.out_is_f32 = grad_x.dtype == DType::kFloat32;
  const auto multiply = [&](DenseFormat format, const Context& inner) {
    arguments.backend().dense(
        {format, groups, matrix.rows, static_cast<int>(tokens), in, {part, {}}, invariant},
        arguments.device(), inner);
  };
  if (tokens == 0) return;
  if (format_of(weight) == DenseFormat::kBf16 &&
      arguments.backend().reads_transposed(resolved.kernels)) {
    part.weight = {matrix.values, static_cast<int>(arguments.columns), {}, nullptr};
    part.out = out;
    return multiply(DenseFormat::kTransposed, resolved);
  }

  Arena arena(resolved.workspace.data());
  const Slab slab(arena, weight);
  for (int64_t first = 0; first < arguments.columns; first += slab.columns) {
    const auto count = static_cast<int>(std::min(slab.columns, arguments.columns - first));
    arguments.backend().transpose({format_of(weight), groups, matrix, static_cast<int>(first),
                                   count, slab.values, slab.is_f32},
                                  arguments.device(), resolved);
    part.weight = {slab.values, count, {}, nullptr};
    part.out = {out.data + first * element_bytes(grad_x.dtype), out.row_stride, out.group_stride};
    multiply(slab.is_f32 ? DenseFormat::kF32 : DenseFormat::kBf16, with_rest(resolved, arena));
  }
}

int64_t compressed_bytes(int64_t rows, int64_t columns) {
  const Arguments arguments("compress");
  arguments.at_most("the number of rows", rows, kMaxSide);
  arguments.at_most("the number of columns", columns, kMaxSide);
  return compressed::bytes_of(rows, columns);
}

bool compress(const Tensor& values, const Tensor& compressed, const Threads& threads) {
  const Arguments arguments("compress");
  const auto* in = arguments.dense<Bf16>("values", values, {DType::kBFloat16}, {kAny, kAny});
  auto* out = arguments.dense<uint8_t>("compressed", compressed, {DType::kUInt8},
                                       {compressed_bytes(values.shape[0], values.shape[1])});
  if (!compressed.has_aligned_rows())
    fail("compress", "compressed must start on a 16-byte boundary");
  return compressed::encode(in, static_cast<int>(values.shape[0]),
                            static_cast<int>(values.shape[1]), out, threads);
}

}  // namespace mxfour
