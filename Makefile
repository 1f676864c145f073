# Everything is installed into .venv, at the versions in constraints.txt.
PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraints constraints.txt

# Without compiled bytecode every server takes twice as long to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart train install test test-lifecycle test-catalogues test-kernels gpu-check test-training test-robots test-simulators test-browser test-faults soak test-docker test-ray test-slurm test-megatron test-tinker test-engines test-oldest test-slow lint format bench base-image check-tasks

quickstart: .venv/quickstart.stamp
	$(BIN)/ng_collect_rollouts "+config_paths=[configs/quickstart.yaml]" +output_jsonl_fpath=results/quickstart.jsonl

train: .venv/quickstart.stamp
	$(BIN)/ng_train "+config_paths=[configs/train_quickstart.yaml]"

install: .venv/dev.stamp

test: install
	$(BIN)/pytest -n 2 --dist loadfile

test-lifecycle: install
	$(BIN)/pytest -n 2 --dist loadfile -m "lifecycle and not slow"

test-catalogues: install base-image
	$(BIN)/pytest -n 2 --dist loadfile -m "catalogues and not slow"

test-kernels: install
	$(BIN)/pytest -n 2 -m kernels

# Only installing needs a network. Without TRL the rest still runs.
gpu-check: install
	-$(BIN)/python -c 'from benchmarks.training import install_trl; install_trl()'
	$(BIN)/python -m benchmarks.gpu_check $(GPU_CHECK_FLAGS)

test-training: install
	$(BIN)/pytest -n 2 -m "training and not slow"

test-robots: install
	$(BIN)/pytest -n 2 --dist loadfile -m "robots and not slow"

test-simulators: install
	$(BIN)/pytest -n 2 --dist loadfile -m "simulators and not slow"

test-browser: install
	$(BIN)/pytest -m browser

test-faults: install
	$(BIN)/pytest -n 2 -m faults

soak: install base-image
	$(BIN)/pytest -s -m soak

test-docker: install base-image
	$(BIN)/pytest -n 2 --dist loadfile -m "docker and not slow"

test-ray: install
	$(BIN)/pytest -m ray

SLURM_TESTS ?= slurm
test-slurm: install
	@which slurmctld slurmd munged sbatch >/dev/null || { apt-get update -q && \
		apt-get install -q -y --no-install-recommends slurmctld slurmd slurm-client munge; }
	$(BIN)/pytest -m "$(SLURM_TESTS)"

MEGATRON_TESTS ?= megatron
test-megatron: install
	$(BIN)/pytest -m "$(MEGATRON_TESTS)"

TINKER_TESTS ?= tinker
test-tinker: install
	$(BIN)/pytest -m "$(TINKER_TESTS)"

# The embedded engine is always among them.
ENGINES ?= sglang vllm
test-engines: install $(ENGINES:%=.cache/engines/%/installed)
	$(BIN)/pytest -m "(engines$(ENGINES:%= or %))$(foreach e,$(filter-out $(ENGINES),sglang vllm), and not $(e))$(if $(ENGINE_TESTS), and $(ENGINE_TESTS))"

OLDEST := .cache/oldest
OLDEST_TESTS ?= tests/trainer_server/backends tests/models_servers/transformers_model \
	tests/trainer_server/test_ranks.py tests/trainer_server/test_learning.py
test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/pytest -n 2 -m "not (slow or gpu or sglang or vllm or robots or tinker)" $(OLDEST_TESTS)

test-slow: install test-oldest .cache/engines/vllm/installed .cache/engines/sglang/installed
	$(BIN)/pytest -m "slow or vllm"

check-tasks: .venv/docker.stamp base-image
	@test -n "$$TASKS" || { echo "Name a folder: make check-tasks TASKS=DIR"; exit 2; }
	$(BIN)/python -m resources_servers.terminal_bench.check "$$TASKS" $(CHECK_FLAGS)

# Debian with Python and pytest, for a Docker without a registry. Building it needs root.
base-image:
	@docker info >/dev/null
	@docker image inspect rollmesh-base >/dev/null 2>&1 || { set -e; \
		command -v debootstrap >/dev/null || { apt-get update -q && apt-get install -q -y debootstrap; }; \
		root=$$(mktemp -d); trap 'rm -rf --one-file-system "$$root"' EXIT; chmod 755 "$$root"; \
		debootstrap --variant=minbase --include=python3,python3-pytest,python-is-python3,procps bookworm "$$root" >/dev/null \
			|| { tail "$$root"/debootstrap/debootstrap.log; exit 1; }; \
		rm -f "$$root"/var/cache/apt/archives/*.deb; mkdir "$$root"/app; \
		tar -C "$$root" -c . | docker import -c 'WORKDIR /app' -c 'CMD ["bash"]' - rollmesh-base; }

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/python -m docs.make_reference

bench: install base-image
	$(BIN)/python -m benchmarks.weather $(BENCH_FLAGS)
	$(BIN)/python -m benchmarks.embedded_engine
	$(BIN)/python -m benchmarks.grammars
	$(BIN)/python -m benchmarks.conversation
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.sft
	$(BIN)/python -m benchmarks.orders
	$(BIN)/python -m benchmarks.robots
	$(BIN)/python -m benchmarks.simulators
	$(BIN)/python -m benchmarks.frames
	$(BIN)/python -m benchmarks.shell
	$(BIN)/python -m benchmarks.viewer
	$(BIN)/python -m benchmarks.compare

$(BIN)/uv:
	@test -n "$(PYTHON)" || { echo "Rollmesh needs Python 3.11 or newer; name one with make PYTHON=..."; exit 2; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv

# Its argument is the command that installs.
define install-torch
@echo "Installing torch"
@if nvidia-smi >/dev/null 2>&1; then $(1) torch; \
elif ! $(1) --torch-backend cpu torch 2>/dev/null; then \
	echo "torch's small CPU build can't be reached; taking the default one"; $(1) torch; fi
endef

.venv/torch.stamp: constraints.txt | $(BIN)/uv
	$(call install-torch,$(INSTALL))
	@touch $@

.venv/quickstart.stamp .venv/dev.stamp: .venv/%.stamp: pyproject.toml .venv/torch.stamp
	$(INSTALL) --compile-bytecode --editable ".[$*]"
	@touch $@

# Without torch.
.venv/docker.stamp: pyproject.toml | $(BIN)/uv
	$(INSTALL) --compile-bytecode --editable ".[docker]"
	@touch $@

# Like .venv, but with the lowest torch, transformers and peft that pyproject.toml allows.
INSTALL_OLDEST := $(BIN)/uv pip install --quiet --python $(OLDEST)/bin/python --constraints $(OLDEST)/constraints.txt
$(OLDEST)/installed: pyproject.toml constraints.txt tests/support/oldest.py | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/python -m tests.support.oldest > $(@D)/constraints.txt
	$(call install-torch,$(INSTALL_OLDEST))
	$(INSTALL_OLDEST) --editable ".[dev]"
	@touch $@

# Each engine gets its own environment, about 6 GB. Its own requirements would add packages that need a GPU.
sglang_VERSION := 0.5.23
vllm_VERSION := 0.35.0
.cache/engines/%/installed: tests/support/engines/%.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --requirements $<
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --no-deps $*==$($*_VERSION)
	@touch $@
