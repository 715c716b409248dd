# Makes the imported target autotrainer::torch from a wheel, a conda package or an unpacked
# LibTorch. Torch's own CMake package would refuse a CUDA build where there is no CUDA toolkit.
#
# It takes the first of TORCH_ROOT, a LibTorch in CMAKE_PREFIX_PATH, the function's argument,
# Python's torch and the system's, and sets LIBTORCH_ROOT, LIBTORCH_VERSION, LIBTORCH_LIBRARY_DIR
# and LIBTORCH_INCLUDE_DIR.

function(_autotrainer_python_torch result)
  if(NOT Python_EXECUTABLE)
    find_package(Python QUIET COMPONENTS Interpreter)
  endif()
  set(locate "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${locate}"
                  OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

function(_autotrainer_torch_root result usual)
  set(root "${TORCH_ROOT}")
  if(NOT root)
    set(root "$ENV{TORCH_ROOT}")
  endif()
  foreach(prefix IN LISTS CMAKE_PREFIX_PATH)
    string(REGEX REPLACE "/share/cmake/?$" "" prefix "${prefix}")  # torch.utils.cmake_prefix_path
    # Python's modules must have Python's torch, and not whichever lies in a prefix.
    if(NOT root AND NOT AUTOTRAINER_PYTHON AND EXISTS "${prefix}/lib/libtorch_cpu.so")
      set(root "${prefix}")
    endif()
  endforeach()
  if(NOT root AND EXISTS "${usual}")
    set(root "${usual}")
  elseif(NOT root)
    _autotrainer_python_torch(root)
  endif()
  set(${result} "${root}" PARENT_SCOPE)
endfunction()

function(autotrainer_find_libtorch)
  _autotrainer_torch_root(root "${ARGN}")
  if(root)
    get_filename_component(root "${root}" ABSOLUTE)
    set(where PATHS "${root}" NO_DEFAULT_PATH)
    # Conda keeps the headers and libraries in its prefix, four folders above the package. Through
    # the package's links it would not find the prefix's libraries, nor we its newer libstdc++.
    get_filename_component(prefix "${root}/../../../.." ABSOLUTE)
    if(EXISTS "${root}/version.py" AND IS_SYMLINK "${root}/lib/libtorch_cpu.so")
      list(INSERT where 1 "${prefix}")
    elseif(EXISTS "${root}/version.py")
      list(INSERT where 2 "${prefix}")
    endif()
  endif()
  set(api torch/csrc/api/include)
  find_path(headers ${api}/torch/version.h ${where} PATH_SUFFIXES include NO_CACHE)
  find_library(torch_cpu torch_cpu ${where} PATH_SUFFIXES lib NO_CACHE)
  if(NOT headers OR NOT torch_cpu)
    return()
  endif()
  get_filename_component(libraries "${torch_cpu}" DIRECTORY)
  file(STRINGS "${headers}/${api}/torch/version.h" version REGEX "#define TORCH_VERSION_[MP].* [0-9]+")
  if(NOT version)
    file(STRINGS "${headers}/torch/headeronly/version.h" version REGEX "#define TORCH_VERSION_[MP].* [0-9]+")
  endif()
  string(REGEX MATCHALL "[0-9]+" version "${version}")
  list(JOIN version "." version)

  if(NOT TARGET autotrainer::torch)
    add_library(autotrainer::torch INTERFACE IMPORTED)
    target_include_directories(autotrainer::torch INTERFACE "${headers}" "${headers}/${api}")
    target_compile_features(autotrainer::torch INTERFACE cxx_std_20)
    file(GLOB back_ends "${libraries}/libtorch.so" "${libraries}/libtorch_cuda.so"
         "${libraries}/libc10_cuda.so")
    # The linker must keep all, even unused: back ends register themselves when they are loaded, and
    # what a program leaves out, libautotrainer would load from the torch that it was built with.
    # libstdc++ comes first, as PyPI's torch 2.9 exports a std::filesystem::remove_all that crashes.
    target_link_libraries(autotrainer::torch INTERFACE "-Wl,--push-state,--no-as-needed,-lstdc++"
      ${back_ends} "${torch_cpu}" "${libraries}/libc10.so" "-Wl,--pop-state")
    # Torch's CUDA libraries need the driver's, which a build machine need not have.
    target_link_options(autotrainer::torch INTERFACE "LINKER:--allow-shlib-undefined")
  endif()
  get_filename_component(found_root "${libraries}" DIRECTORY)
  if(NOT root)
    set(root "${found_root}")
  endif()
  set(LIBTORCH_ROOT "${root}" PARENT_SCOPE)
  set(LIBTORCH_VERSION "${version}" PARENT_SCOPE)
  set(LIBTORCH_LIBRARY_DIR "${libraries}" PARENT_SCOPE)
  set(LIBTORCH_INCLUDE_DIR "${headers}" PARENT_SCOPE)
endfunction()
