PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
GPU_JOBS ?= 4
VERSIONS ?= oldest between newest

.PHONY: demo test test-wide test-changes test-faults test-faults-s3 test-gpu test-gpu-lines test-trl test-memory test-families test-versions lint docs bench

# On the CPU, so that it runs on a machine with fewer than two GPUs.
demo: $(INSTALLED)
	$(BIN)/trainer-ext train gpt2 --nproc 2 --use_cpu --pipeline_parallel_degree 2 --output_dir out/demo

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2

# The slow cases that `make test` leaves out.
test-wide: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 -m wide

# Hooks, subclasses and patches at random places, beside the upstream Trainer. CHANGES_SEED chooses others.
test-changes: $(INSTALLED)
	CHANGES_BLOCKS=4 CHANGES_CASES=20 $(BIN)/python -m pytest --capture no tests/model/test_user_changes.py

# 200 kills, each followed by a resume. KILL_SEED chooses other moments.
test-faults: $(INSTALLED)
	$(BIN)/python -m pytest tests/runtime/kill_runs.py

# 100 kills of ranks that save to an S3 server on the loopback.
test-faults-s3: $(INSTALLED)
	$(BIN)/python -m pytest tests/runtime/kill_runs_over_s3.py

# Fails where there is no GPU. Ranks share one where there are too few.
# `make test-gpu GPU_PYTHON=python3` takes the machine's own Python, and installs nothing.
test-gpu: $(if $(GPU_PYTHON),,$(INSTALLED))
	$(or $(GPU_PYTHON),$(BIN)/python) -m pytest --device cuda -m parity --numprocesses $(GPU_JOBS)

# Fails if a line that only a GPU reaches did not run on the pretend one.
test-gpu-lines: $(INSTALLED)
	$(BIN)/python tests/gpu/cuda_lines.py

# Every cell of the table in docs/trl.md, of which `make test` takes a few.
test-trl: $(INSTALLED)
	$(BIN)/python -m pytest -m trl_matrix

# Offload, quantized bases and optimizers on every layout, of which `make test` takes a few.
test-memory: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[torchao]'
	$(BIN)/python -m pytest -m memory_matrix

# Each family on each layout. It writes the table in docs/limits.md.
test-families: $(INSTALLED)
	$(BIN)/python -m pytest --capture no tests/family_table.py

# The oldest versions, some between, and the newest, each in an environment of its own.
test-versions: $(VERSIONS:%=.venv-%/.installed)
	for name in $(VERSIONS); do .venv-$$name/bin/python -m pytest -m 'parity or upstream' || exit; done

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Into site/. It fails on a broken link, and `make test` builds it too.
docs: $(INSTALLED)
	$(BIN)/python -m mkdocs build

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.throughput

# torch goes first and alone, so that no other package chooses its build.
$(INSTALLED): setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch $@

.venv-%/.installed: requirements/%.txt setup.cfg
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $< --editable '.[test]'
	touch $@
