# Compiler settings for every target of ours.

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers
                    $<$<BOOL:${AUTOTRAINER_WERROR}>:-Werror>)

# g++ 13 takes any reference that a function returns for one to its temporary argument.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  add_compile_options(-Wno-dangling-reference)
endif()

# g++ compiles large units sooner if it waits for a gigabyte before it collects its garbage.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=1000000>)

find_program(AUTOTRAINER_CCACHE ccache)
if(AUTOTRAINER_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Without this leniency ccache passes over every file that has a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      ${CMAKE_COMMAND} -E env CCACHE_SLOPPINESS=pch_defines,time_macros ${AUTOTRAINER_CCACHE})
endif()

# Compiles the target's files as one unit, or as one for each folder. Every unit spends seconds on
# the same templates of torch, pybind11 and fmt. So a name that is private to a file must be unique
# in its target.
function(autotrainer_compile_together target)
  if(AUTOTRAINER_UNITY)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  endif()
  get_target_property(sources ${target} SOURCES)
  set(group all)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    if(AUTOTRAINER_UNITY STREQUAL FOLDER)
      cmake_path(GET source PARENT_PATH folder)
      cmake_path(GET folder FILENAME group)
    endif()
    set_property(SOURCE "${source}" PROPERTY UNITY_GROUP ${group})
  endforeach()
  # Being included, they would pass for headers, and __FILE__ would be their full paths.
  target_compile_options(${target} PRIVATE "-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/="
                         $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endfunction()
