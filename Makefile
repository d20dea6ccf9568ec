PYTHON ?= python3
VENV ?= .venv
PINS ?= requirements/pinned.txt
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue? Answer in two sentences.
MARKERS ?= not slow
OUT ?= results
BASELINE := perf/baselines/counters.json
PREDICTED_BASELINE := perf/baselines/predicted.json

READY := $(VENV)/.ready
BIN := $(VENV)/bin
OLDEST := VENV=.venv-oldest PINS=requirements/oldest.txt
FLASHINFER := .venv-oldest/flashinfer
MARKED_GPU = $(shell grep -rl --include='test_*.py' mark.gpu tests | sort)
# One test of this file takes a quarter of the stand-in's time. It starts early, so that no core waits for it at the end.
LONGEST := tests/cuda/test_generation.py
GPU_TEST_FILES = $(LONGEST) $(filter-out $(LONGEST),$(filter tests/cuda/%,$(MARKED_GPU))) $(filter-out tests/cuda/%,$(MARKED_GPU))

.PHONY: setup setup-cuda run test test-all test-oldest test-cuda lint counters accept-counters predicted accept-predicted gpu

setup: $(READY)

# FlashInfer comes without its dependencies, so it imports only in its own tests: see $(FLASHINFER) below.
# The other two are never imported. Tests read the published configs of one, and the chat templates of the other.
$(READY): pyproject.toml $(PINS)
	@test -d src/tritium/kernels || { echo "src/tritium needs its symbolic links: clone with core.symlinks=true"; exit 2; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(INSTALL_FLAGS) --constraint $(PINS) --editable '.[dev]'
	$(BIN)/pip install --quiet $(INSTALL_FLAGS) --constraint requirements/pinned.txt --no-deps flashinfer-python aiconfigurator-core trl
	touch $@

run: $(READY)
	$(BIN)/tritium generate --model '$(MODEL)' "$$PROMPT"
export PROMPT

# Only a profiler reads a kernel's line numbers, and Triton builds faster without them.
test test-cuda counters accept-counters predicted accept-predicted: export TRITON_DISABLE_LINE_INFO = 1

# Two tests run at once, so a thread that spins while it waits would take the other's core.
test test-cuda: export OMP_WAIT_POLICY = passive

# Tests start many processes, and where Python may not write bytecode each would compile the package anew.
COMPILE_ALL := -m compileall -q batch compiler kernels models perf src/tritium
PYTEST := -m pytest -q -n 2 --dist worksteal $(PYTEST_FLAGS)

test: $(READY)
	$(BIN)/python $(COMPILE_ALL)
	$(BIN)/python $(PYTEST) -m '$(MARKERS)'

test-all:
	$(MAKE) --keep-going --jobs=1 test test-cuda MARKERS= PYTEST_FLAGS='--all $(PYTEST_FLAGS)'

test-oldest:
	$(MAKE) test $(OLDEST)

# What FlashInfer needs to import, and its newest supported release. Only its tests put these on the path.
INSTALL_APART := .venv-oldest/bin/pip install --quiet --no-deps --constraint requirements/flashinfer.txt --target
$(FLASHINFER)/.ready: requirements/flashinfer.txt
	rm -rf $(FLASHINFER)
	$(INSTALL_APART) $(FLASHINFER)/dependencies apache-tvm-ffi nvidia-ml-py
	$(INSTALL_APART) $(FLASHINFER)/newest --no-compile flashinfer-python
	touch $@

# The oldest torch is a CUDA build, which the stand-in needs.
setup-cuda:
	$(MAKE) setup $(OLDEST)
	$(MAKE) $(FLASHINFER)/.ready

test-cuda: setup-cuda
	.venv-oldest/bin/python $(COMPILE_ALL)
	PYTHONPATH=tests .venv-oldest/bin/python -m standin_cuda .venv-oldest/bin/python $(PYTEST) -m gpu $(GPU_TEST_FILES)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

counters: $(READY) | $(OUT)
	$(BIN)/tritium bench counters --output $(OUT)/counters.json > /dev/null
	$(BIN)/tritium compare $(BASELINE) $(OUT)/counters.json || { echo "If that is meant: make accept-counters"; exit 1; }

accept-counters: $(READY)
	$(BIN)/tritium bench counters --output $(BASELINE) > /dev/null

predicted: $(READY) | $(OUT)
	$(BIN)/tritium bench predicted --output $(OUT)/predicted.json > /dev/null
	$(BIN)/tritium compare $(PREDICTED_BASELINE) $(OUT)/predicted.json || { echo "If that is meant: make accept-predicted"; exit 1; }

accept-predicted: $(READY)
	$(BIN)/tritium bench predicted --output $(PREDICTED_BASELINE) > /dev/null
	$(BIN)/python -m tritium.perf.predicted.table $(PREDICTED_BASELINE) docs/performance.md

$(OUT):
	mkdir -p $@

# The GPU targets install and download nothing: without a $(VENV) they use $(PYTHON) as it is. See docs/gpu-run.md.
GPU_RUN = PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) \
	-m tritium.perf.gpu_run --output '$(OUT)' $(GPU_FLAGS)

gpu:
	$(GPU_RUN) $(or $(PARTS),first)

# One part, such as gpu-ncu, or a group of them: gpu-all or gpu-check.
gpu-%:
	$(GPU_RUN) $*
