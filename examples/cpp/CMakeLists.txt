cmake_minimum_required(VERSION 3.22)
project(digits LANGUAGES CXX)

find_package(autotrainer REQUIRED)

foreach(program digits distributed)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE autotrainer::autotrainer)
endforeach()
