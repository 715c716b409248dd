# Makes the imported target autotrainer_cuda where torch has CUDA and a toolkit's headers match it,
# and autotrainer_nccl where NCCL's header is there too.
# We call CUDA only through torch, so we link none of the toolkit's libraries.

set(obstacle "")
if(NOT AUTOTRAINER_CUDA)
  set(obstacle "AUTOTRAINER_CUDA is OFF")
elseif(NOT EXISTS "${LIBTORCH_LIBRARY_DIR}/libtorch_cuda.so")
  set(obstacle "this torch is built for the CPU only")
else()
  find_package(CUDAToolkit QUIET)
  file(STRINGS "${LIBTORCH_LIBRARY_DIR}/libc10_cuda.so" runtime
       REGEX "^libcudart.*\\.so\\.[0-9]+" LIMIT_COUNT 1)
  string(REGEX REPLACE ".*\\.so\\.([0-9]+).*" "\\1" torch_cuda "${runtime}")
  if(NOT CUDAToolkit_FOUND)
    set(obstacle "there is no CUDA toolkit")
  elseif(NOT CUDAToolkit_VERSION_MAJOR EQUAL torch_cuda)
    set(obstacle "the toolkit is CUDA ${CUDAToolkit_VERSION_MAJOR} and torch has ${torch_cuda}")
  elseif(CUDAToolkit_VERSION VERSION_LESS 12.4)
    # With older headers, torch's CUDAGraph would have another size than in its library.
    set(obstacle "the toolkit is CUDA ${CUDAToolkit_VERSION}, and 12.4 is the least")
  endif()
endif()

if(NOT obstacle)
  set(AUTOTRAINER_CUDA_VERSION "${torch_cuda}")
  add_library(autotrainer_cuda INTERFACE IMPORTED)
  target_include_directories(autotrainer_cuda INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
  # First that of the NCCL which torch loads, as the layout of its classes follows the version.
  find_path(nccl_headers nccl.h HINTS "${LIBTORCH_ROOT}/../nvidia/nccl/include"
            "${LIBTORCH_INCLUDE_DIR}" ${CUDAToolkit_INCLUDE_DIRS} NO_CACHE)
  if(nccl_headers)
    add_library(autotrainer_nccl INTERFACE IMPORTED)
    target_include_directories(autotrainer_nccl INTERFACE "${nccl_headers}")
  else()
    message(STATUS "autotrainer: without NCCL for C++, as nccl.h was not found")
  endif()
elseif(AUTOTRAINER_CUDA AND NOT AUTOTRAINER_CUDA STREQUAL "AUTO")
  message(FATAL_ERROR "The CUDA code cannot be built: ${obstacle}. Install a CUDA torch and a "
                      "toolkit of its major version, from 12.4, or set AUTOTRAINER_CUDA=AUTO.")
else()
  message(STATUS "autotrainer: without CUDA graphs and NCCL for C++, as ${obstacle}")
endif()
