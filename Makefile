PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: test test-slow test-versions lint reference demo fuzz soak gpu-check check-autoencoder
.PHONY: bench bench-counts bench-step bench-scaling bench-sparse bench-trainers bench-render
.PHONY: test-sim demo-sim
.PHONY: sweep sweep-language sweep-recurrent sweep-autoencoders

test: lint
	$(BIN)/pytest -q -m "not slow"

LIBRARIES := tests/sharded/test_libraries.py

test-slow: .venv/libraries
	PYTHONPATH=$(CURDIR)/$< TRITON_INTERPRET=1 HF_HUB_OFFLINE=1 $(BIN)/pytest -q $(LIBRARIES)
	$(BIN)/pytest -q -m slow --ignore $(LIBRARIES) $(ARGS)

# Apart, since the hosts import bitsandbytes wherever they find it, and it asks the hub for kernels.
.venv/libraries: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps --upgrade --target $@ \
		bitsandbytes cache-dit liger-kernel torchao deepspeed einops hjson msgpack ninja py-cpuinfo
	touch $@

# The ends of the ranges in pyproject.toml. Each of these torch builds takes gigabytes.
oldest := torch==2.11.0 transformers==5.27.0 diffusers==0.43.0
newest := torch==2.14.1 transformers diffusers

test-versions: .venv-oldest/ready .venv-newest/ready
	.venv-oldest/bin/pytest -q -m "not slow" $(ARGS)
	.venv-newest/bin/pytest -q -m "not slow" $(ARGS)

.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --upgrade $($*) --editable ".[dev]"
	touch $@

# Simulated GPUs. They need Linux, gcc and torch's CUDA build, which takes gigabytes.
SIM := .venv-sim/bin/python -m tests.sim
BY_GPU := tests/sim/test_kernels.py tests/gpu/test_kernels.py tests/gpu/test_hazards.py

test-sim: .venv-sim/ready
	$(SIM) -m pytest -q $(or $(ARGS),tests/sim tests/gpu)
	$(if $(ARGS),,for sm in 80 100 120; do $(SIM) --sm $$sm -m pytest -q $(BY_GPU) || exit; done)

demo-sim: .venv-sim/ready
	$(SIM) --gpus 2 examples/demo.py $(ARGS)

# Only Mamba's Triton kernels are wanted, and not its CUDA extension.
.venv-sim/ready: tests/sim/requirements.txt constraints.txt
	$(PYTHON) -m venv $(@D)
	grep -v -e ^torch= -e ^triton= constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/pip install --quiet --no-compile --constraint $(@D)/constraints.txt \
		--requirement $< --editable ".[transformers,diffusers,trl]"
	MAMBA_FORCE_BUILD=TRUE MAMBA_SKIP_CUDA_BUILD=TRUE \
		$(@D)/bin/pip install --quiet --no-deps --no-build-isolation mamba-ssm==2.3.2.post1
	touch $@

reference: $(READY)
	$(BIN)/python docs/make_reference.py > docs/reference.md

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(READY)
	$(BIN)/python examples/demo.py $(ARGS)

bench: $(READY)
	$(BIN)/python -m benchmarks.run $(ARGS)

bench-counts: $(READY)
	$(BIN)/python -m benchmarks.counts

bench-step: $(READY)
	$(BIN)/python -m benchmarks.step $(ARGS)

fuzz: $(READY)
	$(BIN)/python -m tests.fuzz.run $(ARGS)

bench-scaling: $(READY)
	$(BIN)/python -m benchmarks.scaling

bench-trainers: $(READY)
	$(BIN)/python -m benchmarks.trainer_memory $(ARGS)

bench-sparse: $(READY)
	$(BIN)/python -m benchmarks.sparse $(ARGS)

sweep: $(READY)
	$(BIN)/python -m tests.sweep.diffusion $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m tests.sweep.language)
	$(if $(ARGS),,$(BIN)/python -m tests.sweep.recurrent)
	$(if $(ARGS),,$(BIN)/python -m tests.sweep.autoencoders)

sweep-autoencoders: $(READY)
	$(BIN)/python -m tests.sweep.autoencoders $(ARGS)

check-autoencoder: $(READY)
	$(BIN)/python -m benchmarks.pretrained_autoencoder $(ARGS)

bench-render: $(READY)
	$(BIN)/python -m benchmarks.render $(ARGS)

sweep-language: $(READY)
	$(BIN)/python -m tests.sweep.language $(ARGS)

sweep-recurrent: $(READY)
	$(BIN)/python -m tests.sweep.recurrent $(ARGS)

soak: $(READY)
	$(BIN)/python -m tests.fuzz.soak $(ARGS)

# With the Python at hand, which has the machine's own torch and kernels. It installs nothing.
gpu-check: export PYTHONPATH := $(CURDIR)/src:$(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check:
	$(PYTHON) -m tests.gpu.check $(ARGS)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
