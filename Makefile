PYTHON ?= python3
BIN := .venv/bin

.PHONY: venv setup build-all demo test test-full lint isa execute driver matrix sanitize wheel install-check windows performance

venv:
	@$(PYTHON) tools/setup_env.py

# The kernels for this machine's devices. The checks need those for every device.
setup: venv
	@$(BIN)/python -m xpunorm build

build-all: venv
	@$(BIN)/python -m xpunorm build --all

demo: setup
	$(BIN)/python -m xpunorm demo

test: build-all
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-full:
	$(MAKE) test ARGS="--every-size --every-plan --every-model --programs 5000 --kernels 100 $(ARGS)"

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $$(find sycl_src -name '*.?pp')
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

isa execute driver matrix sanitize: build-all
	$(BIN)/python -m tools.$@ $(ARGS)

wheel: venv
	$(BIN)/python -m tools.wheels

install-check: wheel
	$(BIN)/python -m tools.install_check $(ARGS)

windows: wheel
	$(BIN)/python -m tools.windows $(ARGS)

performance: venv
	$(BIN)/python -m tools.performance_page
