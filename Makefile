PYTHON ?= python3
WORKERS ?= 2
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

TEST := CONESEP_STRICT=1 OMP_NUM_THREADS=1 $(BIN)/pytest -n $(WORKERS)

.PHONY: run test quick lint lab site slides assignment figures results bench mutants gpu

run: $(READY)  ## the main job
	$(BIN)/papermill notebooks/04_train.ipynb out.ipynb -p sigma 0.8 --no-progress-bar

test: lint  ## lint, types, every lesson and all the tests
	runs=$$(mktemp -d) && trap 'rm -rf "$$runs"' EXIT && CONESEP_RUNS=$$runs \
	$(TEST) --dist loadfile --nbval --nbval-current-env notebooks/*.ipynb tests

quick: lint  ## lint, types and the fast tests
	$(TEST) --dist loadfile -m "not slow"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lab: $(READY)
	$(BIN)/jupyter lab --ServerApp.root_dir=. notebooks/tour.ipynb

site: $(READY)  ## the lessons, from their saved outputs, and the docs as a website in build/site/
	$(BIN)/pip install --quiet -e ".[site]"
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs/site . build/site

slides: $(READY)  ## the tour's slides, with its saved figures, in build/slides/
	mkdir -p build/slides
	$(BIN)/python notebooks/slides/build.py build/slides/tour.slides.html

assignment: $(READY)  ## the student's copy and the autograder, in build/assignment/
	mkdir -p build/assignment/source
	cp notebooks/assignment/marking.py build/assignment/source/
	$(BIN)/jupytext --to ipynb --output build/assignment/source/assignment.ipynb notebooks/assignment/assignment.py
	$(BIN)/otter assign build/assignment/source/assignment.ipynb build/assignment

figures: $(READY)  ## rerun the lessons; rewrites figures/ and the saved outputs
	$(BIN)/python figures/rebuild.py $(LESSONS)

results: $(READY)  ## the README's figures, and every table and quoted result, from data/results/
	$(BIN)/python -m benchmarks.publish

bench: $(READY)
	$(BIN)/python -m benchmarks.speed

mutants: $(READY)  ## change the maths on purpose, and expect a test to fail each time
	$(BIN)/pip install --quiet -e ".[mutants]"
	$(BIN)/python -m benchmarks.mutants $(MODULES)

gpu: $(READY)  ## the GPU's tests, the tour and every lesson on this machine's GPU, and then its benchmark
	$(BIN)/pytest tests/test_gpu.py
	runs=$$(mktemp -d) && trap 'rm -rf "$$runs"' EXIT && CONESEP_RUNS=$$runs \
	$(BIN)/pytest --real-gpu --nbval-lax --nbval-current-env notebooks/*.ipynb
	$(BIN)/python -m benchmarks.gpu

$(READY): pyproject.toml
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@
