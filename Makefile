# make html, make test: see README.md. CONTRIBUTING.md lists every target.
#   TORCH_INDEX=URL  the package index to take torch from
#   PYTHON=PATH      use that environment, and install nothing
#   ONLY=NAME        one program's page or tests
#   SHARD=2/4        the second of four parts of the tests
#   JOBS=1           how many tests run at once (default: 2)
#   BASE=REVISION    start each page with links to those that changed since

ifdef PYTHON
INSTALLED :=
EXTRA =
else
PYTHON := .venv/bin/python
INSTALLED := .venv/.installed
EXTRA = .venv/.extra-$(1)
endif
PORT ?= 8000
JOBS ?= 2
# Tests spend much of their time in imports and waits, so two at once end sooner even on 2 cores.
PYTEST_ARGS = -m pytest --numprocesses $(JOBS) --dist loadgroup $(PYTEST_FLAGS)
PYTEST = "$(PYTHON)" $(PYTEST_ARGS)
PYTEST_SIMULATED = "$(PYTHON)" -m everyrank.simulator --gpus 4 $(PYTEST_ARGS) tests/cuda

export ONLY SHARD BASE
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: install html serve lint bench records clean
.PHONY: test test-cuda test-clusters test-browser test-gpu test-full test-full-cpu test-full-cuda
.DEFAULT_GOAL := html

install: $(INSTALLED)

.venv/.installed: requirements.txt pyproject.toml
	@python3 -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed.")'
	python3 -m venv .venv
ifneq ($(TORCH_INDEX),)
	$(PYTHON) -m pip install --index-url "$(TORCH_INDEX)" $$(grep -E '^torch(vision)?==' requirements.txt)
endif
	$(PYTHON) -m pip install --requirement requirements.txt --editable '.[dev]'
	touch $@

.venv/.extra-%: .venv/.installed
	$(PYTHON) -m pip install --requirement requirements.txt --editable '.[$*]'
	touch $@

# Sphinx repeats a page's warnings only when it reads the page again, so a failed build forgets
# what it read. The pages' runs stay cached.
html: install
	"$(PYTHON)" -m sphinx --fail-on-warning --doctree-dir _build/doctrees . _build/html \
		|| { rm -rf _build/doctrees; exit 1; }

# The install commands on the pages then have this server's address.
serve: export SITE_URL := http://127.0.0.1:$(PORT)
serve: html
	"$(PYTHON)" -m http.server --bind 127.0.0.1 --directory _build/html $(PORT)

lint: install
	"$(PYTHON)" -m ruff check .
	"$(PYTHON)" -m ruff format --check .
	"$(PYTHON)" -m mypy everyrank _ext benchmarks conf.py intermediate_source advanced_source
	for folder in examples/*/; do MYPYPATH=$$folder "$(PYTHON)" -m mypy $$folder || exit; done

test: html
	$(PYTEST)

test-cuda: install
	$(PYTEST_SIMULATED) -m "cuda and not full"

test-clusters: $(call EXTRA,services)
	$(PYTEST) -m "clusters and not full"

test-browser: html
	$(PYTEST) -m "browser and not full"

test-gpu: $(call EXTRA,bench)
	"$(PYTHON)" -m pytest $(PYTEST_FLAGS) --capture=no -m gpu \
		tests/test_gpu.py tests/trainers/test_template.py tests/grpo/test_engines.py

# The second half runs though the first has failed.
test-full:
	$(MAKE) --keep-going test-full-cpu test-full-cuda

test-full-cpu: html $(call EXTRA,services) $(call EXTRA,bench)
	$(PYTEST) -m "full and not cuda"

# pytest's status 5 means that ONLY or SHARD left it no test.
test-full-cuda: $(call EXTRA,bench)
	$(PYTEST_SIMULATED) -m "full and cuda" || [ $$? = 5 ]

bench: $(call EXTRA,bench)
	"$(PYTHON)" -m benchmarks $(ONLY)

records:
	cp -R _build/records/. records/

clean:
	rm -rf _build intermediate advanced recipes
