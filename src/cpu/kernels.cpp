#include "cpu/kernels.h"

#include <algorithm>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "format/e2m1.h"
#include "format/e8m0.h"

namespace mxfour::cpu {
namespace {

#ifdef __x86_64__
/// Linux gives a process the tile registers only if it asks.
bool has_amx() {
  constexpr unsigned kAmxBf16 = 1U << 22;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kAmxBf16) != 0 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

}  // namespace

const std::vector<const Kernels*>& supported_kernels() {
  static const auto kSupported = [] {
    std::vector<const Kernels*> supported;
#ifdef __x86_64__
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
    if (avx512 && has_amx()) supported.push_back(&kAmx);
    if (avx512) supported.push_back(&kAvx512);
    if (avx512 && __builtin_cpu_supports("avx512bf16")) {
      // Intel's BF16 vector product is slower than the two FP32 products that it replaces.
      supported.insert(supported.end() - (__builtin_cpu_is("intel") ? 0 : 1), &kAvx512Bf16);
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      supported.push_back(&kAvx2);
    }
#endif
    supported.push_back(&kPortable);
#ifdef __x86_64__
    if (std::ranges::count(supported, &kAvx2) > 0) supported.push_back(&kAvx2Int8);
#endif
    return supported;
  }();
  return kSupported;
}

const Kernels& kernels_named(const std::string& name) {
  const auto& supported = supported_kernels();
  return **std::find_if(supported.begin(), supported.end(),
                        [&](const Kernels* k) { return name == k->name; });
}

const Tables& tables() {
  static const auto kTables = [] {
    Tables tables{};
    for (uint32_t scale = 0; scale < 256; ++scale) {
      for (uint32_t code = 0; code < 16; ++code) {
        const float value = e2m1::decode(code) * e8m0::decode(scale);
        tables.values[scale][code] = value;
        tables.bf16_values[scale][code] = tables.bf16_values[scale][code + 16] = to_bf16(value);
        tables.bf16_bytes[scale][0][code] = to_bf16(value).bits & 255;
        tables.bf16_bytes[scale][1][code] = to_bf16(value).bits >> 8;
      }
    }
    return tables;
  }();
  return kTables;
}

void* thread_scratch(int64_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  lines.resize(std::max(std::ssize(lines), ceil_div(bytes, sizeof(Line))));
  return lines.data();
}

}  // namespace mxfour::cpu
