# Adds the CUDA backend to the mxfour target.
set(CMAKE_CUDA_ARCHITECTURES OFF)  # chosen per file below
enable_language(CUDA)
find_package(CUDAToolkit 12.5 REQUIRED)

set(hopper -gencode=arch=compute_90a,code=sm_90a)
# Machine code for SM80, 86 and 89, and PTX that the driver compiles for cards after Hopper.
set(others -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_80,code=compute_80)
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)  # so that Blackwell need not wait for that
  list(APPEND others -gencode=arch=compute_80,code=sm_100 -gencode=arch=compute_80,code=sm_120)
endif()
# The SM80 kernels' own PTX assembled for Hopper, where they can be forced.
set(others_on_hopper -gencode=arch=compute_80,code=sm_90)

set(common_kernels
  src/cuda/attention/gradient_tiles.cu
  src/cuda/attention/steps.cu
  src/cuda/attention/store.cu
  src/cuda/dense/strips.cu
  src/cuda/dense/transpose.cu
  src/cuda/experts/combine.cu
  src/cuda/experts/direct.cu
  src/cuda/experts/direct_shrink.cu
  src/cuda/experts/factor_gradient.cu
  src/cuda/experts/gather.cu
  src/cuda/experts/order_rows.cu
  src/cuda/experts/routing_gradient.cu
  src/cuda/experts/schedule.cu
  src/cuda/experts/shrink.cu
  src/cuda/mhc/blend.cu
  src/cuda/mhc/input_gradient.cu
  src/cuda/mhc/mix.cu
  src/cuda/mhc/project.cu
  src/cuda/qdq.cu
  src/cuda/rows/add.cu
  src/cuda/rows/checksum.cu
  src/cuda/rows/expand.cu
  src/cuda/rows/join.cu
  src/cuda/rows/look_up.cu
  src/cuda/rows/norm.cu
  src/cuda/rows/rope.cu
  src/cuda/rows/route.cu
  src/cuda/rows/tasks.cu
  src/cuda/sampling/sample.cu
  src/cuda/sampling/score.cu
  src/cuda/sparse/attend_mma.cu
  src/cuda/sparse/attend_split.cu
  src/cuda/sparse/choose.cu
  src/cuda/sparse/store.cu
  src/cuda/staged_copy.cu)
set(sm90_kernels
  src/cuda/attention/chunks_sm90.cu
  src/cuda/attention/gradient_sm90.cu
  src/cuda/dense/tiles.cu
  src/cuda/experts/product_sm90.cu
  src/cuda/rows/norm_and_route.cu
  src/cuda/sparse/attend_sm90.cu)
set(sm80_kernels
  src/cuda/attention/chunks_sm80.cu
  src/cuda/attention/gradient_sm80.cu
  src/cuda/experts/product_sm80.cu)
set_source_files_properties(${common_kernels} PROPERTIES COMPILE_OPTIONS "${hopper};${others}")
set_source_files_properties(${sm90_kernels} PROPERTIES COMPILE_OPTIONS "${hopper}")
set_source_files_properties(${sm80_kernels} PROPERTIES COMPILE_OPTIONS "${others};${others_on_hopper}")

target_sources(mxfour PRIVATE
  ${sm90_kernels}
  ${sm80_kernels}
  ${common_kernels}
  src/cuda/backend.cpp
  src/cuda/dense/dense.cpp
  src/cuda/experts/block.cpp
  src/cuda/resources.cpp
  src/cuda/runtime.cpp)
set_target_properties(mxfour PROPERTIES CUDA_ARCHITECTURES OFF CUDA_VISIBILITY_PRESET hidden)
target_compile_definitions(mxfour PRIVATE MXFOUR_WITH_CUDA)
target_compile_options(mxfour PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--fmad=false;-Xfatbin=-compress-all>")
if(MXFOUR_STRICT)
  target_compile_options(mxfour PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>)
  set_property(TARGET mxfour PROPERTY CUDA_COMPILER_LAUNCHER
    ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_LIST_DIR}/check_spills.cmake --)
endif()
target_link_libraries(mxfour PRIVATE CUDA::cudart_static)
