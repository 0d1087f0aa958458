find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  FetchContent_Declare(googletest
    URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
    URL_HASH SHA256=7b42b4d6ed48810c5362c265a17faebe90dc2373c885e5216439d37927f02926)
  set(INSTALL_GTEST OFF)
  FetchContent_MakeAvailable(googletest)
endif()

add_executable(mxfour_tests
  api_test.cpp codecs_test.cpp dense_plan_test.cpp dense_test.cpp drafts_test.cpp plan_test.cpp
  scheduler_test.cpp tiles_test.cpp)
target_include_directories(mxfour_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(mxfour_tests PRIVATE mxfour GTest::gtest_main)
include(GoogleTest)
gtest_discover_tests(mxfour_tests NO_PRETTY_VALUES)

if(TARGET mxfour-ckpt)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_library(sanitized_readers OBJECT ${reader_sources})
  # Or clang-tidy would read them twice.
  set_target_properties(sanitized_readers PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_include_directories(sanitized_readers PUBLIC ../../include ../../src)
  target_link_libraries(sanitized_readers PUBLIC nlohmann_json::nlohmann_json)
  target_compile_options(sanitized_readers PUBLIC -O0 ${sanitizers})
  target_link_options(sanitized_readers PUBLIC ${sanitizers})
  add_executable(readers_test readers_test.cpp)
  target_link_libraries(readers_test PRIVATE sanitized_readers)
  add_test(NAME Readers.SurviveMutations COMMAND readers_test)
  # Leaks are not the point here, and their detector cannot run in every container.
  set_tests_properties(Readers.SurviveMutations PROPERTIES ENVIRONMENT ASAN_OPTIONS=detect_leaks=0)
endif()
