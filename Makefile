PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH ?= torch==2.13.0
INSTALL := $(BIN)/python -m pip install --quiet '$(TORCH)' --editable

.PHONY: demo test lint install-check bench features long startup ranks stall observed stress soak

demo: $(VENV)/.core
	$(BIN)/evtrain demo

# Three processes keep two cores busy, as many tests wait for a program or a timeout.
test: $(VENV)/.dev $(VENV)/seaweedfs
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install-check:
	$(PYTHON) tests/install_check.py --torch '$(TORCH)' $(ARGS)

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/step_time.py $(ARGS)

features: $(VENV)/.core
	$(BIN)/python benchmarks/features.py $(ARGS)

long: $(VENV)/.monitor
	$(BIN)/python benchmarks/long_run.py $(ARGS)

startup: $(VENV)/.core
	$(BIN)/python benchmarks/startup.py $(ARGS)

ranks: $(VENV)/.bench
	GLOO_SOCKET_IFNAME=lo $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
		benchmarks/two_ranks.py $(ARGS)

stall: $(VENV)/.bench
	$(BIN)/python benchmarks/save_stall.py $(ARGS)

observed: $(VENV)/.bench
	$(BIN)/python benchmarks/observed.py $(ARGS)

stress: $(VENV)/.core
	$(BIN)/python benchmarks/kill_stress.py $(ARGS)

soak: $(VENV)/.monitor
	$(BIN)/python benchmarks/soak.py $(ARGS)

# The S3 server of the tests. With neither it nor micromamba at hand, those tests are skipped.
$(VENV)/seaweedfs: | $(BIN)/python
	if ! command -v weed && command -v micromamba; then \
		micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge seaweedfs; fi

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.dev $(VENV)/.bench $(VENV)/.monitor: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(INSTALL) '.[$*]'
	touch $@
