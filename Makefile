PYTHON ?= python3
# Set TORCH=torch for the newest release.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint sanitize portable bench

demo: $(VENV)/.core
	$(BIN)/lockstep generate --model HuggingFaceTB/SmolLM2-135M-Instruct --compile aot --backend cpu \
		--chat --temperature 0 --max-tokens 200 "Why is the sky blue?"

test: $(VENV)/.dev
	$(BIN)/python -m pytest

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Every comparison with the peers, and then the tables and plots of docs/performance.md.
bench: $(VENV)/.bench
	$(BIN)/python -m pytest bench/suites
	$(BIN)/python -m bench
	$(BIN)/python -m bench.render

# Builds the kernels anew under AddressSanitizer and UBSan, whose runtimes Python has to load first.
# ThreadSanitizer needs a program of its own, which is `portable-races`.
KERNEL_TESTS := $(patsubst %,tests/kernels/test_%.py,linear packing attention sample checks)
sanitize: $(VENV)/.dev portable-races
	CXX=g++ LOCKSTEP_CXXFLAGS="-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all" \
		LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(BIN)/python -m pytest --capture=sys $(KERNEL_TESTS)

# Checks the kernels for each instruction set against naive loops. It needs an x86-64 machine and Debian's
# g++-aarch64-linux-gnu and qemu-user. QEMU has no AVX-512, so those targets run only on a CPU that has it.
portable: $(addprefix portable-,x86-64 avx2 avx-vnni avx512 avx512-vnni neon neon-dotprod)

portable-x86-64: TARGET = -march=x86-64
portable-avx2: TARGET = -march=haswell
portable-avx-vnni: TARGET = -march=haswell -mavxvnni
portable-avx512: TARGET = -march=skylake-avx512
portable-avx512-vnni: TARGET = -march=cascadelake
portable-neon: TARGET = -march=armv8-a -static
portable-neon-dotprod: TARGET = -march=armv8.2-a+dotprod -static
portable-races: TARGET = -march=native -O1 -g1 -fsanitize=thread
portable-avx2: NEEDS = avx2
portable-avx-vnni: NEEDS = avx_vnni
portable-avx512: NEEDS = avx512bw
portable-avx512-vnni: NEEDS = avx512_vnni
portable-neon portable-neon-dotprod: CXX = aarch64-linux-gnu-g++
portable-neon portable-neon-dotprod: EMULATOR = qemu-aarch64

portable-%:
	mkdir -p build
	$(CXX) -std=c++20 -O2 -ffp-contract=off -fno-math-errno -pthread $(TARGET) -Ilockstep/kernels/csrc -o build/$@ \
		tests/kernels/portable.cpp $(filter-out %/ops.cpp,$(wildcard lockstep/kernels/csrc/*.cpp))
	$(if $(NEEDS),$(if $(shell grep -wm1 $(NEEDS) /proc/cpuinfo),,@echo "not run: no $(NEEDS) for")) $(EMULATOR) build/$@

$(VENV)/.core: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install "$(TORCH)"
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(BIN)/pip install -e ".[dev]"
	touch $@

# llama-cpp-python compiles llama.cpp for this CPU, which takes a few minutes.
# Peers that need older libraries get a folder each, and share this environment's torch.
$(VENV)/.bench: $(VENV)/.dev
	$(BIN)/pip install -e ".[bench]"
	$(BIN)/pip install --upgrade --target $(VENV)/peers/transformers-4.52 "transformers==4.52.*"
	$(BIN)/pip install --upgrade --target $(VENV)/peers/torchtune blobfile datasets kagglehub omegaconf tiktoken
	$(BIN)/pip install --upgrade --target $(VENV)/peers/torchtune --no-deps torchtune==0.6.1 torchao==0.10.0 torchdata==0.11.0
	touch $@
