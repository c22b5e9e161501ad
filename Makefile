PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test lint format docs bench-console

run: $(VENV)/.installed
	$(BIN)/trainwright ui --open $(ARGS)

test: $(VENV)/.installed-dev
	scripts/install-test-tools $(BIN)
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# mypy cannot follow setuptools' package-dir, so it is shown the installed layout through links.
	@mkdir -p build/typing/trainwright
	@for name in backend webui assets; do ln -sfn ../../../$$name build/typing/trainwright/$$name; done
	$(BIN)/mypy -p trainwright
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

docs: $(VENV)/.installed
	$(BIN)/python scripts/write_reference.py

bench-console: $(VENV)/.installed-dev
	scripts/install-test-tools $(BIN)
	PYTHONPATH=tests $(BIN)/python benchmarks/console.py

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) scripts/install.py $(VENV) .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt
	$(PYTHON) scripts/install.py $(VENV) '.[dev]'
	@touch $@ $(VENV)/.installed
