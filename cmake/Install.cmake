# The component "cpp" is the CMake package, "python" is the Python package's native half, and
# "bundle", installed over that, frees it from this machine for a wheel.

include(CMakePackageConfigHelpers)

set(libraries autotrainer_core)
if(TARGET autotrainer)
  list(APPEND libraries autotrainer)
endif()

install(TARGETS ${libraries} EXPORT autotrainer LIBRARY DESTINATION lib COMPONENT cpp)
install(DIRECTORY include/autotrainer DESTINATION include COMPONENT cpp)

set(package lib/cmake/autotrainer)
install(EXPORT autotrainer NAMESPACE autotrainer:: FILE autotrainerTargets.cmake
        DESTINATION ${package} COMPONENT cpp)
set(links_torch_cuda OFF)
if(EXISTS "${LIBTORCH_LIBRARY_DIR}/libtorch_cuda.so")
  set(links_torch_cuda ON)
endif()
configure_file(cmake/autotrainerConfig.cmake.in autotrainerConfig.cmake @ONLY)
write_basic_package_version_file(autotrainerConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/autotrainerConfig.cmake
              ${PROJECT_BINARY_DIR}/autotrainerConfigVersion.cmake cmake/LibTorch.cmake
        DESTINATION ${package} COMPONENT cpp)

if(AUTOTRAINER_PYTHON)
  list(APPEND libraries _core)
  if(TARGET _torch)
    list(APPEND libraries _torch)
  endif()
  install(TARGETS ${libraries} LIBRARY DESTINATION autotrainer COMPONENT python EXCLUDE_FROM_ALL)

  list(TRANSFORM libraries REPLACE ".+" "$<TARGET_FILE:\\0>" OUTPUT_VARIABLE built_files)
  # One file of each library that may be used as headers alone, to find its licence by.
  set(compiled_in "${SPDLOG_INCLUDE_DIR}/spdlog/spdlog.h" "${nlohmann_json_CONFIG}" ${fmt_CONFIG})
  file(READ cmake/Bundle.cmake.in script)
  string(CONFIGURE "${script}" script @ONLY)
  install(CODE "${script}" COMPONENT bundle EXCLUDE_FROM_ALL)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cmake/Bundle.cmake.in)
endif()
