cmake_minimum_required(VERSION 3.16)
project(overlap C)

find_package(outboard 0.1 REQUIRED)

add_executable(overlap overlap.c)
target_link_libraries(overlap PRIVATE outboard::outboard)

add_executable(overlap-static overlap.c)
target_link_libraries(overlap-static PRIVATE outboard::static)
