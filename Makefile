# Every target sets up what it needs. `make help` lists them.
PYTHON ?= python3
NEWEST_TORCH := 2.16.0
OLDEST_TORCH := 2.11.0
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

VENV := .venv
OLDEST_VENV := .venv-2.11
BIN := $(VENV)/bin
BUILD := build/dev
PIP_INSTALL := -m pip install --quiet --no-compile --constraint constraints.txt
CXX_FILES = $(shell find core examples flash_attn recompute orttraining python tests -name '*.cc' -o -name '*.h')

BENCHMARKS := levels flash_attention budgets compare bandwidth offload profiler
HOST_BENCHMARKS := warm_start profiler_page plan_scaling architectures
# Runs every benchmark even if one misses a target, then fails with the names of those that did.
run_benchmarks = failed=; for name in $(2); do \
  echo "== $$name"; $(1) benchmarks/$$name.py $(3) || failed="$$failed $$name"; done; \
  test -z "$$failed" || { echo "Failed or missed a target:$$failed"; exit 1; }

# Lets clones in different folders share one compiler cache.
export CCACHE_BASEDIR := $(CURDIR)

.PHONY: help build compile demo test test-oldest sanitize fuzz lint format benchmark packages gpu offline-deps clean
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-13s %s\n", $$1, $$2 }' Makefile

build: compile $(VENV)/.installed ## Build incrementally, and install into .venv as editable

demo: build ## Train a small transformer plain and with a plan
	$(BIN)/lowtide demo --plan configs/layerwise.json

test: build ## Run the C++ and Python tests
	$(BIN)/cmake --build $(BUILD) --parallel $(JOBS)
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure --no-tests=error
	OMP_NUM_THREADS=1 $(BIN)/pytest -n $(JOBS) --maxprocesses 8 --dist worksteal

test-oldest: $(OLDEST_VENV)/.tools ## Run the core tests against the oldest supported PyTorch
	rm -rf build/lib.*
	LOWTIDE_BUILD_DIR=build/oldest $(OLDEST_VENV)/bin/python $(PIP_INSTALL) --no-build-isolation '.[test]'
	OMP_NUM_THREADS=1 $(OLDEST_VENV)/bin/pytest -n $(JOBS) --maxprocesses 8 --dist worksteal -m 'not slow'

sanitize: $(VENV)/.tools ## Run the C++ tests under ASan and UBSan
	$(BIN)/cmake -S . -B build/sanitize -G Ninja -DCMAKE_MAKE_PROGRAM='$(CURDIR)/$(BIN)/ninja' \
	  -DLOWTIDE_RUNTIME=OFF -DLOWTIDE_TESTS=ON -DCMAKE_BUILD_TYPE=Debug \
	  -DCMAKE_CXX_FLAGS='-fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS -g1' -DCMAKE_CXX_FLAGS_DEBUG=
	$(BIN)/cmake --build build/sanitize --parallel $(JOBS)
	$(BIN)/ctest --test-dir build/sanitize --output-on-failure --no-tests=error

fuzz: $(VENV)/.tools ## Fuzz the plan, text and ONNX readers under ASan, for FUZZ_SECONDS each
	PATH='$(CURDIR)/$(BIN)':"$$PATH" sh tests/fuzz/run.sh $(or $(FUZZ_SECONDS),600)

lint: build ## Check format, style and types
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	@echo clang-format; $(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy
	@echo clang-tidy; $(BIN)/python scripts/tidy.py $(BUILD) $(JOBS) $(filter %.cc,$(CXX_FILES))

format: $(VENV)/.installed ## Format all code
	$(BIN)/ruff check --select I --fix --quiet
	$(BIN)/ruff format
	@echo clang-format; $(BIN)/clang-format -i $(CXX_FILES)

benchmark: build ## Run the benchmarks at their small sizes
	@$(call run_benchmarks,$(BIN)/python,$(BENCHMARKS) $(HOST_BENCHMARKS))

packages: build ## Build the sdist and the wheel into dist, and check that they install
	$(BIN)/python scripts/check_packages.py --keep dist

gpu: export PYTHONPATH := $(CURDIR)/build/gpu/site
gpu: ## With this machine's own PyTorch and no network: build, CUDA tests, full-size benchmarks
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU.")'
	rm -rf build/lib.* build/gpu/site
	LOWTIDE_BUILD_DIR=build/gpu $(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --target build/gpu/site .
	$(PYTHON) -m pytest -m cuda
	@$(call run_benchmarks,$(PYTHON),$(BENCHMARKS),--full)

offline-deps: ## Copy Debian's nlohmann_json and protozero into .deps, to take to a machine with no network
	sh scripts/install-system-packages.sh
	mkdir -p .deps/include .deps/share/cmake
	cp -r /usr/include/nlohmann /usr/include/protozero .deps/include
	cp -r /usr/share/cmake/nlohmann_json .deps/share/cmake

clean: ## Remove what was built, and keep the environments
	rm -rf build python/*.egg-info python/lowtide/bin python/lowtide/_C.*.so python/lowtide/_C.torch-version

compile: $(BUILD)/build.ninja
	$(BIN)/cmake --build $(BUILD) --parallel $(JOBS) --target lowtide_python
	@$(BIN)/cmake --install $(BUILD) --component python --prefix python >/dev/null

$(BUILD)/build.ninja: | $(VENV)/.tools
	$(BIN)/cmake -S . -B $(BUILD) -G Ninja -DLOWTIDE_TESTS=ON \
	  -DCMAKE_MAKE_PROGRAM='$(CURDIR)/$(BIN)/ninja' -DPython_EXECUTABLE='$(CURDIR)/$(BIN)/python'

$(VENV)/.installed: pyproject.toml $(VENV)/.tools | $(BUILD)/build.ninja
	LOWTIDE_BUILD_DIR=$(BUILD) $(BIN)/python $(PIP_INSTALL) --no-build-isolation --editable '.[test,integrations,benchmark,lint]' torch==$(NEWEST_TORCH)
	touch $@

$(VENV)/.tools: TORCH := $(NEWEST_TORCH)
$(OLDEST_VENV)/.tools: TORCH := $(OLDEST_TORCH)
$(VENV)/.tools $(OLDEST_VENV)/.tools: constraints.txt Makefile
	PYTHON='$(PYTHON)' sh scripts/install-system-packages.sh
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	@echo "Installing PyTorch $(TORCH) into $(@D). The first time, this takes minutes."
	$(@D)/bin/python $(PIP_INSTALL) torch==$(TORCH) numpy 'setuptools>=77' cmake ninja
	touch $@
