# Tensors cross with torch's own pybind11, and both modules must share it to share their types.
if(EXISTS "${LIBTORCH_INCLUDE_DIR}/pybind11/pybind11.h")
  set(pybind11_headers "${LIBTORCH_INCLUDE_DIR}")
else()
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import pybind11; print(pybind11.get_include())"
                  OUTPUT_VARIABLE pybind11_headers OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT pybind11_headers)
    message(FATAL_ERROR "pybind11 was not found. Run pip install pybind11.")
  endif()
endif()

add_custom_target(python_modules)

function(autotrainer_module name optimization)
  Python_add_library(${name} MODULE WITH_SOABI ${ARGN})
  target_include_directories(${name} SYSTEM PRIVATE "${pybind11_headers}")
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(${name} PRIVATE -fvisibility=hidden ${optimization})
  autotrainer_compile_together(${name})
  add_dependencies(python_modules ${name})
endfunction()

# Bindings are slow to optimize. Those of _torch run in every step, and few of _core do.
autotrainer_module(_core -Og core_module.cpp base.cpp system.cpp plan.cpp techniques.cpp launch.cpp
                   search.cpp live.cpp loader_search.cpp recipe.cpp epoch_loop.cpp runs.cpp
                   run_sequence.cpp)
target_link_libraries(_core PRIVATE autotrainer_core)

if(TARGET autotrainer)
  autotrainer_module(_torch -O1 torch_module.cpp device.cpp data.cpp image.cpp parallel.cpp train.cpp
                     monitor.cpp fused_step.cpp layout_pass.cpp marks.cpp snapshots.cpp collate.cpp
                     image_steps.cpp image_jobs.cpp)
  find_library(torch_python torch_python PATHS "${LIBTORCH_ROOT}/lib" "${LIBTORCH_LIBRARY_DIR}"
               NO_DEFAULT_PATH NO_CACHE REQUIRED)
  target_link_libraries(_torch PRIVATE autotrainer "${torch_python}")
endif()
