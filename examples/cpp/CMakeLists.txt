cmake_minimum_required(VERSION 3.25)
project(LowtideExample LANGUAGES CXX)

find_package(Lowtide 0.1 REQUIRED)

add_executable(train train.cc)
target_link_libraries(train PRIVATE Lowtide::optimizer Lowtide::runtime)
