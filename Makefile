PYTHON ?= python3
VENV ?= .venv
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
TEST_MODELS := sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2
CPU_TORCH := torch==2.13.0+cpu
BIN := $(VENV)/bin
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
# Some GPU tests count the device's free memory, so with a GPU the tests run one at a time.
# Without one, tests/conftest.py orders the files for the two workers.
PARALLEL := $(if $(GPU),,-n 2 --dist loadfile --no-loadscope-reorder)
# The tests start hundreds of processes, each of which would compile vattn again where bytecode is turned off.
PYTEST := PYTHONDONTWRITEBYTECODE= HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(BIN)/pytest -q $(PARALLEL)

.PHONY: setup run lint quick test format protos

setup: $(VENV)/.ready

# All installing and downloading happens here; nothing else needs a network.
$(VENV)/.ready: pyproject.toml Makefile
	$(PYTHON) -m venv $(VENV)
ifeq ($(GPU),yes)
	$(BIN)/pip install -q -e '.[cuda,dev]'
else
	$(BIN)/pip install -q '$(CPU_TORCH)' || $(BIN)/pip install -q '$(CPU_TORCH)' --index-url https://download.pytorch.org/whl/cpu
	$(BIN)/pip install -q -e '.[dev]'
endif
	for model in $(MODEL) $(TEST_MODELS); do \
	  $(BIN)/python -c "from vattn.workers.spec import files, model_config; model_config.read_model_config('$$model'); files.weight_files('$$model', None)" || exit 1; \
	done
	touch $@

run: setup
	HF_HUB_OFFLINE=1 $(BIN)/vattn generate $(MODEL) "What is virtual memory? Answer in two sentences." --max-tokens 100

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

quick: lint
	$(PYTEST) -m "not slow and not gpu"

test: lint
	$(PYTEST)

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

protos: setup
	$(BIN)/python -m vattn.protos.generate
