# Each target installs and builds whatever it lacks, and redoes nothing.
PYTHON ?= python3
FUZZ_SECONDS ?= 300
# The versions of Python to build wheels for. The wheel for 3.12 serves all later versions.
PYTHONS ?= 3.10 3.11 3.12
KIT_PYTHONS ?= 3.12
# Where `make packages` leaves the wheels.
DIST ?= dist
# Where test-versions keeps its environments.
VERSIONS_DIR ?= build-versions
BIN := $(CURDIR)/.venv/bin
# The tests start Python hundreds of times, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test-setup test test-gpu test-kit test-aarch64 test-versions sanitize fuzz
.PHONY: test-long test-cluster test-histories benchmark packages gpu-kit dashboards lint format clean configure programs

setup: configure
	@if [ -e build/.for-demo ]; then \
	  cmake --preset default --log-level=WARNING -DGRADWATCH_CUDA=ON -UGRADWATCH_CUDA_ARCHITECTURES && \
	  rm build/.for-demo; fi
	@$(MAKE) --no-print-directory programs

programs: .venv/.attachable
	@cmake --build build --target gradwatch _core
	@ln -sf ../../build/bin/gradwatch "$(BIN)/gradwatch"

# A first build for the demo is for this machine's GPUs alone. Any other target adds the rest.
demo: export FOR_DEMO = yes
demo: configure
	@$(MAKE) --no-print-directory programs
	@rm -rf build/demo build/checkpoints
	@PATH="$(BIN):$$PATH" OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo \
	  python examples/keep_going.py build/demo \
	  python -m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1 \
	  examples/demo.py build/checkpoints
	@"$(BIN)/gradwatch" report --data build/demo -o build/report.html \
	  --attempt "$$("$(BIN)/gradwatch" export --data build/demo | sed -n 2p | cut -d, -f2)"

# Ubuntu has Chromium only as a snap; without it, the page's test says that it was skipped.
test-setup: setup .venv/.frameworks
	@scripts/install-system-packages test
	@if grep -qx ID=debian /etc/os-release; then scripts/install-system-packages browser; fi
	@scripts/install-helm
	@cmake --build build

# The GPU tests are rehearsed on the CPU.
test: test-setup
	ctest --preset default --parallel $$(nproc)
	KIT_DEVICE=cpu "$(BIN)/python" -m pytest -m "not long and not cluster"

test-long: test-setup
	KIT_DEVICE=cpu "$(BIN)/python" -m pytest -m long

# Under a real Slurm, SeaweedFS's S3 and Kubernetes' API server. Slurm's tests need root.
test-cluster: test-setup
	@scripts/install-kubernetes
	@scripts/install-slurm-and-s3
	PATH="$(CURDIR)/.venv/kubernetes/bin:$(CURDIR)/.venv/seaweedfs/bin:$$PATH" \
	  "$(BIN)/python" -m pytest --numprocesses=0 -m cluster tests/deploy

# All that needs a real GPU. Without one, each part says that it was skipped.
test-gpu: test-setup
	ctest --preset default --tests-regex '^(gpu_kernels|cuda)$$' --verbose
	"$(BIN)/python" -m pytest --numprocesses=0 tests/gpu tests/e2e/test_cpp_examples.py -k gpu
	"$(BIN)/python" benchmarks/gpu_steps.py
	"$(BIN)/python" benchmarks/gpu_tensors.py
	"$(BIN)/python" benchmarks/gpu_ranks.py

test-histories: setup
	PYTHONPATH=tests "$(BIN)/python" tests/e2e/histories.py 0 2000

# KIT_ENV names an environment to rehearse in, in place of a new one.
test-kit: gpu-kit
	KIT_ENV="$(KIT_ENV)" "$(BIN)/python" -m pytest --numprocesses=0 --capture=no tests/packages/rehearsal.py

test-aarch64: configure
	scripts/test-aarch64

test-versions: test-setup
	@scripts/install-system-packages versions
	scripts/test-versions --folder "$(VERSIONS_DIR)"

sanitize: test-setup
	scripts/sanitize address,undefined
	scripts/sanitize thread

fuzz: configure
	@scripts/install-system-packages fuzz
	cmake --preset fuzz --log-level=WARNING
	cmake --build build-fuzz --target ingest_fuzzer
	mkdir -p build-fuzz/corpus
	build-fuzz/bin/ingest_fuzzer -max_total_time=$(FUZZ_SECONDS) -max_len=32768 -close_fd_mask=2 \
	  -artifact_prefix=build-fuzz/ build-fuzz/corpus tests/fixtures/v1/streams

packages: configure
	scripts/build-packages "$(DIST)" $(PYTHONS)

gpu-kit: configure
	scripts/build-gpu-kit dist $(KIT_PYTHONS)

dashboards: configure
	"$(BIN)/python" deploy/grafana/generate.py deploy/grafana/dashboards

benchmark: test-setup
	@scripts/install-system-packages benchmark
	"$(BIN)/python" benchmarks/run_all.py

lint: test-setup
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
	cmake --preset default --log-level=WARNING $(if $(FOR_DEMO),"$$(scripts/gpu-flags)")
	$(if $(FOR_DEMO),touch build/.for-demo)

.venv/.attachable: shim/python/gradwatch_attach.pth | .venv/.installed
	@cp $< "$$("$(BIN)/python" -c 'import site; print(site.getsitepackages()[0])')"
	@touch $@

.venv/.frameworks: requirements-test.txt | configure
	@echo "Installing the frameworks that the tests run in into .venv"
	@DS_ACCELERATOR=cpu "$(BIN)/python" -m pip install --quiet -r requirements-test.txt
	@touch $@

.venv/.installed: requirements-dev.txt
	echo "Installing Python packages, PyTorch among them, into .venv"
	$(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --progress-bar on -r requirements-dev.txt
	echo "$(CURDIR)/shim/python" > "$$("$(BIN)/python" -c 'import site; print(site.getsitepackages()[0])')/gradwatch.pth"
	touch $@
