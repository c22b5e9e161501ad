PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BENCH := PYTHONPATH=tests $(BIN)/python benchmarks
# Under PYTHONDONTWRITEBYTECODE, each process that the tests start would compile the source again.
COMPILE := $(BIN)/python -m compileall -q --invalidation-mode checked-hash backend webui tests/support

.PHONY: run llama-cpp gpu-report test test-quick test-upgrade released-interface test-sweep test-cuda-sim test-oldest test-slurm test-container lint format docs bench bench-traffic bench-memory bench-loading bench-learning bench-grpo bench-images bench-merge bench-save bench-data bench-console bench-load bench-checkpoints bench-evaluate bench-gguf bench-banking77 families faults

run: $(VENV)/.installed
	$(BIN)/trainwright ui --open $(ARGS)

llama-cpp: $(VENV)/.installed
	$(BIN)/trainwright llama-cpp

# It leaves no stamp, so that a Liger that could not be had is tried for again.
gpu-report:
	$(PYTHON) scripts/install.py $(VENV) report
	$(BIN)/trainwright gpu-report $(ARGS)

test: $(VENV)/.installed-dev
	scripts/install-test-tools $(BIN)
	$(COMPILE)
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-quick: $(VENV)/.installed-dev
	$(COMPILE)
	$(BIN)/pytest --numprocesses 2 --dist loadfile @tests/quick.txt $(ARGS)

# Each release in tests/support/releases.py has a worker to itself.
test-upgrade: $(VENV)/.installed-dev
	$(COMPILE)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -rfEs tests/upgrade/test_released_workspaces.py tests/upgrade/test_released_wrappers.py $(ARGS)

released-interface: $(VENV)/.installed-dev
	PYTHONPATH=tests $(BIN)/python -m support.releases

test-sweep:
	TRAINWRIGHT_TEST_SWEEP=1 $(MAKE) test

# The CUDA tests, over every test architecture, in a CUDA build of torch. It needs no GPU.
test-cuda-sim: build/cuda/.installed
	TRAINWRIGHT_TEST_SWEEP=1 build/cuda/bin/pytest --numprocesses 2 --dist loadfile tests/cuda $(ARGS)

# The older huggingface_hub lacks the pytest plugin that the newer one declares.
test-oldest: $(VENV)/.installed-dev build/oldest/.installed
	PYTHONPATH=$(CURDIR)/build/oldest $(BIN)/pytest -p no:huggingface_hub --numprocesses 2 --dist loadfile tests/training tests/cuda tests/unit/test_kernels.py $(ARGS)

test-slurm: $(VENV)/.installed-dev
	command -v slurmd || (apt-get update -qq && apt-get install -y -qq --no-install-recommends slurm-wlm munge)
	$(BIN)/pytest tests/slurm/test_slurm.py $(ARGS)

test-container: $(VENV)/.installed-dev
	$(BIN)/pytest tests/container/test_from_nothing.py $(ARGS)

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

bench: $(VENV)/.installed-dev
	$(BENCH)/speed.py $(DATA) $(ARGS)

bench-traffic: $(VENV)/.installed-dev
	$(BENCH)/traffic.py $(ARGS)

bench-memory: $(VENV)/.installed-dev
	$(BENCH)/memory.py $(DATA) $(ARGS)

bench-loading: $(VENV)/.installed-dev
	$(BENCH)/loading.py $(ARGS)

bench-learning: $(VENV)/.installed-dev
	$(BENCH)/learning.py $(TASK) $(DATA)

bench-grpo: $(VENV)/.installed-dev
	$(BENCH)/grpo.py $(ARGS)

bench-images: $(VENV)/.installed-dev
	$(BENCH)/images.py $(ARGS)

bench-merge: $(VENV)/.installed-dev
	$(BENCH)/merging.py

bench-save: $(VENV)/.installed-dev
	$(BENCH)/saving.py

bench-data: $(VENV)/.installed-dev
	$(BENCH)/data.py $(ARGS)

bench-checkpoints: $(VENV)/.installed-dev
	$(BENCH)/verification.py
	$(BENCH)/exports.py $(DATA)

families: $(VENV)/.installed-dev
	$(BENCH)/families.py $(ARGS)

faults: $(VENV)/.installed-dev
	$(BENCH)/faults.py $(ARGS)

bench-load: $(VENV)/.installed-dev
	scripts/install-test-tools $(BIN)
	$(BENCH)/console_load.py

bench-console: $(VENV)/.installed-dev
	scripts/install-test-tools $(BIN)
	$(BENCH)/console.py

bench-evaluate: $(VENV)/.installed-dev
	scripts/install-test-tools $(BIN)
	$(BENCH)/evaluation.py $(TRAIN) $(TEST)

bench-gguf: $(VENV)/.installed-dev
	scripts/install-test-tools $(BIN)
	$(BENCH)/gguf_export.py

bench-banking77: $(VENV)/.installed-dev
	$(BENCH)/banking77.py $(TRAIN) $(TEST)

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) scripts/install.py $(VENV) .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt
	$(PYTHON) scripts/install.py $(VENV) '.[dev]'
	@touch $@ $(VENV)/.installed

build/cuda/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv build/cuda
	build/cuda/bin/pip install --disable-pip-version-check torch==2.14.1
	$(PYTHON) scripts/install.py build/cuda '.[quantize]'
	build/cuda/bin/pip install --disable-pip-version-check -c constraints.txt hypothesis playwright pytest pytest-xdist
	@touch $@

build/oldest/.installed: $(VENV)/.installed-dev
	$(BIN)/pip install --disable-pip-version-check --upgrade --target build/oldest transformers==5.17.0
	$(BIN)/pip install --disable-pip-version-check --upgrade --target build/oldest --no-deps accelerate==1.15.0 peft==0.20.0
	@touch $@
