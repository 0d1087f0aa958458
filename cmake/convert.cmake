# The converter. The tests compile its readers again, with sanitizers.
set(reader_sources
  convert/retype.cpp
  convert/view.cpp
  format/mxfp4.cpp
  io/file.cpp
  io/gguf.cpp
  io/gguf_reader.cpp
  io/json.cpp
  io/safetensors.cpp
  io/stored.cpp
  io/text.cpp)
list(TRANSFORM reader_sources PREPEND ${PROJECT_SOURCE_DIR}/src/)

add_library(mxfour_convert STATIC ${reader_sources}
  src/convert/about.cpp
  src/convert/adapter.cpp
  src/convert/adapter_settings.cpp
  src/convert/arrange.cpp
  src/convert/config.cpp
  src/convert/convert.cpp
  src/convert/deepseek_chat.cpp
  src/convert/deepseek_v4.cpp
  src/convert/examine.cpp
  src/convert/factors.cpp
  src/convert/fp8.cpp
  src/convert/gpt_oss.cpp
  src/convert/identity.cpp
  src/convert/inventory.cpp
  src/convert/llama_kin.cpp
  src/convert/merge.cpp
  src/convert/model.cpp
  src/convert/output.cpp
  src/convert/pieces.cpp
  src/convert/to_folder.cpp
  src/convert/to_gguf.cpp
  src/convert/to_server.cpp
  src/convert/tokenizer.cpp
  src/convert/tokenizer_files.cpp
  src/convert/tokenizer_folder.cpp
  src/convert/typist.cpp
  src/io/checkpoint.cpp
  src/io/pattern.cpp)
find_package(Threads REQUIRED)
target_include_directories(mxfour_convert PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include;${PROJECT_SOURCE_DIR}/src>")
target_compile_features(mxfour_convert INTERFACE cxx_std_20)
target_link_libraries(mxfour_convert PUBLIC
  $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> Threads::Threads)

# From files to a model.
add_library(mxfour_loading STATIC src/model/families.cpp src/model/load.cpp src/model/rotation.cpp)
target_link_libraries(mxfour_loading PUBLIC mxfour_convert mxfour)
