PYTHON ?= python3
# Set TORCH=torch for the newest release.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := .venv-oldest
DEMO := lockstep generate --model HuggingFaceTB/SmolLM2-135M-Instruct --compile aot --backend cpu \
	--chat --temperature 0 --max-tokens 200 "Why is the sky blue?"

# Each worker takes whole files, whose tests share fixtures, in the order that tests/conftest.py gives them.
WORKERS ?= 2
BY_FILE := -n $(WORKERS) --dist loadfile --no-loadscope-reorder
# The tests start a hundred interpreters, which should not each compile the same modules.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test builds large lint wheel oldest gpu-check sanitize portable bench

demo: $(VENV)/.core
	$(BIN)/$(DEMO)

test: $(VENV)/.dev
	$(BIN)/python -m pytest $(BY_FILE) -m "not large and not builds"

# These build the kernels for other processors, for GPUs, with another compiler and into a wheel.
builds: $(VENV)/.dev
	$(BIN)/python -m pytest -n $(WORKERS) --dist loadgroup -m "builds and not large"

# These download 9 GB of weights, need 16 GB of memory, and compile a step for every recent family.
large: $(VENV)/.dev
	$(BIN)/python -m pytest -m large

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The wheel is for this machine's platform. `cibuildwheel` builds ones that can be published.
wheel:
	$(PYTHON) -m pip wheel --no-deps --wheel-dir dist .

# This runs the demo and the tests below with the lowest version of every dependency that pyproject.toml allows.
OLDEST_TESTS := tests/kernels tests/models tests/exactness tests/gpu_check $(wildcard tests/engine/test_step_*.py) \
	$(wildcard tests/engine/test_triton_*.py) tests/engine/test_self_check.py \
	tests/engine/test_backends.py tests/engine/test_constraints.py tests/apps
oldest: $(OLDEST)/.floors
	$(OLDEST)/bin/python tests/floors.py --check
	$(OLDEST)/bin/$(DEMO)
	$(OLDEST)/bin/python -m pytest $(BY_FILE) $(OLDEST_TESTS)

# This runs from the checkout and installs nothing. Unless PYTHON is given, it prefers the Python of $(VENV).
OUTPUT ?= build/gpu-check
ifeq ($(origin PYTHON),file)
gpu-check: PYTHON := $(or $(wildcard $(BIN)/python),$(PYTHON))
endif
gpu-check:
	$(PYTHON) -m bench.gpu_check --output "$(OUTPUT)"

# The comparisons of a full run, and then the tables and plots of docs/performance.md.
bench: $(VENV)/.bench
	$(BIN)/python -m pytest bench/suites
	$(BIN)/python -m bench
	$(BIN)/python -m bench.render

# Builds the kernels anew under AddressSanitizer and UBSan, whose runtimes Python has to load first.
# ThreadSanitizer needs a program of its own, which is `portable-races`.
# test_checks.py calls every op. The engine's tests add whole models, adapters, threads and a package's entry points.
KERNEL_TESTS := $(patsubst %,tests/kernels/test_%.py,linear packing attention convolution experts delta_rule sample \
	resample checks programs functions) \
	$(patsubst %,tests/engine/test_%.py,adapters dola int8_cache thread_counts) \
	tests/models/test_quantize.py tests/exactness/test_golden.py::test_this_checkout
sanitize: $(VENV)/.dev portable-races
	CXX=g++ LOCKSTEP_CXXFLAGS="-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all" \
		LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(BIN)/python -m pytest --capture=sys -k "not triton" -m "not large and not hub" \
		$(KERNEL_TESTS)

# Checks the kernels for each instruction set against naive loops. It needs an x86-64 machine and Debian's
# g++-aarch64-linux-gnu and qemu-user. QEMU has no AVX-512, so those targets run only on a CPU that has it.
# A target that this CPU cannot run is only compiled, and `make portable` fails with its name once the others have run.
# PORTABLE chooses the targets, as in `make portable PORTABLE="x86-64 avx2 neon"`.
PORTABLE ?= x86-64 avx2 avx-vnni avx512 neon neon-dotprod
NEEDS.avx2 := avx2
NEEDS.avx-vnni := avx_vnni
NEEDS.avx512 := avx512_vnni
unsupported = $(if $(NEEDS.$1),$(if $(shell grep -wm1 $(NEEDS.$1) /proc/cpuinfo),,$1))
SKIPPED = $(strip $(foreach target,$(PORTABLE),$(call unsupported,$(target))))

# A skipped target fails at once if it was asked for alone. Under `portable`, the failure waits until the end.
SKIP_STATUS = 1
portable: SKIP_STATUS = 0
portable: $(addprefix portable-,$(PORTABLE))
	$(if $(SKIPPED),@echo "Skipped on this CPU: $(SKIPPED). Set PORTABLE to choose the targets." >&2; exit 1)

portable-x86-64: TARGET = -march=x86-64
portable-avx2: TARGET = -march=x86-64-v3
portable-avx-vnni: TARGET = -march=x86-64-v3 -mavxvnni
portable-avx512: TARGET = -march=x86-64-v4 -mavx512vnni
portable-neon: TARGET = -march=armv8-a -static
portable-neon-dotprod: TARGET = -march=armv8.2-a+dotprod -static
portable-races: TARGET = -march=native -O1 -g1 -fsanitize=thread
portable-neon portable-neon-dotprod: CXX = aarch64-linux-gnu-g++
portable-neon portable-neon-dotprod: EMULATOR = qemu-aarch64

portable-%:
	$(if $(TARGET),,$(error $* is not a portable target))
	mkdir -p build
	$(CXX) -std=c++20 -O2 -ffp-contract=off -fno-math-errno -pthread $(TARGET) -Ilockstep/kernels/cpu/csrc -o build/$@ \
		tests/kernels/portable.cpp $(wildcard lockstep/kernels/cpu/csrc/*.cpp)
	$(if $(call unsupported,$*),@echo "Skipped $*: this CPU lacks $(NEEDS.$*)." >&2; exit $(SKIP_STATUS),$(EMULATOR) build/$@)

$(VENV)/.core: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install "$(TORCH)"
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(BIN)/pip install -e ".[dev]"
	touch $@

# The stamp is named after the interpreter, so that another PYTHON starts the environment afresh.
$(OLDEST)/.$(notdir $(PYTHON)):
	$(PYTHON) -m venv --clear $(OLDEST)
	touch $@

# Without build isolation, Lockstep is built by the oldest setuptools too.
$(OLDEST)/.floors: $(OLDEST)/.$(notdir $(PYTHON)) pyproject.toml tests/floors.py
	$(OLDEST)/bin/python tests/floors.py > $(OLDEST)/floors.txt
	$(OLDEST)/bin/pip install --no-compile -c $(OLDEST)/floors.txt setuptools
	$(OLDEST)/bin/pip install --no-compile -c $(OLDEST)/floors.txt --no-build-isolation -e ".[test]"
	touch $@

# llama-cpp-python compiles llama.cpp for this CPU, which takes a few minutes.
# mistral.rs gets a folder of its own, which only its side has on the path.
$(VENV)/.bench: $(VENV)/.dev
	$(BIN)/pip install -e ".[bench]"
	$(BIN)/pip install --upgrade --target $(VENV)/peers/mistralrs mistralrs
	touch $@
