#include "convert/retype.h"

#include <algorithm>
#include <array>

#include "core/fail.h"
#include "format/bf16.h"
#include "format/e4m3.h"
#include "format/e8m0.h"
#include "format/ggml.h"
#include "format/ggml_quants.h"

namespace mxfour::convert {
namespace {

using io::Type;

using BlockDecoder = void (*)(const uint8_t*, float*);

BlockDecoder decoder_of(const Type& type) {
  static constexpr std::pair<std::string_view, BlockDecoder> kDecoders[] = {
      {"Q4_0", ggml::decode_small<4, false>},
      {"Q4_1", ggml::decode_small<4, true>},
      {"Q5_0", ggml::decode_small<5, false>},
      {"Q5_1", ggml::decode_small<5, true>},
      {"Q8_0", ggml::decode_q8},
      {"Q2_K", ggml::decode_q2_k},
      {"Q3_K", ggml::decode_q3_k},
      {"Q4_K", ggml::decode_k<4>},
      {"Q5_K", ggml::decode_k<5>},
      {"Q6_K", ggml::decode_q6_k},
      {"Q8_K", ggml::decode_q8_k}};
  for (const auto& [name, decoder] : kDecoders) {
    if (name == type.name) return decoder;
  }
  return nullptr;
}

template <class T>
T item_at(const uint8_t* bytes, int64_t index) {
  T item{};
  memcpy(&item, bytes + sizeof item * index, sizeof item);
  return item;
}

void widen_mxfp4(const std::string& label, const uint8_t* block, float* values) {
  uint8_t codes[mxfp4::kBlockBytes];
  const uint8_t scale = ggml::unpack_mxfp4(block, codes);
  mxfp4::decode_block(codes, scale, std::span<float, mxfp4::kBlock>(values, mxfp4::kBlock));
  if (scale > mxfp4::kMaxSafeScale && !are_finite(values, mxfp4::kBlock))
    fail(label, "has scale byte ", int{scale}, " on a code that then overflows F32");
}

/// Returns the index of the first value that does not fit, or else -1.
template <class Encode>
int64_t narrow_to_halves(const float* values, int64_t count, uint8_t* bytes, uint16_t infinity,
                         Encode encode) {
  const auto overflows = [&](float value, uint16_t half) {
    return static_cast<int>((half & 0x7FFF) == infinity) & static_cast<int>(std::isfinite(value));
  };
  int any = 0;  // no early exit, so that the loop is vectorised
  for (int64_t i = 0; i < count; ++i) {
    const uint16_t half = encode(values[i]);
    any |= overflows(values[i], half);
    memcpy(bytes + 2 * i, &half, sizeof half);
  }
  if (any == 0) return -1;
  return std::find_if(values, values + count, [&](float v) { return overflows(v, encode(v)); }) -
         values;
}

bool encode_mxfp4(const float* values, uint8_t* block) {
  if (!are_finite(values, mxfp4::kBlock)) return false;
  const std::span<const float, mxfp4::kBlock> span(values, mxfp4::kBlock);
  uint8_t codes[mxfp4::kBlockBytes];
  ggml::pack_mxfp4(codes, mxfp4::encode_block(span, ScaleRule::kLeastError, codes), block);
  return true;
}

int64_t narrow_to_blocks(const Type& type, const float* values, int64_t count, uint8_t* bytes) {
  const auto encode = type == io::kQ8 ? ggml::encode_q8 : encode_mxfp4;
  for (int64_t i = 0; i < count; i += ggml::kBlock, bytes += type.bytes) {
    if (encode(values + i, bytes)) continue;
    const auto by_magnitude = [](float a, float b) { return to_bits(a) << 1 < to_bits(b) << 1; };
    return std::max_element(values + i, values + i + ggml::kBlock, by_magnitude) - values;
  }
  return -1;
}

void read_as(const View& view, const Type& type, Window window, uint8_t* out) {
  constexpr int64_t kChunk = 4096;  // values, which stay in the cache
  if (!can_decode(view.type))
    fail(view.label, "has type ", view.type.name, ", which cannot be decoded");
  Window whole = window;  // blocks of the source
  whole.column -= window.column % view.type.block;
  whole.columns = round_up(window.column + window.columns, view.type.block) - whole.column;
  const Buffer<uint8_t> bytes = view.fetch(whole);
  std::array<float, kChunk> values{};
  for (int64_t row = 0; row < window.rows; ++row) {
    for (int64_t at = 0; at < whole.columns; at += kChunk) {
      const int64_t count = std::min(kChunk, whole.columns - at);
      widen(view.label, view.type, &bytes[view.type.bytes_of(row * whole.columns + at)], count,
            values.data());
      const int64_t skipped = at == 0 ? window.column - whole.column : 0;
      const int64_t kept =
          std::min(count, window.column + window.columns - whole.column - at) - skipped;
      narrow(view.label, type, &values[skipped], kept, out);
      out += type.bytes_of(kept);
    }
  }
}

}  // namespace

bool can_decode(const Type& type) {
  const auto known = {io::kF32, io::kF16, io::kBf16, io::kMxfp4, io::kE4m3, io::kE5m2, io::kE8m0};
  return std::find(known.begin(), known.end(), type) != known.end() || decoder_of(type) != nullptr;
}

bool are_finite(const float* values, int64_t count) {
  uint32_t any = 0;  // one more in the largest exponent carries into the sign
  for (int64_t i = 0; i < count; ++i) any |= (to_bits(values[i]) & 0x7F800000) + 0x00800000;
  return any >> 31 == 0;
}

void widen(const std::string& label, const Type& type, const uint8_t* bytes, int64_t count,
           float* values) {
  if (type == io::kF32) {
    memcpy(values, bytes, count * sizeof(float));
  } else if (type == io::kBf16) {
    for (int64_t i = 0; i < count; ++i) values[i] = low_bf16(item_at<uint16_t>(bytes, i));
  } else if (type == io::kF16) {
    for (int64_t i = 0; i < count; ++i) values[i] = f16::decode(item_at<uint16_t>(bytes, i));
  } else if (const BlockDecoder decoder = decoder_of(type)) {
    for (int64_t i = 0; i < count; i += type.block, bytes += type.bytes) decoder(bytes, values + i);
  } else if (type == io::kMxfp4) {
    for (int64_t i = 0; i < count; i += ggml::kBlock, bytes += ggml::kMxfp4Bytes)
      widen_mxfp4(label, bytes, values + i);
  } else if (type == io::kE4m3) {
    for (int64_t i = 0; i < count; ++i) values[i] = e4m3::decode(bytes[i]);
  } else if (type == io::kE5m2) {
    for (int64_t i = 0; i < count; ++i) values[i] = f16::decode(bytes[i] << 8);
  } else {
    for (int64_t i = 0; i < count; ++i) values[i] = e8m0::decode(bytes[i]);
  }
}

void narrow(const std::string& label, const Type& type, const float* values, int64_t count,
            uint8_t* bytes) {
  int64_t at = -1;
  if (type == io::kF32) {
    memcpy(bytes, values, count * sizeof(float));
  } else if (type == io::kF16) {
    at = narrow_to_halves(values, count, bytes, f16::kInfinity,
                          [](float v) { return f16::encode(v); });
  } else if (type == io::kBf16) {
    at = narrow_to_halves(values, count, bytes, 0x7F80, [](float v) { return to_bf16(v).bits; });
  } else {
    at = narrow_to_blocks(type, values, count, bytes);
  }
  if (at >= 0) fail(label, "holds ", values[at], ", which overflows ", type.name);
}

View converted(const View& view, const Type& type) {
  if (view.type == type) return view;
  if (view.columns() % type.block != 0)
    fail(view.label, "cannot become ", type.name, ", with rows of ", view.columns());
  return {view.label, view.shape, type,
          [view, type](Window window, uint8_t* out) { read_as(view, type, window, out); }};
}

Buffer<float> decode(const View& view, Window window) {
  auto values = std::make_unique_for_overwrite<float[]>(window.size());
  converted(view, io::kF32).read(window, reinterpret_cast<uint8_t*>(values.get()));
  return values;
}

View indices(const View& view, int64_t end, const io::Type& type) {
  if (view.type != io::kI32 && view.type != io::kI64)
    fail(view.label, "must be I32 or I64, got ", view.type.name);
  const auto read = [view, end, type](Window window, uint8_t* out) {
    const Buffer<uint8_t> bytes = view.fetch(window);
    for (int64_t i = 0; i < window.size(); ++i) {
      const int64_t index = view.type == io::kI32 ? item_at<int32_t>(bytes.get(), i)
                                                  : item_at<int64_t>(bytes.get(), i);
      if (index < 0 || index >= end)
        fail(view.label, "holds ", index, ", which is not from 0 to ", end - 1);
      memcpy(out + i * type.bytes, &index, type.bytes);  // little-endian
    }
  };
  return {view.label, view.shape, type, read};
}

}  // namespace mxfour::convert
