PYTHON ?= python3
# Of the host that the GPU bundle is for.
HOST_PYTHON ?= 3.12
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# Files go in order: xdist would leave those with few tests for last, and some of them are the longest.
PYTEST := $(BIN)/pytest --dist loadfile --no-loadscope-reorder -rsfE
PACKAGES := octavo common kernels scheduler worker
RECORD := protos/released.binpb
CPP := $(wildcard kernels/octavo_kernels/cpu/src/*)

# Without bytecode files, each of the tests' processes would compile its sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-compose lint check-protos record-protos check-install check-spills check-kernels test-gpu bench-gpu gpu-bundle format stubs bench chaos setup clean FORCE

run: setup ## Stream an answer from a private server
	$(BIN)/octavo generate "Explain in two sentences what a compiler does." --temperature 0 --max-tokens 200

# Three processes keep two cores busy, since these tests often wait for a server.
test: setup ## Run the fast tests
	$(PYTEST) --numprocesses 3 -m "not slow"

test-slow: setup ## Run the others: long waits, fuzzing, large models and whole cross products
	$(PYTEST) --numprocesses 2 -m slow

test-compose: setup ## Build both images, and run compose.yaml on a Docker engine
	$(BIN)/pytest tests/compose --verbose --capture=no -rsfE --timeout=1800

lint: setup ## Check style, types, imports and the generated stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python scripts/generate_stubs.py --check

check-protos: ## Lint the protos, and compare them with their record; needs buf
	buf lint protos
	buf breaking protos --against $(RECORD)
	@buf breaking $(RECORD) --against protos --config protos/buf.yaml >/dev/null || \
		{ echo "The protos have grown: run 'make record-protos'."; exit 1; }

record-protos: ## Add what is new in the protos to the record, unless it breaks anything
	buf breaking protos --against $(RECORD)
	buf build protos --exclude-source-info --output $(RECORD)

check-install: setup ## Install in clean environments, as users do, and generate from each
	$(BIN)/python scripts/check_install.py

check-spills: setup ## Read the C++ kernels' hot loops for spills, on x86-64 and cross-compiled for Arm
	$(BIN)/python scripts/check_spills.py

check-kernels: setup ## Compile every Triton kernel for sm_80, sm_89, sm_90 and sm_100; needs no GPU
	$(BIN)/python -m scripts.compile_kernels.check

test-gpu: setup ## Run the kernel and end-to-end checks on a GPU
	$(BIN)/python -c "import sys, torch; sys.exit(not torch.cuda.is_available() and 'No GPU found.')"
	$(BIN)/pytest tests/backends tests/models tests/quantization tests/worker -k triton
	$(BIN)/pytest tests/gpu

bench-gpu: setup ## Measure a GPU against its own ceilings; downloads nothing
	$(BIN)/python -m benchmarks.gpu

gpu-bundle: setup ## Pack those checks and benchmarks for a GPU host with no network
	$(BIN)/python scripts/gpu_bundle/build.py --python-version $(HOST_PYTHON)

format: setup
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CPP)

stubs: setup ## Regenerate the protobuf and C++ stubs
	$(BIN)/python scripts/generate_stubs.py

bench: setup build/peers/ready ## Time the standard loads, beside llama.cpp and OpenVINO
	$(BIN)/python -m benchmarks.compare

build/peers/ready: benchmarks/peers/setup.sh
	$< build/peers HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolLM2-360M-Instruct
	@touch $@

chaos: setup ## Disturb a fleet and its scheduler for ten minutes, and check every answer
	$(BIN)/python -m tests.chaos

setup: .venv/installed

clean:
	rm -rf .venv build

.venv/tools: pyproject.toml constraints.txt
	@echo "Setting up .venv; the first time takes a few minutes."
	$(PYTHON) -m venv .venv
	$(PIP) pip
	$(PIP) --group build --group dev
	@touch $@

# An editable install misses changed C++ and moved modules, so either one reinstalls.
.venv/modules: .venv/tools FORCE
	@find $(PACKAGES) -name '*.py' | sort > $@.new
	@cmp -s $@.new $@ || cp $@.new $@

.venv/installed: .venv/tools .venv/modules CMakeLists.txt $(CPP)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation --editable .
	@touch $@
