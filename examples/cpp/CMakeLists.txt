cmake_minimum_required(VERSION 3.22)
project(digits LANGUAGES CXX)

find_package(autotrainer REQUIRED)

add_executable(digits digits.cpp)
target_link_libraries(digits PRIVATE autotrainer::autotrainer)
