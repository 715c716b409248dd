set(public_headers $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)

# Only what a header declares under `#pragma GCC visibility push(default)` is exported.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

file(GLOB core_sources CONFIGURE_DEPENDS base/*.cpp system/*.cpp plan/*.cpp launch/*.cpp
                                         search/*.cpp search/tuner/*.cpp search/live/*.cpp
                                         monitor/*.cpp recipe/*.cpp run/*.cpp)
add_library(autotrainer_core SHARED ${core_sources})
add_library(autotrainer::core ALIAS autotrainer_core)
set_target_properties(autotrainer_core PROPERTIES EXPORT_NAME core)
target_compile_features(autotrainer_core PUBLIC cxx_std_20)
target_include_directories(autotrainer_core PUBLIC ${public_headers} PRIVATE .)
target_include_directories(autotrainer_core SYSTEM PRIVATE ${HWLOC_INCLUDE_DIR})
target_link_libraries(autotrainer_core PRIVATE
  autotrainer_spdlog nlohmann_json::nlohmann_json ${HWLOC_LIBRARY} ZLIB::ZLIB yaml-cpp::yaml-cpp
  ${CMAKE_DL_LIBS} Threads::Threads)
set_property(SOURCE base/build.cpp PROPERTY COMPILE_DEFINITIONS
  AUTOTRAINER_VERSION="${PROJECT_VERSION}"
  AUTOTRAINER_TORCH_VERSION="${LIBTORCH_VERSION}"
  AUTOTRAINER_CUDA_VERSION="${AUTOTRAINER_CUDA_VERSION}")
# The core makes decisions and has no inner loop, so more optimization would only slow the build.
target_compile_options(autotrainer_core PRIVATE $<$<CONFIG:Release>:-O1>)
autotrainer_compile_together(autotrainer_core)

if(NOT TARGET autotrainer::torch)
  return()
endif()

# The image pipeline includes nothing of torch's, so the tests can build it with sanitizers too.
function(autotrainer_image_library name)
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/image/*.cpp)
  add_library(${name} OBJECT ${sources})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${name} PUBLIC autotrainer_core autotrainer_codecs autotrainer_hwy
                        ZLIB::ZLIB Threads::Threads)
  target_compile_definitions(${name} PRIVATE
    "HWY_DISABLED_TARGETS=~(HWY_AVX3|HWY_AVX2|HWY_SSE4|HWY_NEON|HWY_EMU128|HWY_SCALAR)")
  autotrainer_compile_together(${name})
  autotrainer_compile_vector_code_apart(${name})
  # The first option gives the same bits on every CPU. The others let loops with choices vectorize.
  target_compile_options(${name} PRIVATE -ffp-contract=off -fno-trapping-math -fno-math-errno)
endfunction()
autotrainer_image_library(autotrainer_image)

# The tests build the kernels with sanitizers too.
function(autotrainer_kernel_library name)
  file(GLOB vector_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/kernels/vector/*.cpp)
  file(GLOB tensor_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/kernels/*.cpp)
  add_library(${name} OBJECT ${vector_sources} ${tensor_sources})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${name} PUBLIC autotrainer::torch autotrainer_hwy)
  # Further instruction sets would lengthen the build, and add nothing that the kernels use.
  target_compile_definitions(${name} PRIVATE
    "HWY_DISABLED_TARGETS=~(HWY_AVX3|HWY_AVX2|HWY_NEON|HWY_EMU128|HWY_SCALAR)")
  autotrainer_compile_together(${name})
  autotrainer_compile_vector_code_apart(${name})
endfunction()
autotrainer_kernel_library(autotrainer_kernels)

file(GLOB torch_sources CONFIGURE_DEPENDS device/*.cpp data/*.cpp parallel/*.cpp
                                          speed/*.cpp speed/techniques/*.cpp train/*.cpp
                                          train/live/*.cpp)
add_library(autotrainer SHARED ${torch_sources})
add_library(autotrainer::autotrainer ALIAS autotrainer)
target_include_directories(autotrainer PRIVATE .)
target_link_libraries(autotrainer PUBLIC autotrainer_core autotrainer::torch
                      $<BUILD_INTERFACE:autotrainer_hwy>  # The tests pick instruction sets.
                      PRIVATE autotrainer_image autotrainer_kernels Threads::Threads)
if(NOT AUTOTRAINER_UNITY OR AUTOTRAINER_UNITY STREQUAL FOLDER)  # A single unit would gain nothing.
  target_precompile_headers(autotrainer PRIVATE <ATen/ATen.h> <torch/nn/module.h>)
endif()

# torch's Gloo back end includes these headers of Gloo's, which torch does not ship.
foreach(header algorithm common/error context rendezvous/store transport/device)
  file(CONFIGURE OUTPUT stand_ins/gloo/${header}.h CONTENT "#include \"parallel/gloo_declarations.h\"\n")
endforeach()
target_include_directories(autotrainer PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/stand_ins)

# Each file of such a folder has a twin in no_<folder> that refuses clearly.
function(autotrainer_optional_sources parent feature)
  if(TARGET autotrainer_${feature})
    target_link_libraries(autotrainer PRIVATE autotrainer_${feature})
  else()
    set(feature no_${feature})
  endif()
  file(GLOB sources CONFIGURE_DEPENDS ${parent}/${feature}/*.cpp)
  target_sources(autotrainer PRIVATE ${sources})
endfunction()

autotrainer_optional_sources(device cuda)
autotrainer_optional_sources(parallel nccl)

autotrainer_compile_together(autotrainer)
