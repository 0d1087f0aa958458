find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  FetchContent_Declare(googletest
    GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2 GIT_SHALLOW ON)
  set(INSTALL_GTEST OFF)
  FetchContent_MakeAvailable(googletest)
endif()

add_executable(mxfour_tests api_test.cpp codecs_test.cpp plan_test.cpp tiles_test.cpp)
target_include_directories(mxfour_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(mxfour_tests PRIVATE mxfour GTest::gtest_main)
include(GoogleTest)
gtest_discover_tests(mxfour_tests NO_PRETTY_VALUES)
