cmake_minimum_required(VERSION 3.22)
project(benchmarks LANGUAGES CXX)

find_package(autotrainer REQUIRED)

add_executable(rank rank.cpp)
target_link_libraries(rank PRIVATE autotrainer::autotrainer)
