# mxfour-ckpt needs neither PyTorch nor CUDA.
add_executable(mxfour-ckpt ckpt.cpp)
target_link_libraries(mxfour-ckpt PRIVATE mxfour_convert)
if(SKBUILD)
  install(TARGETS mxfour-ckpt DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
endif()
