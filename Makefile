PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# Every GPU, or else two CPU ranks.
RANKS = $$($(BIN)/python -c 'import torch; print(torch.cuda.device_count() or 2)')
TORCHRUN = $(BIN)/torchrun --standalone --nproc-per-node $(RANKS)
export OMP_NUM_THREADS ?= 1

.PHONY: test test-releases lint docs demo bench sweep gpu-check

test: $(READY)
	$(BIN)/pytest -q

test-releases:
	$(PYTHON) tests/releases.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

docs: $(READY)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --config-file docs/site/mkdocs.yml

demo: $(READY)
	$(TORCHRUN) examples/finetune.py

# `make bench JOBS="tiny link"` runs some jobs, and `make bench JOBS=--list` shows them all.
bench: $(READY)
	$(BIN)/python benchmarks/run.py --chart docs/benchmarks.svg $(foreach job,$(JOBS),'$(job)')

sweep: $(READY)
	SWEEP=all $(BIN)/pytest -q tests/test_architectures.py

# It installs nothing, and uses $(PYTHON) as it is. `make gpu-check ARGS=--help` shows its options.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(ARGS)

$(READY): pyproject.toml tests/requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r tests/requirements.txt -e .
	touch $@
