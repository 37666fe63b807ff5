BIN := .venv/bin

.PHONY: demo test quick matrix lint setup install-check gpu-check gpu-wheels test-lowest test-newest

# For a copy of CIFAR-10 that you have already: make demo ARGS="--data-dir ~/data"
demo: setup
	$(BIN)/speedtune optimize --dataset cifar10 --trials 50 $(ARGS)

setup:
	@bash scripts/setup.sh

# With huge pages for malloc, the tests' many forks are quicker.
test:
	@bash scripts/setup.sh test
	@$(BIN)/python -m compileall -q speedtune storage
	GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

quick:
	@$(MAKE) --no-print-directory test ARGS='-m "not slow" $(ARGS)'

matrix:
	@FULL_MATRIX=1 $(MAKE) --no-print-directory test

test-lowest test-newest: setup
	bash scripts/check-versions.sh $(@:test-%=%) $(ARGS)

gpu-check:
	@bash scripts/gpu-check.sh $(ARGS)

# For the GPU machine's Python: make gpu-wheels ARGS=3.13
gpu-wheels:
	@bash scripts/gpu-check.sh --download $(or $(ARGS),3.12)

install-check: setup
	bash scripts/check-install.sh $(or $(ARGS),wheel git)

lint:
	@bash scripts/setup.sh test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
