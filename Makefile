# Each target installs and builds whatever it lacks, and redoes nothing.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
# ccache then serves every checkout.
export CCACHE_BASEDIR := $(CURDIR)

.PHONY: setup demo test test-gpu benchmark lint format clean configure

setup: configure
	@cmake --build build --target gradwatch _core
	@ln -sf ../../build/bin/gradwatch "$(BIN)/gradwatch"

demo: setup
	@OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo "$(BIN)/gradwatch" run --data build/demo -- \
	  "$(BIN)/python" -m torch.distributed.run --nproc-per-node 2 --standalone \
	  --local-addr 127.0.0.1 examples/demo.py

test: setup
	@scripts/install-system-packages test
	@cmake --build build
	ctest --preset default --parallel $$(nproc)
	"$(BIN)/python" -m pytest

# All that needs a real GPU. Without one, each part says that it was skipped.
test-gpu: setup
	@scripts/install-system-packages test
	@cmake --build build
	ctest --preset default --tests-regex '^(gpu_kernels|cuda)$$' --verbose
	"$(BIN)/python" -m pytest --numprocesses=0 tests/gpu tests/e2e/test_cpp_examples.py -k gpu
	"$(BIN)/python" benchmarks/gpu.py

benchmark: setup
	@cmake --build build
	"$(BIN)/python" benchmarks/run_all.py

lint: setup
	@scripts/install-system-packages lint
	scripts/lint

format: setup
	@scripts/install-system-packages lint
	scripts/lint --fix

clean:
	rm -rf build shim/python/gradwatch/*.so

configure:
	@scripts/install-system-packages build
	@$(MAKE) --no-print-directory --silent build/build.ninja

build/build.ninja: | .venv/.installed
	cmake --preset default --log-level=WARNING

.venv/.installed: requirements-dev.txt
	echo "Installing Python packages, PyTorch among them, into .venv"
	$(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet -r requirements-dev.txt
	echo "$(CURDIR)/shim/python" > "$$("$(BIN)/python" -c 'import site; print(site.getsitepackages()[0])')/gradwatch.pth"
	touch $@
