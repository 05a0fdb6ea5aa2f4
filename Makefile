PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-full lint isa execute driver matrix sanitize wheel install-check performance

setup:
	@$(PYTHON) tools/setup_env.py
	@$(BIN)/python -m xpunorm build

demo: setup
	$(BIN)/python -m xpunorm demo

test: setup
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-full:
	$(MAKE) test ARGS="--every-size --every-plan --every-model --programs 5000 --kernels 100 $(ARGS)"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $$(find sycl_src -name '*.?pp')
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

isa: setup
	$(BIN)/python -m tools.isa $(ARGS)

execute: setup
	$(BIN)/python -m tools.execute $(ARGS)

driver: setup
	$(BIN)/python -m tools.driver $(ARGS)

matrix: setup
	$(BIN)/python -m tools.matrix $(ARGS)

sanitize: setup
	$(BIN)/python -m tools.sanitize $(ARGS)

wheel: setup
	$(BIN)/python -m build

install-check: wheel
	$(BIN)/python -m tools.install_check $(ARGS)

performance: setup
	$(BIN)/python -m tools.performance_page
