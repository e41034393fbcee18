PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo docs test lint test-slow test-ends test-gpu

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "error: bigfair needs Python 3.11 or newer. Try: make PYTHON=python3.11"; exit 2; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@# mypy takes a package's name from its folder, and a clone's folder can have any name.
	mkdir -p .venv/typing && ln -sfn ../.. .venv/typing/bigfair
	touch $@

demo: install
	$(BIN)/bigfair demo

# The manual as a site with search. A broken link or anchor fails the build.
docs: install
	$(BIN)/python docs/generate.py
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs out/site
	@echo "The manual is out/site/index.html"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=.venv/typing $(BIN)/mypy -m bigfair.cli -m bigfair.api \
		$(addprefix -p bigfair.,core store signals inputs events model recommend report etl train evaluate serve jobs)
	$(BIN)/lint-imports --no-logo

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# Full grids, and fault and scale checks with real processes and servers. See docs/development.md.
test-slow: install
	$(BIN)/pytest -m slow

# Its parts: one for each of these folders, and one for all else, so each test is in exactly one.
SLOW_FOLDERS := device etl evaluate jobs model recommend serve train
SLOW_PARTS := $(addprefix test-slow-,$(SLOW_FOLDERS))
.PHONY: $(SLOW_PARTS) test-slow-rest

$(SLOW_PARTS): test-slow-%: install
	$(BIN)/pytest -m slow tests/$*

test-slow-rest: install
	$(BIN)/pytest -m slow $(addprefix --ignore=tests/,$(SLOW_FOLDERS))

# The tests on both ends of pyproject.toml's ranges. uv finds the two Pythons, or fetches them.
test-ends: install
	$(BIN)/pip install --quiet uv
	$(call test_end,oldest,3.11,lowest-direct)
	$(call test_end,newest,3.13,highest)

define test_end
	$(BIN)/uv venv --clear --python $(2) .venv/$(1)
	$(BIN)/uv pip install --python .venv/$(1) --resolution $(3) --editable .
	$(BIN)/uv pip install --python .venv/$(1) --editable '.[dev]'
	.venv/$(1)/bin/pytest --numprocesses 2 --dist loadfile
endef

# The trainer's tests on CUDA. It installs nothing, so that it works on a node with no network.
GPU_PYTHON := $(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON))
test-gpu:
	@$(GPU_PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' || \
		{ echo "error: no torch that sees a GPU here. make test and make test-slow-device run these tests on the CPU."; exit 2; }
	HF_HUB_OFFLINE=1 $(GPU_PYTHON) -m pytest -m '' tests/device
