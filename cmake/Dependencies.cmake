# Finds what we build on. Each error says how to get what is missing.

function(autotrainer_need found what debian conda)
  if(NOT ${found})
    message(FATAL_ERROR "${what} was not found. Run scripts/setup, or install it: "
                        "apt install ${debian}, or conda install -c conda-forge ${conda}.")
  endif()
endfunction()

find_package(Threads REQUIRED)

# The core's libraries come from where spdlog is, if they are there. A conda environment may have
# others, and with their headers a fmt that the system's spdlog cannot use.
find_path(SPDLOG_INCLUDE_DIR spdlog/spdlog.h)
get_filename_component(core_prefix "${SPDLOG_INCLUDE_DIR}" DIRECTORY)
foreach(package spdlog fmt nlohmann_json ZLIB yaml-cpp)
  if(NOT DEFINED ${package}_ROOT)
    set(${package}_ROOT "${core_prefix}")
  endif()
endforeach()
find_path(HWLOC_INCLUDE_DIR hwloc.h PATHS "${core_prefix}/include" NO_DEFAULT_PATH)
find_library(HWLOC_LIBRARY hwloc PATHS "${core_prefix}/lib" "${core_prefix}/lib64" NO_DEFAULT_PATH)

find_package(spdlog QUIET)
autotrainer_need(spdlog_FOUND spdlog libspdlog-dev spdlog)
add_library(autotrainer_spdlog INTERFACE IMPORTED)
if(EXISTS "${core_prefix}/conda-meta")
  # Conda's libraries need a newer libstdc++ than the system's, which torch may have loaded first.
  target_include_directories(autotrainer_spdlog INTERFACE "${SPDLOG_INCLUDE_DIR}")
  target_compile_definitions(autotrainer_spdlog INTERFACE SPDLOG_FMT_EXTERNAL FMT_HEADER_ONLY)
else()
  target_link_libraries(autotrainer_spdlog INTERFACE spdlog::spdlog)
endif()
find_package(nlohmann_json 3.9 QUIET)
autotrainer_need(nlohmann_json_FOUND nlohmann-json nlohmann-json3-dev nlohmann_json)
find_package(yaml-cpp QUIET)
autotrainer_need(yaml-cpp_FOUND yaml-cpp libyaml-cpp-dev yaml-cpp)
if(NOT TARGET yaml-cpp::yaml-cpp)  # Before 0.8.
  add_library(yaml-cpp::yaml-cpp ALIAS yaml-cpp)
endif()
find_package(ZLIB QUIET)
autotrainer_need(ZLIB_FOUND zlib zlib1g-dev zlib)
find_path(HWLOC_INCLUDE_DIR hwloc.h)
find_library(HWLOC_LIBRARY hwloc)
autotrainer_need(HWLOC_INCLUDE_DIR hwloc libhwloc-dev libhwloc)

if(AUTOTRAINER_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
endif()

if(AUTOTRAINER_TORCH)
  include(${CMAKE_CURRENT_LIST_DIR}/LibTorch.cmake)
  autotrainer_find_libtorch()
  if(NOT TARGET autotrainer::torch AND NOT "${TORCH_ROOT}$ENV{TORCH_ROOT}" STREQUAL "")
    message(FATAL_ERROR "There is no LibTorch in TORCH_ROOT, which should hold include/ATen and "
                        "lib/libtorch_cpu.so.")
  elseif(NOT TARGET autotrainer::torch AND NOT AUTOTRAINER_TORCH STREQUAL "AUTO")
    message(FATAL_ERROR "LibTorch was not found. Run pip install torch, set TORCH_ROOT to an "
                        "unpacked LibTorch, or set AUTOTRAINER_TORCH=OFF to build the core alone.")
  endif()
endif()

if(NOT TARGET autotrainer::torch)
  message(STATUS "autotrainer: without torch; only detection, info and doctor are built")
elseif(LIBTORCH_VERSION VERSION_LESS 2.9)
  message(FATAL_ERROR "torch ${LIBTORCH_VERSION} is too old. Run pip install 'torch>=2.9'.")
else()
  include(${CMAKE_CURRENT_LIST_DIR}/Cuda.cmake)
  include(${CMAKE_CURRENT_LIST_DIR}/Codecs.cmake)
  include(${CMAKE_CURRENT_LIST_DIR}/Highway.cmake)
  message(STATUS "autotrainer: torch ${LIBTORCH_VERSION} in ${LIBTORCH_LIBRARY_DIR}")
endif()

# Named outright, as CMake's own list would leave out a .venv or conda prefix in the source tree.
# A wheel has none of these: see Bundle.cmake.in.
get_filename_component(hwloc_folder "${HWLOC_LIBRARY}" DIRECTORY)
set(CMAKE_INSTALL_RPATH "$ORIGIN" ${LIBTORCH_LIBRARY_DIR} "${hwloc_folder}" "${spdlog_DIR}/../.."
                        ${codec_folders} ${hwy_folder})
