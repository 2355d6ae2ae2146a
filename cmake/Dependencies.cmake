# nlohmann_json, protozero, CLI11 and GoogleTest: from the system, else from a pinned download.
include(FetchContent)

# A machine with no network finds in .deps what `make offline-deps` put there.
find_package(nlohmann_json 3.11 QUIET PATHS ${PROJECT_SOURCE_DIR}/.deps)
if(NOT nlohmann_json_FOUND)
  FetchContent_Declare(nlohmann_json SYSTEM
    URL https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz
    URL_HASH SHA256=d6c65aca6b1ed68e7a182f4757257b107ae403032760ed6ef121c9d55e81757d)
  FetchContent_MakeAvailable(nlohmann_json)
endif()

find_path(PROTOZERO_INCLUDE_DIR protozero/pbf_reader.hpp PATHS ${PROJECT_SOURCE_DIR}/.deps/include)
if(NOT PROTOZERO_INCLUDE_DIR)
  # Only its headers are wanted, and naming their folder keeps its own build out.
  FetchContent_Declare(protozero SOURCE_SUBDIR include
    URL https://github.com/mapbox/protozero/archive/refs/tags/v1.7.1.tar.gz
    URL_HASH SHA256=27e0017d5b3ba06d646a3ec6391d5ccc8500db821be480aefd2e4ddc3de5ff99)
  FetchContent_MakeAvailable(protozero)
  set(PROTOZERO_INCLUDE_DIR ${protozero_SOURCE_DIR}/include)
endif()

find_path(CLI11_INCLUDE_DIR CLI/App.hpp PATHS ${PROJECT_SOURCE_DIR}/.deps/include)
if(NOT CLI11_INCLUDE_DIR)
  FetchContent_Declare(cli11 SOURCE_SUBDIR include
    URL https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz
    URL_HASH SHA256=f2d893a65c3b1324c50d4e682c0cdc021dd0477ae2c048544f39eed6654b699a)
  FetchContent_MakeAvailable(cli11)
  set(CLI11_INCLUDE_DIR ${cli11_SOURCE_DIR}/include)
endif()

if(LOWTIDE_TESTS)
  # GoogleMock is packaged apart from GoogleTest, and the two must be of one release.
  find_path(GMOCK_INCLUDE_DIR gmock/gmock.h)
  if(GMOCK_INCLUDE_DIR)
    find_package(GTest 1.12 CONFIG QUIET)
  endif()
  if(NOT GTest_FOUND)
    set(INSTALL_GTEST OFF)
    FetchContent_Declare(googletest SYSTEM
      URL https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz
      URL_HASH SHA256=8ad598c73ad796e0d8280b082cebd82a630d73e73cd3c70057938a6501bba5d7)
    FetchContent_MakeAvailable(googletest)
  endif()
endif()
