PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed
PATH_WITHOUT_VENV := $(subst $(CURDIR)/$(BIN):,,$(PATH))
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install demo docs test test-unit test-slurm test-gpu lint FORCE

install: $(INSTALLED)

# Runs every time. It deletes a .venv of another Python version, and with it $(INSTALLED).
.venv/pyvenv.cfg: FORCE
	@PATH="$(PATH_WITHOUT_VENV)" PYTHON="$(PYTHON)" sh .ci/create_venv $(PYTHON_VERSION)

$(INSTALLED): .venv/pyvenv.cfg setup.py constraints.txt
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

demo: $(INSTALLED)
	rm -rf runs/demo
	$(BIN)/accelerate launch --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no \
		launch/train.py --config demo --output-dir runs/demo

docs: $(INSTALLED)
	$(BIN)/python -m docs.generate_flags

test: $(INSTALLED)
	$(BIN)/python -m pytest -q -n 2

test-unit: $(INSTALLED)
	$(BIN)/python -m pytest -q -n 2 tests/unit

test-slurm: $(INSTALLED)
	$(BIN)/python -m pytest -m slurm tests/integration/test_slurm.py

# DATA is a directory of train, validation and test files; the default is synthetic reviews.
# Only tests/gpu and tests/ops are collected, because other tests import libraries that a GPU image may lack.
test-gpu: $(INSTALLED)
	$(BIN)/python -m pytest -m gpu tests/gpu tests/ops
	$(BIN)/python -m benchmarks.gpu_training $(if $(DATA),--data $(DATA))
	$(BIN)/python -m benchmarks.end_to_end.gpu_scaling $(if $(DATA),--data $(DATA))

# mypy and import-linter require the installed layout, with the top-level directories inside winsum.
LINKED := build/linked
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(LINKED) && mkdir -p $(LINKED)/winsum
	ln -s $(addprefix $(CURDIR)/,$(wildcard winsum/*.py) launch trainer data_tools modeling) $(LINKED)/winsum
	ln -s $(CURDIR)/benchmarks $(LINKED)
	cd $(LINKED) && lint-imports $(CURDIR)/pyproject.toml --no-cache
	cd $(LINKED) && mypy --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache winsum benchmarks
