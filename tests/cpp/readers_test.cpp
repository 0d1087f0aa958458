// Damaged files must end in an Error, never a crash. This runs under ASan and UBSan.
//
// With -DMXFOUR_FUZZER and -fsanitize=fuzzer, libFuzzer makes the inputs instead.
#include <sys/mman.h>
#include <unistd.h>

#include <iostream>
#include <random>

#include "convert/retype.h"
#include "io/gguf.h"
#include "io/safetensors.h"
#include "mxfour/error.h"

namespace {

using namespace mxfour;

/// Whether either reader takes the bytes, and every tensor then decodes.
bool is_accepted(std::string_view bytes) {
  static const int kFile = memfd_create("input", 0);
  const std::string path = "/proc/self/fd/" + std::to_string(kFile);
  if (ftruncate(kFile, 0) != 0 || pwrite(kFile, bytes.data(), bytes.size(), 0) < 0) abort();
  try {
    const io::gguf::File file = bytes.starts_with("GGUF")
                                    ? io::gguf::read(path)
                                    : io::gguf::File{{}, io::read_safetensors(path)};
    for (const auto& key : file.keys) {
      std::ignore = key.second.describe();
      key.second.for_each_item([](const auto& item) { std::ignore = item.describe(); });
    }
    for (const auto& entry : file.tensors) {
      const convert::View view = convert::stored_view(entry.second);
      if (!convert::can_decode(view.type) || view.bytes() == 0) continue;
      const int64_t rows = io::elements_of(view.shape) / view.columns();
      for (int64_t row = 0; row < rows; row += view.matrix_rows())
        decode(view, {row, view.matrix_rows(), 0, view.columns()});
    }
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

#ifdef MXFOUR_FUZZER

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  is_accepted({data, size});
  return 0;
}

#else

namespace {

std::string sample_gguf() {
  using io::gguf::Value;
  Value list = Value::array(io::gguf::Kind::kString);
  list.append(Value::text("one"));
  const io::gguf::Keys keys{{"general.alignment", Value::u32(32)},
                            {"split.count", Value::u16(1)},
                            {"list", list},
                            {"name", Value::text("x")}};
  io::Stored tensors[] = {{"a", io::kMxfp4, {1, 32}, {}, 0},
                          {"b", io::kQ8, {32}, {}, 0},
                          {"c", io::kF16, {2, 1, 4}, {}, 0}};
  return io::gguf::lay_out(keys, tensors) + std::string(128, '\x40');
}

std::string sample_safetensors() {
  const std::string header =
      R"({"__metadata__":{"k":"v"},"a":{"dtype":"BF16","shape":[2,4],"data_offsets":[0,16]},)"
      R"("b":{"dtype":"F32","shape":[3],"data_offsets":[16,28]}})";
  return static_cast<char>(header.size()) + std::string(7, '\0') + header + std::string(28, '\x40');
}

std::string mutate(std::string bytes, std::mt19937& random) {
  constexpr std::string_view kTelling(
      "\0\x01\x09\x7F\x80\xFF"
      "019-[]{}\",e",
      17);
  for (auto edits = 1 + random() % 3; edits > 0 && !bytes.empty(); --edits) {
    const size_t at = random() % bytes.size();
    const char telling = kTelling[random() % kTelling.size()];
    switch (random() % 8) {
      case 0: bytes.resize(at); break;
      case 1: bytes.insert(at, 1 + random() % 20, telling); break;
      case 2: bytes.replace(at, 8, 8, telling); break;
      case 3: bytes[at] = static_cast<char>(random()); break;
      default: bytes[at] = telling;
    }
  }
  return bytes;
}

}  // namespace

int main() {
  constexpr int kRounds = 20000;
  std::seed_seq seed{1};  // NOLINT(cert-msc51-cpp): a failure must repeat
  std::mt19937 random(seed);
  for (const std::string& sample : {sample_gguf(), sample_safetensors()}) {
    int accepted = 0;
    for (int round = 0; round < kRounds; ++round)
      accepted += is_accepted(mutate(sample, random)) ? 1 : 0;
    std::cout << accepted << " of " << kRounds << " accepted\n";
    if (!is_accepted(sample) || accepted == 0 || accepted > kRounds / 2) return 1;
  }
  return 0;
}

#endif
