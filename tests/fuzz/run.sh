#!/bin/sh
# Usage: run.sh SECONDS [plan] [text] [onnx]
# Fuzzes each reader in turn, seeded from the project's own files. What it finds is in build/fuzz.
set -eu
cd "$(dirname "$0")/../.."
seconds=$1
shift
[ $# -gt 0 ] || set -- plan text onnx

# Older releases of clang cannot compile libstdc++'s ranges.
[ -n "${FUZZ_CXX:-}" ] || sh scripts/install-system-packages.sh clang-19 libclang-rt-19-dev llvm-19
cmake -S . -B build/fuzz -G Ninja -DLOWTIDE_RUNTIME=OFF -DLOWTIDE_FUZZ=ON -DLOWTIDE_WERROR=OFF \
  -DCMAKE_CXX_COMPILER="${FUZZ_CXX:-clang++-19}" -DCMAKE_CXX_FLAGS_RELEASE='-O1 -gline-tables-only' \
  -DCMAKE_CXX_FLAGS='-fsanitize=address,fuzzer-no-link -D_GLIBCXX_ASSERTIONS' >/dev/null

for name in "$@"; do
  cmake --build build/fuzz --target "fuzz_$name"
  corpus=build/fuzz/corpus/$name
  mkdir -p "$corpus"
  case $name in
    plan) cp configs/*.json tests/samples/plan_*.json "$corpus" ;;
    text) cp tests/samples/*.txt "$corpus" ;;
    onnx) cp tests/samples/*.onnx "$corpus" ;;
  esac
  "build/fuzz/tests/fuzz/fuzz_$name" "$corpus" -max_total_time="$seconds" -timeout=20 \
    -malloc_limit_mb=256 -print_final_stats=1 -artifact_prefix="build/fuzz/$name-"
done
