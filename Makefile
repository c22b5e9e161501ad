PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test test-slurm lint format docs bench-console bench-banking77

run: $(VENV)/.installed
	$(BIN)/trainwright ui --open $(ARGS)

test: $(VENV)/.installed-dev
	scripts/install-test-tools $(BIN)
	$(BIN)/pytest $(ARGS)

test-slurm: $(VENV)/.installed-dev
	command -v slurmd || (apt-get update -qq && apt-get install -y -qq --no-install-recommends slurm-wlm munge)
	$(BIN)/pytest tests/slurm/test_slurm.py $(ARGS)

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

bench-banking77: $(VENV)/.installed-dev
	PYTHONPATH=tests $(BIN)/python benchmarks/banking77.py $(TRAIN) $(TEST)

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) scripts/install.py $(VENV) .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt
	$(PYTHON) scripts/install.py $(VENV) '.[dev]'
	@touch $@ $(VENV)/.installed
