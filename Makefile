# Each target installs what it needs in .venv. ARGS goes to pytest or to the benchmark.
PYTHON ?= python3
BIN := .venv/bin
CALLERS_PATH := $(PATH)
export PATH := $(CURDIR)/$(BIN):$(PATH)
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest
WORKERS ?= -n auto --maxprocesses 4

.PHONY: demo test test-all test-tensors test-cluster docs test-models test-torch test-dist lint sanitize bench dist develop test-gpu bench-gpu

demo: develop .venv/has-demo
	$(BIN)/python examples/demo.py

test: develop .venv/has-test
	$(PYTEST) $(WORKERS) $(ARGS)

test-all: develop .venv/has-test
	$(PYTEST) $(WORKERS) --grid $(ARGS)

# The torch half of `make test-gpu`, on CPU tensors.
test-tensors: develop .venv/has-test
	$(PYTEST) $(WORKERS) -m kernel --device torch-cpu $(ARGS)

docs: develop .venv/has-docs
	$(BIN)/sphinx-build -q -W -E docs build/docs

test-cluster: develop .venv/has-test
	$(PYTEST) -m cluster tests/data $(ARGS)

test-models: develop .venv/has-test .venv/has-models .venv/has-openvino
	$(PYTEST) -m models $(ARGS)

# All of tests/torch on another release: `make test-torch TORCH=2.11.0`, or by default the newest.
# Only here is there timm, whose torchvision does not import beside the CPU build of torch.
OTHER := build/torch-$(or $(TORCH),newest)
test-torch: develop
	$(PYTHON) -m venv --without-pip $(OTHER)
	$(BIN)/python -m pip --python $(OTHER) install -q --upgrade torch$(TORCH:%===%) --group other-torch
	OMP_WAIT_POLICY=passive $(OTHER)/bin/python -m pytest tests/torch tests/released -m "" $(ARGS)

test-dist: dist develop .venv/has-test
	$(PYTEST) -m dist $(ARGS)

# mypy reads the types of NumPy and PyTorch.
lint: .venv/has-lint .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $$(find fastnorm examples tests -name '*.pyx' -o -name '*.px[di]')
	$(BIN)/mypy

# Python never frees some of its memory, so leaks are not reported.
sanitize: develop .venv/has-test
	CC=gcc FASTNORM_SANITIZE=1 $(BIN)/python setup.py -q build \
		--build-base build/sanitize --build-lib build/sanitize/lib
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONPATH=build/sanitize/lib \
		$(PYTEST) -o "pythonpath=build/sanitize/lib ." --capture=sys $(WORKERS) \
		-m "kernel or sanitize" $(ARGS)

bench: develop .venv/has-bench .venv/has-openvino
	$(BIN)/python -m bench $(ARGS)

# These two install nothing: they use PYTHON as it is, with CuPy and torch already in it.
test-gpu bench-gpu: export PATH := $(CALLERS_PATH)

test-gpu:
	$(PYTHON) setup.py -q build_ext --inplace
	$(PYTHON) tests/gpu/on_device.py $(ARGS)

bench-gpu:
	$(PYTHON) setup.py -q build_ext --inplace
	$(PYTHON) -m bench gpu $(ARGS)

# `build` makes the sdist, and then the wheel from it.
dist: .venv/has-dist
	rm -rf dist build/unrepaired
	$(BIN)/python -m build --outdir build/unrepaired
	$(BIN)/auditwheel repair --strip --wheel-dir dist build/unrepaired/*.whl
	mv build/unrepaired/*.tar.gz dist

# An editable install. Only the modules that changed are compiled again.
develop: .venv/has-build
	$(BIN)/python -m pip install -q --no-build-isolation -e .

.venv/has-%: pyproject.toml .venv/has-pip
	$(BIN)/python -m pip install -q --group $*
	touch $@

# Without its dependencies, of which one is telemetry and the other NumPy.
.venv/has-openvino: .venv/has-pip
	$(BIN)/python -m pip install -q --no-deps openvino
	touch $@

.venv/has-pip:
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q "pip>=25.1"
	touch $@
