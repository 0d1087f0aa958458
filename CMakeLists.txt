cmake_minimum_required(VERSION 3.25)
project(mxfour VERSION 0.1.0 LANGUAGES CXX)

option(MXFOUR_CUDA "Build the CUDA kernels if nvcc is found" ON)
option(MXFOUR_FILES "Build the readers of checkpoints and mxfour-ckpt, which need nlohmann-json" ON)
option(MXFOUR_TORCH "Build the PyTorch binding" OFF)
option(MXFOUR_TESTS "Build the C++ tests" OFF)
option(MXFOUR_STRICT "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# No contraction: a formula must give the same bits in every kernel that it is inlined into.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-trapping-math>")
if(MXFOUR_STRICT)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Werror>)
endif()

add_library(mxfour STATIC
  src/core/compress.cpp
  src/format/mxfp4.cpp
  src/format/tiles.cpp
  src/cpu/attend.cpp
  src/cpu/attend_backward.cpp
  src/cpu/backend.cpp
  src/cpu/block.cpp
  src/cpu/dense.cpp
  src/cpu/kernels.cpp
  src/cpu/low_rank.cpp
  src/cpu/mhc.cpp
  src/cpu/model_ops.cpp
  src/cpu/multiplier.cpp
  src/cpu/portable.cpp
  src/cpu/rows.cpp
  src/cpu/sample.cpp
  src/cpu/sparse.cpp
  src/cuda/plan/dense.cpp
  src/cuda/plan/plan.cpp
  src/engine/choices.cpp
  src/engine/drafts.cpp
  src/engine/engine.cpp
  src/engine/ngram.cpp
  src/engine/pages.cpp
  src/engine/runner.cpp
  src/engine/scheduler.cpp
  src/model/batch.cpp
  src/model/block_context.cpp
  src/model/block_drafter.cpp
  src/model/buffers.cpp
  src/model/checks.cpp
  src/model/connection.cpp
  src/model/layer.cpp
  src/model/model.cpp
  src/model/steps.cpp
  src/model/training.cpp
  src/model/v4_layer.cpp
  src/ops/arguments.cpp
  src/ops/attend.cpp
  src/ops/attend_backward.cpp
  src/ops/attention_plan.cpp
  src/ops/checksum.cpp
  src/ops/dense.cpp
  src/ops/experts.cpp
  src/ops/join.cpp
  src/ops/linear.cpp
  src/ops/mhc.cpp
  src/ops/norm.cpp
  src/ops/qdq.cpp
  src/ops/quantize.cpp
  src/ops/rope.cpp
  src/ops/route.cpp
  src/ops/sample.cpp
  src/ops/score.cpp
  src/ops/sparse.cpp
  src/ops/sparse_backward.cpp
  src/ops/sparse_plan.cpp
  src/ops/tensor.cpp
  src/ops/weights.cpp)
target_include_directories(mxfour PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
target_compile_features(mxfour INTERFACE cxx_std_20)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(mxfour PRIVATE src/cpu/avx2.cpp src/cpu/avx512.cpp)
  set_source_files_properties(src/cpu/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma")
  # g++ 12 warns about the deliberately undefined vectors in its own intrinsics.
  set_source_files_properties(src/cpu/avx512.cpp PROPERTIES COMPILE_OPTIONS
    "-mavx512f;-mavx512bw;-mavx512bf16;-Wno-uninitialized;$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>")
endif()

if(MXFOUR_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(MXFOUR_CUDA AND CMAKE_CUDA_COMPILER)
  include(cmake/cuda.cmake)
else()
  message(WARNING "Building for the CPU only: nvcc was not found, or MXFOUR_CUDA is off.")
endif()

if(MXFOUR_FILES OR MXFOUR_TORCH)
  include(cmake/json.cmake)
  if(NOT TARGET nlohmann_json::nlohmann_json)
    message(FATAL_ERROR "mxfour needs nlohmann-json, which is not installed and did not download. Run "
      "`apt-get install nlohmann-json3-dev`, `dnf install json-devel` or "
      "`conda install -c conda-forge nlohmann_json`, and build again.")
  endif()
  include(cmake/convert.cmake)
  add_subdirectory(tools)
endif()

if(MXFOUR_TORCH)
  add_subdirectory(bindings/torch)
endif()

include(cmake/install.cmake)

if(MXFOUR_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
