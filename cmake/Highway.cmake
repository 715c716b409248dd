# Finds Highway, our one way of choosing an instruction set, and makes the target autotrainer_hwy.

find_path(hwy_INCLUDE_DIR hwy/highway.h HINTS "${core_prefix}/include")
find_library(hwy_LIBRARY hwy HINTS "${core_prefix}/lib")
autotrainer_need(hwy_INCLUDE_DIR Highway libhwy-dev libhwy)
autotrainer_need(hwy_LIBRARY Highway libhwy-dev libhwy)
get_filename_component(hwy_folder "${hwy_LIBRARY}" DIRECTORY)

add_library(autotrainer_hwy INTERFACE IMPORTED)
target_include_directories(autotrainer_hwy INTERFACE "${hwy_INCLUDE_DIR}")
target_link_libraries(autotrainer_hwy INTERFACE "${hwy_LIBRARY}")

# Highway includes a file of vector code again for each instruction set, so such a file must be
# compiled by itself. This finds them among a target's sources.
function(autotrainer_compile_vector_code_apart target)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    file(STRINGS "${source}" is_vector_code REGEX "hwy/foreach_target.h")
    if(is_vector_code)
      set_source_files_properties("${source}" PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                                  SKIP_PRECOMPILE_HEADERS ON)
    endif()
  endforeach()
endfunction()
