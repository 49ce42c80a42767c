PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable
# Extra arguments for the command that a target runs, as in: make up ARGS="--port 8080"
ARGS ?=
QUESTION ?= What is a message queue? Answer in two sentences.

.PHONY: run up test lint bench chaos soak gpu-check install docs

run: $(VENV)/.runtime  ## Stream an answer from the real model, then chat
	@echo "Loading the model. The first run downloads it."
	@$(BIN)/chat-worker chat --stay $(ARGS) "$(QUESTION)"

up: $(VENV)/.runtime  ## Queue, worker, gateway and its page
	@exec $(BIN)/chat-worker up --workers 2 $(ARGS)

test: install  ## Every test
	@.ci/install-redis || echo "Redis could not be installed, so the tests that need it will skip."
	@PYTHON=$(BIN)/python .ci/install-release || echo "The tests beside the last release will skip."
	@$(BIN)/python -m compileall -q worker
	PATH="$(CURDIR)/.peers/redis/bin:$$PATH" $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: install  ## ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install  ## The figures in docs/performance.md
	$(BIN)/python -m benchmarks $(ARGS)

chaos: install  ## 10,000 replies through 200 faults
	$(BIN)/python -m benchmarks.chaos $(ARGS)

soak: install  ## 15 minutes of mixed load, watching for leaks
	$(BIN)/python -m benchmarks.soak $(ARGS)

gpu-check: $(VENV)/.runtime  ## Results and speed of both paths on a GPU, with random weights
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

docs: install  ## Rewrite the generated parts of the docs
	$(BIN)/python -m tests.docs.settings_page
	$(BIN)/python -m tests.docs.models_page

install: $(VENV)/.development

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON.")'
	@echo "Making the environment in $(VENV)."
	@$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing chat-worker and torch. The first time takes a few minutes."
	@$(INSTALL) '.[local]'
	@touch $@

$(VENV)/.development: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing chat-worker, torch and the development tools. The first time takes a few minutes."
	@$(INSTALL) '.[local,quantize,mcp,otel,dev]'
	@touch $@ $(VENV)/.runtime
