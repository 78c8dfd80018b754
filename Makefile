PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: test lint demo bench soak

test: lint
	$(BIN)/pytest -q

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(READY)
	$(BIN)/python examples/demo.py $(ARGS)

bench: $(READY)
	$(BIN)/python -m benchmarks.run $(ARGS)

soak: $(READY)
	$(BIN)/python -m benchmarks.soak $(ARGS)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
