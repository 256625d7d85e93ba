# Needs only Python 3.11+ and make. uv is fetched into the checkout if it is not installed.
PYTHON ?= python3
UV ?= $(shell command -v uv || echo $(CURDIR)/.tools/bin/uv)
export UV

.PHONY: demo test lint circles explore mutants bench

demo: $(UV)
	$(UV) run --no-dev turnlog demo

test: $(UV)
	$(UV) run pytest -n 2 --dist loadfile

lint: $(UV) circles
	$(UV) run ruff check .
	$(UV) run ruff format --check .
	$(UV) run mypy
	$(UV) run lint-imports

circles: $(UV)
	$(UV) run python tools/circles.py

RUNS ?= 2000
SEED ?= 1
explore: $(UV)
	failed=0; for provider in openai azure xai gemini gpt-live; do \
		$(UV) run turnlog explore --provider $$provider --runs $(RUNS) --seed $(SEED) || failed=1; \
	done; exit $$failed

MUTANTS ?= 300
mutants: $(UV)
	$(UV) run python -m tools.mutants --count $(MUTANTS) --seed $(SEED)

bench: $(UV)
	$(UV) run python benchmarks/run.py

$(CURDIR)/.tools/bin/uv:
	$(PYTHON) -m pip install --quiet --target .tools uv || \
		($(PYTHON) -m venv .tools && .tools/bin/pip install --quiet uv)
