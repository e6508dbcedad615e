# Each target sets up what it needs in .venv. To choose the interpreter: make test PYTHON=python3.12
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-torch test-large test-gpu test-without-llvmlite lint bench docs reference

# Python compiles the few modules that are imported and keeps the result, where pip would compile all of PyTorch.
# The benchmark times imports, so there pip does it.
unexport PYTHONDONTWRITEBYTECODE
BYTECODE := --no-compile
$(VENV)/has-bench: BYTECODE := --compile

demo: $(VENV)/has-examples
	$(BIN)/python examples/digits.py $(ARGS)

# The workers fill the cores, so BLAS threads would only spin. Tests are dealt out a few at a time: a long list of
# them, as when one worker steals from another, arrives on a thread whose memory the running test would count as its own.
test: $(VENV)/has-test
	OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 \
		--maxschedchunk=20 $(ARGS)

# Those that compare with PyTorch are skipped until this has installed it, which on Linux brings gigabytes of CUDA.
test-torch: $(VENV)/has-torch test

# One at a time, since some need gigabytes.
test-large: $(VENV)/has-test
	$(BIN)/python -m pytest -m large $(ARGS)

# Skips its tests unless there is a GPU, and CuPy is in the environment: .venv/bin/pip install ".[cuda]"
test-gpu: $(VENV)/has-test
	$(BIN)/python -m pytest --gpu -m "" -rs tests/tensors/test_gpu.py $(ARGS)

test-without-llvmlite: $(VENV)/has-test
	$(BIN)/python -m pytest --without-llvmlite tests/compiler/test_jit*.py $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# Any warning, such as one of a broken link, is an error.
docs: $(VENV)/has-docs
	$(BIN)/python -m sphinx --quiet --fresh-env --fail-on-warning --conf-dir docs . build/site
	@cp build/site/README.html build/site/index.html
	@echo "The manual is at build/site/index.html"

reference: $(VENV)/has-docs
	$(BIN)/python docs/reference.py

# One stamp for each extra of pyproject.toml. has-test+lint installs both at once.
COMMA := ,
$(VENV)/has-%: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/python -m pip install --quiet $(BYTECODE) --editable ".[$(subst +,$(COMMA),$*)]"
	@touch $@ $(addprefix $(VENV)/has-,$(subst +, ,$*))

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "minigrad needs Python 3.11 or later, and '$(PYTHON)' is not. Name one: make PYTHON=python3.11" >&2; \
		exit 1; }
	$(PYTHON) -m venv $(VENV)

# Two installs into one environment must not overlap.
.NOTPARALLEL:
