# Only PyTorch's stable headers and libtorch_cpu are used, so one binary serves 2.10 and later.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(mxfour_torch MODULE
  attention.cpp convert.cpp dense.cpp drafting.cpp engine.cpp experts.cpp files.cpp library.cpp
  mhc.cpp model.cpp rows.cpp sampling.cpp sparse.cpp training.cpp weights.cpp)
target_include_directories(mxfour_torch PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(mxfour_torch SYSTEM PRIVATE ${torch_root}/include)
target_compile_definitions(mxfour_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
if(CUDAToolkit_FOUND)
  set_property(SOURCE library.cpp PROPERTY COMPILE_DEFINITIONS MXFOUR_CUDA_MAJOR=${CUDAToolkit_VERSION_MAJOR})
endif()
target_link_directories(mxfour_torch PRIVATE ${torch_root}/lib)
target_link_libraries(mxfour_torch PRIVATE mxfour_loading torch_cpu ${CMAKE_DL_LIBS})
# Keeps our static CUDA runtime apart from PyTorch's.
target_link_options(mxfour_torch PRIVATE -Wl,--exclude-libs,ALL)
install(TARGETS mxfour_torch LIBRARY DESTINATION mxfour COMPONENT python)
