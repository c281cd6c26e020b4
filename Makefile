# PYTHON=INTERPRETER overrides the release in .python-version, and gpu-check's python3.
TESTED_VERSION := $(shell cat .python-version)
VENV_PYTHON := $(or $(PYTHON),python$(TESTED_VERSION))
PRINT_VERSION := -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null
VERSION := $(shell $(VENV_PYTHON) $(PRINT_VERSION))
# The stamp of an installed extra. It names the version, so another Python's .venv never has it.
INSTALLED := .venv/installed-$(VERSION)
BIN := .venv/bin
NUMBA := .venv/numba-$(VERSION)
DATA ?= ../shared/data/wiki
STEP = $(BIN)/python benchmarks/step.py --data $(DATA)
ONCE := --warm-up 0 --steps 1
LARGER := HuggingFaceTB/SmolLM2-360M-Instruct

# Packages are installed uncompiled, so bytecode must be kept or each process compiles torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install-dev test lint pytest bench study gpu-check

demo: $(INSTALLED)-core
	$(BIN)/sarl demo

install-dev: $(INSTALLED)-dev

test: lint pytest

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: install-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

bench: $(INSTALLED)-bench $(NUMBA)
	$(BIN)/python benchmarks/startup.py --data $(DATA)
	$(BIN)/python benchmarks/engine.py
	$(STEP)
	$(STEP) $(ONCE) --lora-rank 16
	$(STEP) $(ONCE) --model $(LARGER)
	$(STEP) $(ONCE) --work hotpotqa
	$(STEP) $(ONCE) --work hotpotqa --group-size 2 --lora-rank 16
	$(STEP) $(ONCE) --work hotpotqa --group-size 2 --model $(LARGER)
	$(BIN)/python benchmarks/sampling.py
	$(BIN)/python benchmarks/assessment.py --data $(DATA)
	$(BIN)/python benchmarks/long_episodes.py
	$(BIN)/python benchmarks/evaluation.py --data $(DATA)
	$(BIN)/python benchmarks/serve.py --data $(DATA)
	PYTHONPATH=$(NUMBA) $(BIN)/python benchmarks/index.py --data $(DATA)
	$(BIN)/python benchmarks/recall.py --data $(DATA)

study: $(INSTALLED)-core
	$(BIN)/python studies/run.py --data $(DATA)
	$(BIN)/python studies/run.py --data $(DATA) --study studies/multi_hop
	$(BIN)/python studies/report.py

# On the Python that the machine has, which must hold a CUDA build of torch. Nothing is installed.
gpu-check: PYTHON ?= python3
gpu-check: export PYTHONPATH := src:$(PYTHONPATH)
gpu-check:
	$(PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "no GPU found")'
	$(PYTHON) -m pytest tests/test_engine.py tests/test_gpu_path.py tests/test_triton_kernels.py -k cuda
	$(PYTHON) benchmarks/gpu.py

$(INSTALLED)-%: pyproject.toml constraints.txt
	@test -n "$(VERSION)" || { \
	    echo "$(VENV_PYTHON) was not found. Install Python $(TESTED_VERSION) (uv python install" \
	        "$(TESTED_VERSION), or pyenv install $(TESTED_VERSION)), or run make PYTHON=INTERPRETER." >&2; \
	    exit 1; }
	@test "$$($(BIN)/python $(PRINT_VERSION))" = "$(VERSION)" || { \
	    echo "No .venv of Python $(VERSION): creating it, in place of any other."; \
	    $(VENV_PYTHON) -m venv --clear .venv; }
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.$(if $(filter core,$*),,[$*])'
	touch $@

# Numba and the older NumPy that it requires, for bm25s only.
$(NUMBA): benchmarks/numba-requirements.txt | $(INSTALLED)-bench
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ -r $<
