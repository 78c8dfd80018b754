PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: test lint test-slow test-sim test-versions fuzz soak sweep gpu-check
.PHONY: demo demo-sim bench bench-length reference

test: lint
	$(BIN)/pytest -q -m "not slow"

LIBRARIES := tests/sharded/test_libraries.py tests/models/trainers/test_engines.py

test-slow: .venv/libraries
	PYTHONPATH=$(CURDIR)/$< TRITON_INTERPRET=1 HF_HUB_OFFLINE=1 $(BIN)/pytest -q $(LIBRARIES)
	$(BIN)/pytest -q -m slow $(addprefix --ignore=,$(LIBRARIES)) $(ARGS)

# Apart, since transformers and PEFT import bitsandbytes where they find it, and it uses the network.
.venv/libraries: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps --upgrade --target $@ \
		bitsandbytes cache-dit liger-kernel torchao deepspeed einops hjson msgpack ninja py-cpuinfo \
		torchtitan spmd_types tyro docstring_parser typeguard
	touch $@

# Each of these torch builds takes gigabytes.
oldest := torch==2.11.0 transformers==5.17.0 diffusers==0.40.0
newest := torch transformers diffusers

# The other tests use names that only some versions of torch or transformers have.
ANY_VERSION := $(addprefix tests/,ops/test_shapes.py ops/test_compile.py sharded/test_route.py \
	sharded/test_rules.py sharded/test_gradients.py models/test_diffusers.py \
	models/transformers/test_versions.py)
NEWER := pan2 or minimax_image or every_class  # than the oldest diffusers

test-versions: .venv-oldest/ready .venv-newest/ready
	.venv-oldest/bin/pytest -q -m "not slow" -k "not ($(NEWER))" $(or $(ARGS),$(ANY_VERSION))
	.venv-newest/bin/pytest -q -m "not slow" $(or $(ARGS),$(ANY_VERSION))

.venv-%/ready: pyproject.toml $(READY)
	$(BIN)/pip install --quiet uv
	$(PYTHON) -m venv $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --upgrade $($*) --editable ".[dev]"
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

# Then, with two layers: the same, ten times the tokens, and one rank of 64.
bench-length: .venv-sim/ready
	$(SIM) --ranks 2 -m benchmarks.length
	$(SIM) -m benchmarks.length --layers 2 --replay 2
	$(SIM) -m benchmarks.length --layers 2 --replay 2 --tokens 10240
	$(SIM) -m benchmarks.length --layers 2 --replay 64

# One file of benchmarks/, as in `make bench-step`.
bench-%: $(READY)
	$(BIN)/python -m benchmarks.$* $(ARGS)

fuzz: $(READY)
	$(BIN)/python -m tests.fuzz.run $(ARGS)

soak: $(READY)
	$(BIN)/python -m tests.fuzz.soak $(ARGS)

sweep: $(READY)
	$(BIN)/python -m tests.sweep.run $(ARGS)

# With the Python at hand, which has the machine's own torch and kernels. It installs nothing.
gpu-check: export PYTHONPATH := $(CURDIR)/src:$(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check:
	$(PYTHON) -m tests.gpu.check $(ARGS)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
