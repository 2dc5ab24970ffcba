# Each target builds the environment it needs, and builds it again when pyproject.toml changes.
PYTHON = python3
OLDER_PYTHON = python3.14
VENV = .venv
DATA = digits
ARGS =

# cuda12, cuda13, tpu or cpu. nvidia-smi prints the newest CUDA that the driver can run.
# CUDA 13 also needs cards of compute capability 7.5.
ifndef ACCELERATOR
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA [A-Za-z ]*Version: *\([0-9]*\).*/\1/p' | head -n 1)
OLD_CARDS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -E '^([1-6]\.|7\.[0-4])')
TPU := $(shell grep -lsx 0x1ae0 /sys/bus/pci/devices/*/vendor | sed 's/vendor$$/device/' \
	| xargs grep -hsxE '0x00(27|56|5e|62|63|6f|76|7c|83)' /dev/null)
ACCELERATOR := $(if $(TPU),tpu,$(if $(CUDA),$(if $(OLD_CARDS)$(filter 10 11 12,$(CUDA)),cuda12,cuda13),cpu))
endif
ifeq ($(filter $(ACCELERATOR),cpu cuda12 cuda13 tpu),)
$(error ACCELERATOR must be cpu, cuda12, cuda13 or tpu, not "$(ACCELERATOR)")
endif

BIN := $(VENV)/bin
RUNTIME := $(VENV)/.installed-$(ACCELERATOR)
TOOLS := $(VENV)/.installed-dev
PEERS := .venv-peers
OLDER := .venv-peers-3.14
ORACLES := .venv-oracles
COMPILER := .venv-cuda
ON_EIGHT := $(addprefix tests/devices/test_,placement.py explicit.py sharding.py)
comma := ,
# The peers that have no build for Python 3.15 get an environment of their own, where there is a Python for it.
WITH_OLDER = $(shell $(OLDER_PYTHON) -c '' 2>/dev/null && echo $(OLDER)/.installed)
older = $(if $(WITH_OLDER),--older-python $(OLDER)/bin/python)
EXTRAS := all$(if $(filter cpu,$(ACCELERATOR)),,$(comma)$(ACCELERATOR))
# Quoted for the shell, so that a path with spaces or quotes stays one word.
quoted = '$(subst ','\'',$(1))'

.PHONY: help train test test-slow test-interop test-peers lint docs experiment bench bench-sweep bench-pretrained bench-pipeline bench-memory bench-wide gpu-analyse gpu-check clean

help: ## List the targets
	@grep -E '^[a-z-]+:.*## ' Makefile | sed 's/:.*## /|/' | awk -F '|' '{printf "  %-17s %s\n", $$1, $$2}'

train: $(RUNTIME) ## Train a model: make train DATA=mnist ARGS="--model cnn --epochs 2"
	$(BIN)/jaxnet train $(call quoted,$(value DATA)) $(ARGS)

test: $(TOOLS) ## Run the tests and the docstring examples
	$(BIN)/pytest -q -n 2 --dist loadfile -m 'not peers and not older_peers and not slow' $(addprefix --ignore ,$(ON_EIGHT)) $(ARGS)
	JAX_NUM_CPU_DEVICES=8 $(BIN)/pytest -q -m 'not slow' $(ON_EIGHT)

test-slow: $(TOOLS) ## Run the longer tests and whole programs: manual, notebooks, experiments, kills, many hosts
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow $(addprefix --ignore ,$(ON_EIGHT)) $(ARGS)
	JAX_NUM_CPU_DEVICES=8 $(BIN)/pytest -q -m slow $(ON_EIGHT)

test-interop: $(PEERS)/.installed $(WITH_OLDER) ## Check with PyTorch, TensorFlow, Flax, Equinox and Grain, the manual's examples too
	$(PEERS)/bin/pytest -q -m peers --ignore tests/models
	$(if $(WITH_OLDER),$(OLDER)/bin/pytest -q -m older_peers tests/pipeline tests/reports tests/test_docs.py tests/test_interop.py,\
		@echo "Left out: TensorFlow and Grain, which need $(OLDER_PYTHON).")

test-peers: test-interop $(ORACLES)/.installed ## Also check pretrained models against timm and transformers
	$(ORACLES)/bin/pytest -q -m peers tests/models

lint: $(TOOLS) ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(TOOLS) ## Build the manual and the API reference into site/
	$(BIN)/mkdocs build --strict

experiment: $(RUNTIME) ## Run a script from experiments/: make experiment NAME=spiral
	@test -f experiments/$(call quoted,$(NAME)).py \
		|| { echo "NAME must be one of:" $(basename $(notdir $(wildcard experiments/[a-z]*.py))); exit 2; }
	$(BIN)/python experiments/$(call quoted,$(NAME)).py $(ARGS)

bench: $(PEERS)/.installed $(WITH_OLDER) ## Time the five workloads beside the peers, and without ARGS sweeps and pretrained models too
	$(PEERS)/bin/python experiments/benchmarks/train.py $(older) $(ARGS)
	$(if $(ARGS),,$(MAKE) bench-sweep bench-pretrained)

bench-sweep: $(PEERS)/.installed ## Time a sweep of 32 runs beside PyTorch, one run after another and under torch.vmap
	$(PEERS)/bin/python experiments/benchmarks/sweep.py $(ARGS)

bench-pretrained: $(ORACLES)/.installed ## Time fine-tuning, generation and loading beside transformers and PEFT
	$(ORACLES)/bin/python experiments/benchmarks/pretrained.py $(ARGS)

bench-pipeline: $(PEERS)/.installed $(WITH_OLDER) ## Time the input pipeline beside tf.data, PyTorch and Grain
	$(PEERS)/bin/python experiments/benchmarks/pipeline.py $(older) $(ARGS)

bench-memory: $(PEERS)/.installed ## Measure peak memory at 100 MB and 1 GB of params, beside plain JAX and PyTorch
	$(PEERS)/bin/python experiments/benchmarks/memory.py $(ARGS)

bench-wide: $(PEERS)/.installed ## Time other shapes and the other entry points beside PyTorch
	$(PEERS)/bin/python experiments/benchmarks/wide.py $(ARGS)

gpu-analyse: $(COMPILER)/.installed ## Compile the workloads for an H100, which needs no GPU, and count kernels and bytes
	$(COMPILER)/bin/python experiments/benchmarks/gpu_analyse.py $(ARGS)

gpu-check: ## Test and time on the GPU at hand, with the Python that is already set up
	PYTHONPATH=$(call quoted,$(CURDIR))$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) experiments/benchmarks/gpu_check.py $(ARGS)

clean: ## Remove the environments and what was built; runs/ stays
	rm -rf $(VENV) .venv-* site .mypy_cache .pytest_cache .ruff_cache .import_linter_cache

%/.created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("jaxnet needs Python 3.15 or newer. Set PYTHON=.")'
	$(PYTHON) -m venv $*
	@touch $@

$(RUNTIME): pyproject.toml | $(VENV)/.created
	$(BIN)/python -m pip install -q -e '.[$(EXTRAS)]'
	@touch $@

$(TOOLS): pyproject.toml $(RUNTIME)
	$(BIN)/python -m pip install -q -e '.[dev]'
	@touch $@

$(PEERS)/.installed: pyproject.toml experiments/benchmarks/requirements.txt | $(PEERS)/.created
	$(PEERS)/bin/python -m pip install -q -e '.[$(EXTRAS)]' -r experiments/benchmarks/requirements.txt pytest
	@touch $@

# TensorFlow needs an older NumPy than jaxnet asks for, so the requirements file names what jaxnet needs there.
$(OLDER)/.installed: experiments/benchmarks/requirements-3.14.txt
	$(OLDER_PYTHON) -m venv $(OLDER)
	$(OLDER)/bin/python -m pip install -q -r $<
	$(OLDER)/bin/python -m pip install -q --no-deps --ignore-requires-python -e .
	@touch $@

# transformers holds tokenizers back, so it stays apart from the other peers.
$(ORACLES)/.installed: pyproject.toml | $(ORACLES)/.created
	$(ORACLES)/bin/python -m pip install -q -e '.[all]' timm transformers peft pytest
	@touch $@

# CUDA's libraries take 4.5 GB.
$(COMPILER)/.installed: pyproject.toml | $(COMPILER)/.created
	$(COMPILER)/bin/python -m pip install -q -e '.[cuda13]'
	@touch $@

.PRECIOUS: %/.created
