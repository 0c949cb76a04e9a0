# The stages of .ci/run, and what each waits for. Those of the longest chains come first.
unexport MAKEFLAGS MFLAGS MAKELEVEL
stage = python3 ci/stage.py $@
tools = $(WINDLASS_CI)/tools
# With nanobind always at one path, ccache knows the bindings again in each new build.
tool_stage = $(stage) env PATH="$(tools)/bin:$$PATH" nanobind_ROOT=$(tools)/nanobind

all: tests wine lint haswell native-address native-thread

debs conda tools:
	$(stage) ci/setup $@

wine-setup: debs conda
	$(stage) ci/wine/setup

sdist: tools
	$(tool_stage) ci/build-wheels sdist

linux-wheel: debs conda sdist
	$(tool_stage) ci/build-wheels linux

windows-wheel: wine-setup sdist
	$(tool_stage) ci/build-wheels windows

# As the README has it. It follows the wheel, with the same CMake, to find the kernels in ccache.
# Triton compiles for one GPU here, and for all three under Wine.
tests: linux-wheel
	$(stage) env CMAKE_EXECUTABLE=$(tools)/cmake/data/bin/cmake WINDLASS_TEST_TARGET=sm_120 \
	  PATH="$$PATH:$(WINDLASS_CI)/llama.cpp/bin" ci/test --quiet --durations=25

lint: tests
	$(tool_stage) bash -c '. .venv/bin/activate && uv pip install -qr ci/tools.txt && ci/lint'

installs: linux-wheel
	$(tool_stage) ci/test-installs

haswell: installs
	$(stage) ci/test-haswell

wine: windows-wheel installs
	$(tool_stage) bash -c '. build/from-wheel/bin/activate && ci/wine/test'

native-address: debs tools
	$(tool_stage) CXX=clang++-19 ci/test-native address,undefined

native-thread: debs tools
	$(tool_stage) CXX=clang++-19 ci/test-native thread
