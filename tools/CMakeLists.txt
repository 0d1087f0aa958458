# mxfour-ckpt needs neither PyTorch nor CUDA.
find_package(Threads REQUIRED)
add_executable(mxfour-ckpt ckpt.cpp ${reader_sources}
  ../src/convert/examine.cpp
  ../src/convert/gpt_oss.cpp
  ../src/convert/pieces.cpp
  ../src/convert/to_gguf.cpp
  ../src/convert/tokenizer.cpp)
target_include_directories(mxfour-ckpt PRIVATE ../include ../src)
target_link_libraries(mxfour-ckpt PRIVATE nlohmann_json::nlohmann_json Threads::Threads)
if(SKBUILD)
  install(TARGETS mxfour-ckpt DESTINATION ${SKBUILD_SCRIPTS_DIR})
endif()
