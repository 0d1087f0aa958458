# Provides nlohmann_json::nlohmann_json if it is installed or can be downloaded. The kernels, the
# model and the engine build without it.
find_package(nlohmann_json 3.10 QUIET)
if(nlohmann_json_FOUND)
  return()
endif()

# pip brings the headers, and scikit-build-core has CMake search its packages.
find_path(MXFOUR_JSON_INCLUDE nlohmann/json.hpp PATH_SUFFIXES nlohmann_json/include)
set(include ${MXFOUR_JSON_INCLUDE})
if(NOT include)
  set(include ${PROJECT_BINARY_DIR}/json)
endif()
set(header ${include}/nlohmann/json.hpp)
if(NOT EXISTS ${header})
  file(DOWNLOAD https://github.com/nlohmann/json/releases/download/v3.11.3/json.hpp ${header}.part
    STATUS status TIMEOUT 30)
  list(GET status 0 code)
  if(NOT code EQUAL 0)
    return()
  endif()
  file(SHA256 ${header}.part digest)
  if(NOT digest STREQUAL 9bea4c8066ef4a1c206b2be5a36302f8926f7fdc6087af5d20b417d0cf103ea6)
    return()
  endif()
  file(RENAME ${header}.part ${header})
endif()
add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
target_include_directories(nlohmann_json::nlohmann_json INTERFACE ${include})
