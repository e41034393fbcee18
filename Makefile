PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test lint test-slow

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

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=.venv/typing $(BIN)/mypy -m bigfair.cli \
		$(addprefix -p bigfair.,core store etl model train evaluate study serve)
	$(BIN)/lint-imports --no-logo

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# Fault and scale checks with real processes and servers. See docs/development.md.
test-slow: install
	$(BIN)/pytest -m slow
