# Each target installs what it needs into .venv. With PYTHON=/path/to/python it uses that environment as it is.
.PHONY: demo gpt2 serve t5 scaling test lint pytest check check-long compare installs benchmark figures

HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')
ifeq ($(HAS_GPU),0)
  # The CUDA plugin, which the tests need to lower kernels, would complain of the missing GPU.
  export JAX_PLATFORMS ?= cpu
else
  GPU_EXTRA := ,cuda
endif

ifeq ($(origin PYTHON),command line)
  environment =
else
  PYTHON := .venv/bin/python
  environment = .venv/has-$(1)
endif

# More workers would only contend for one GPU's memory.
PYTEST := $(PYTHON) -m pytest -q -n auto --maxprocesses 16
CHECK := $(PYTEST) -p tests.node.plugin

demo: $(call environment,examples)
	$(PYTHON) -m examples.train $(ARGS)

gpt2: $(call environment,examples)
	$(PYTHON) -m examples.gpt2 $(ARGS)

serve: $(call environment,examples)
	$(PYTHON) -m examples.serve $(ARGS)

t5: $(call environment,examples)
	$(PYTHON) -m examples.t5 $(ARGS)

scaling: $(call environment,examples)
	$(PYTHON) -m examples.scaling $(ARGS)

test: lint pytest

lint: $(call environment,dev)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command as main; main()'

pytest: $(call environment,dev)
	$(PYTEST) $(ARGS)
ifeq ($(HAS_GPU),0)
  ifeq ($(shell uname -s),Linux)
	TRITON_INTERPRET=1 $(PYTEST) $(ARGS)
  endif
endif

check: $(call environment,dev)
	$(CHECK) -m short $(ARGS)

# In three parts, which would not fit the GPU's memory together. The largest tests form an xdist group.
check-long: $(call environment,dev)
	status=0; \
	for part in '(short or gpu) and not (xdist_group or sanitizer)' 'gpu and xdist_group' sanitizer; do \
	  $(CHECK) -m "$$part" $(ARGS) || status=1; \
	done; exit $$status

compare: $(call environment,dev)
	$(PYTHON) -m tests.kernels.compare $(ARGS)

installs:
	scripts/check-installs $(ARGS)

benchmark: $(call environment,examples)
	$(PYTHON) -m benchmarks $(ARGS)

figures: $(call environment,examples)
	$(PYTHON) -m benchmarks.publish

.venv/has-%: pyproject.toml
	test -x .venv/bin/python || { python=$$(scripts/find-python) && "$$python" -m venv .venv; }
	.venv/bin/python -m pip install --disable-pip-version-check --editable '.[$*$(GPU_EXTRA)]'
	touch $@
