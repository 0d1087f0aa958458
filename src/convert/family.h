// What the pipeline has to know about a family of models. Each describes itself in a file.
#pragma once

#include "convert/inventory.h"
#include "convert/pieces.h"
#include "io/gguf.h"

namespace mxfour::convert {

struct Config;

enum class Role {
  kExact,    // norms, biases and gpt-oss's router: F32 in a GGUF
  kKept,     // has the type that it came in, unless that was FP8: then as kDense
  kDense,    // follows --outtype
  kExperts,  // packed, or else follows --outtype
};

/// transformers holds an expert's gate and up in one parameter.
enum class Part { kWhole, kGate, kUp };

/// One tensor of a GGUF.
struct Spec {
  std::string name;
  io::Shape shape;  // a weight's inputs are its last axis
  Role role;
  std::string parameter;  // transformers' name; empty if no adapter can apply to it
  std::string original;   // its name in the maker's own layout
  Part part = Part::kWhole;
  int64_t paired_rows = 0;  // of a head, if a GGUF has each beside the one that it rotates with
  bool is_fp8 = false;      // as it is published, and so in a folder where that changes no value
};

struct Tensor {
  Spec spec;
  View view;
  bool was_fp8 = false;
};

struct Named {
  std::string name;
  View view;
};

struct Family {
  std::string_view model_type;
  std::string_view architecture;

  /// transformers' experts are [E, inputs, outputs] and alternate gate and up. Otherwise they are
  /// [E, outputs, inputs], with all of gate before up.
  bool is_transposed;

  std::vector<Spec> (*describe)(const Config&);

  /// Its values in a folder, in whichever layout that has.
  View (*find)(const Config&, const Spec&, Inventory&);

  /// Takes what the family's folders hold and a GGUF does not. May be null.
  std::vector<Named> (*set_aside)(const Config&, Inventory&, const Reporter&);

  /// Without the architecture's name in front. Refuses what a GGUF cannot carry.
  io::gguf::Keys (*keys)(const Config&);

  /// The way back, from a GGUF's keys and to a folder's tensors. The first may be null.
  Config (*config)(const std::string& where, const io::gguf::Keys&);
  std::vector<Named> (*publish)(const std::vector<Tensor>&, Config&);

  /// The tensors of a GGUF that follow from the config. May be null.
  std::vector<Named> (*derive)(const Config&) = nullptr;

  /// It is published without MXFP4, and is packed in compressed-tensors' layout. Its GGUF needs no
  /// head that is tied to the embedding.
  bool is_llamas_kin = false;
};

extern const Family kGptOss;
extern const Family kDeepSeekV4;
extern const Family kLlama;
extern const Family kMixtral;
extern const Family kGraniteMoe;
extern const Family kQwen3Moe;

constexpr auto kPackedFormat = "mxfp4-pack-quantized";  // compressed-tensors' name

/// Gives the config of OpenAI's own layout its Hugging Face form, and leaves any other as it is.
void adopt_original_gpt_oss(Config& config);

}  // namespace mxfour::convert
