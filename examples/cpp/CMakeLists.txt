cmake_minimum_required(VERSION 3.25)
project(examples LANGUAGES CXX)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(mxfour 0.1 REQUIRED)
add_executable(expert_block expert_block.cpp)
target_link_libraries(expert_block PRIVATE mxfour::mxfour mxfour::checkpoint)
add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE mxfour::loading)
