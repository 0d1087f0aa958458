PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD := build/editable
SOURCES = $(shell find include src bindings tools tests/cpp examples/cpp -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# Version 22 skips the system's headers, and takes a third of 14's time.
CLANG_TIDY ?= $(shell command -v clang-tidy-22 || echo clang-tidy)

# STRICT=ON turns compiler warnings into errors.
STRICT ?= OFF
INSTALL = PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install --quiet --no-build-isolation \
	-Cbuild-dir=$(BUILD) -Ccmake.define.MXFOUR_STRICT=$(STRICT)

.PHONY: demo test build build-tests example lint format

demo: build
	$(BIN)/python examples/demo.py $(MODEL)

test: example
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

build: $(VENV)/ready
	@echo "Building mxfour; the first time takes a few minutes."
	$(INSTALL) -Ccmake.define.MXFOUR_TESTS=OFF --editable .
	@command -v nvcc > /dev/null || echo "nvcc is not on the PATH, so this build may be for the CPU only."

build-tests: $(VENV)/ready
	@echo "Building mxfour and its tests; the first time takes a few minutes."
	$(INSTALL) -Ccmake.define.MXFOUR_TESTS=ON --editable '.[dev]'

# As a C++ user would build it: against an installed copy.
example: build-tests
	$(BIN)/cmake --install $(BUILD) --component library --prefix build/installed > /dev/null
	$(BIN)/cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=$(abspath build/installed)
	$(BIN)/cmake --build build/example

lint: example
	clang-format --dry-run --Werror $(SOURCES)
	@# nvcc 12.6 loses the template parameters of a lambda that has no parentheses.
	! grep -nE '\]<[^()]*> *\{' $(filter src/cuda/%,$(SOURCES))
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	printf '%s\n' $(filter-out examples/%,$(filter %.cpp,$(SOURCES))) \
		| xargs -P "$$(nproc)" -n 1 nice $(CLANG_TIDY) --quiet -p $(BUILD)
	$(CLANG_TIDY) --quiet -p build/example examples/cpp/*.cpp

format: $(VENV)/ready
	clang-format -i $(SOURCES)
	$(BIN)/ruff format

$(VENV)/ready:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet 'cmake>=3.25' ninja nlohmann-json==3.12.0 'scikit-build-core>=0.11' 'torch>=2.10'
	touch $@
