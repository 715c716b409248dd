# Two components: "cpp" is the CMake package, and "python" is what goes into the wheel.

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
endif()
