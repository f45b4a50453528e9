define HELP
make            build $(BUILD)/gannet, with CUDA if there is a usable nvcc; installs nothing
make run        install what is missing, build for this machine and serve; MODEL=id-or-folder ARGS='--port 9000'
make install    build, and copy the server and its systemd unit to $$(DESTDIR)$$(PREFIX)
make uninstall  remove them, but not the settings
make deb        install what is missing and build a Debian package in $(BUILD)
make test       install what is missing and run the tests that need neither a GPU nor PyTorch
make test-parity   compare whole models with transformers; installs PyTorch (5 GB)
make test-sanitized  run the Check suites and the API and text tests under ASan and UBSan
make test-bench    try the benchmarks on a tiny model; installs PyTorch
make test-packers  serve what AutoAWQ, GPTQModel and ModelOpt have packed; installs PyTorch
make test-clients  run OpenAI's, Anthropic's and other client packages against the server
make unit       run the Check suites alone; installs nothing
make faults     inject faults into downloads and the device; part of make test
make soak       overload the server until 100,000 answers, for minutes; SOAK_ARGS=--help
make soak-threads  a short soak under ThreadSanitizer
make test-gpu   test the CUDA ops and whole models on a GPU
make test-image follow the Dockerfile without Docker, as root, and serve; IMAGES='cpu cuda'
make test-replicas  restart two replicas behind nginx, which it needs, under load; RESTARTS=100
make test-kubernetes  apply the manifests to a local API server; see docs/operations.md
make bench      measure through HTTP, alone or beside vLLM; BENCH_ARGS=--help
make bench-kernels  check the kernels and time them beside their peers; BENCH_ARGS=--help
make bench-gemm  time the GEMMs beside cuBLASLt's, which the toolkit must have; takes BENCH_ARGS
make library    build $(BUILD)/libgannet_kernels.so; installs nothing
make fuzz       fuzz each parser for FUZZ_SECONDS (600) of processor time; FUZZ_TARGETS=names
make lint       run the formatters and static checks
make clean      remove $(BUILD)

BUILD=folder    where everything goes
PREFIX=folder   where to install, by default /usr/local; also DESTDIR and SYSCONFDIR
NVCC=path       the CUDA compiler; empty builds for the CPU alone
CUDA_ARCH=list  what to compile for, by default '80 90a'; 80 also adds PTX for newer GPUs
PYTHON=path     a Python that has tests/requirements*.txt; the tests then install nothing
SANITIZE=list   passed to -fsanitize
WERROR=1        treat warnings as errors
endef

BUILD ?= build
CUDA_ARCH ?= 80 90a
CFLAGS ?= -O2 -g
PREFIX ?= /usr/local
SYSCONFDIR ?= $(if $(filter /usr,$(PREFIX)),,$(PREFIX))/etc
PYTHON ?= $(BUILD)/venv/bin/python

MAKEFLAGS += --no-builtin-rules --no-print-directory
.DELETE_ON_ERROR:
.SECONDARY:
.PHONY: all run test unit test-clients test-gpu bench bench-kernels library lint clean help FORCE
.PHONY: libraries programs gpu-programs sm80-programs op-suites python torch-python pytest
.PHONY: install uninstall deb test-image test-parity test-sanitized test-bench bench-gemm for-this-machine
all: $(BUILD)/gannet

# ---- Compilers and flags

ifeq ($(origin NVCC),undefined)
# Sub-makes search again, because a toolkit may have been fetched by then, but do not warn again.
NVCC := $(shell scripts/find-nvcc.sh $(BUILD)/cuda/bin/nvcc nvcc /usr/local/cuda/bin/nvcc \
	$(if $(filter-out 0,$(MAKELEVEL)),2>/dev/null))
PREPARE_GPU := $(if $(NVCC),,scripts/prepare-gpu.sh $(BUILD)/cuda)
else ifneq ($(NVCC),)
$(if $(shell scripts/find-nvcc.sh $(NVCC)),,$(error NVCC=$(NVCC) is not a usable CUDA compiler))
endif

PACKAGES := libmicrohttpd libcjson libutf8proc libpcre2-8 libcurl nettle
SANITIZE_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all)
# Contraction is off because the compiler may fuse one loop and not its twin, which changes bits.
C_FLAGS = -std=c11 -D_GNU_SOURCE -I. -pthread -ffp-contract=off -Wall -Wextra -Wshadow \
	-Wstrict-prototypes $(if $(WERROR),-Werror) $(SANITIZE_FLAGS) $(CPPFLAGS) $(CFLAGS)
LIBS = $(shell pkg-config --libs $(PACKAGES)) -lm -pthread $(CUDA_LIBS)
# No symbol names jemalloc, so the linker would drop it. The sanitizers bring their own allocator.
JEMALLOC := -Wl,--push-state,--no-as-needed -ljemalloc -Wl,--pop-state
ALLOCATOR := $(if $(SANITIZE),,$(JEMALLOC))
LINK = $(CC) $(SANITIZE_FLAGS) $(LDFLAGS) -o $@ $(filter %.o %.a,$^) $(LIBS)

# files_under FOLDERS PATTERN
files_under = $(sort $(shell find $1 -name '$2' 2>/dev/null))
SOURCES := $(filter-out server/main.c,$(call files_under,base config kvcache kernels/cpu text engine \
	server,*.c)) kernels/dtype.c kernels/stored.c
ifeq ($(NVCC),)
SOURCES += kernels/no_cuda.c
else
SOURCES += $(filter-out $(addprefix kernels/cuda/,bench/% library/% tests/%), \
	$(call files_under,kernels/cuda,*.cu))
CUDA_ROOT := $(shell dirname "$$(dirname "$$(realpath "$$(command -v $(NVCC))")")")
CUDA_LIBS = -L"$(CUDA_ROOT)/lib64" -L"$(CUDA_ROOT)/lib" -lcudart_static -ldl -lrt -lstdc++
# The GEMM benchmark's peer. NVIDIA's wheels have it only under its versioned name.
CUBLAS := $(and $(wildcard $(patsubst %,$(CUDA_ROOT)/%/cublasLt.h,include targets/*/include)), \
	$(firstword $(wildcard $(patsubst %,$(CUDA_ROOT)/%/libcublasLt.so*,lib64 lib lib/*-linux-gnu))))
# Every later GPU can compile the PTX of sm_80, but none that of sm_90a.
PTX := -gencode arch=compute_80,code=compute_80
NVCC_FLAGS := -std=c++17 -O3 -I. -Xcompiler -fPIC,-Wall,-Wextra \
	$(if $(WERROR),-Werror all-warnings -Xcompiler -Werror) \
	$(foreach arch,$(CUDA_ARCH),-gencode arch=compute_$(arch),code=sm_$(arch)) \
	$(if $(filter 80,$(CUDA_ARCH)),$(PTX))
endif

objects = $(patsubst %,$(BUILD)/%.o,$(wildcard $1))
executables = $(patsubst %.c,$(BUILD)/%,$(wildcard $1))
OBJECTS := $(call objects,$(SOURCES))
LIBRARY := $(BUILD)/libgannet_kernels.so
LIBRARY_OBJECTS := $(call objects,$(addprefix kernels/cuda/,library/*.cu attention/*.cu \
	runtime/*.cu))
OP_SUITES := $(call executables,tests/ops/test_*.c)
UNIT_TESTS := $(call executables,tests/unit/*/test_*.c tests/sim/test_*.c) $(OP_SUITES)

# ---- Building

# Each file holds a setting and is rewritten only when that changes, which rebuilds what used it.
SETTING_c = $(CC) $(C_FLAGS)
SETTING_cuda = $(NVCC) $(NVCC_FLAGS) $(shell $(NVCC) --version)
SETTING_link = $(CC) $(LDFLAGS) $(LIBS) $(OBJECTS) $(wildcard tests/support/*.c)
$(addprefix $(BUILD)/settings/,c cuda link): $(BUILD)/settings/%: FORCE | libraries
	@mkdir -p $(@D); setting='$(subst ','\'',$(SETTING_$*))'; \
	printf '%s\n' "$$setting" | cmp -s - $@ || printf '%s\n' "$$setting" >$@

libraries:
	@pkg-config --print-errors --short-errors --exists $(PACKAGES) || { echo \
		'error: libraries are missing; scripts/install-packages.sh build installs them' >&2; exit 1; }

$(BUILD)/%.c.o: %.c $(BUILD)/settings/c
	@mkdir -p $(@D); echo "CC   $@"
	@$(CC) $(C_FLAGS) -MMD -MP -c -o $@ $<

# GCC's -O2 leaves a loop of unknown length scalar, and before version 12 every loop.
$(call objects,kernels/dtype.c $(addprefix kernels/cpu/,gemm.c qkv.c quantize.c)): \
	private C_FLAGS += -ftree-vectorize

# Under ThreadSanitizer the arithmetic would leave the threads little time for anything else.
ifeq ($(SANITIZE),thread)
$(call objects,kernels/cpu/routines_*.c): private C_FLAGS += -fno-sanitize=thread -O2
endif

$(BUILD)/server/ui/assets.c.o: server/ui/page.html docs/openapi.json

# Huge pages for its heap make nvcc faster.
$(BUILD)/%.cu.o: %.cu $(BUILD)/settings/cuda
	@mkdir -p $(@D); echo "NVCC $@"
	@GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(NVCC) $(NVCC_FLAGS) -MMD -MP -c -o $@ $<

$(BUILD)/libgannet.a: $(OBJECTS)
$(BUILD)/tests/libsupport.a: $(call objects,tests/support/*.c)
$(BUILD)/libgannet.a $(BUILD)/tests/libsupport.a: $(BUILD)/settings/link
	@mkdir -p $(@D); rm -f $@
	@$(AR) qcs $@ $(filter %.o,$^)

$(BUILD)/gannet: $(BUILD)/server/main.c.o $(BUILD)/libgannet.a
	@echo "LINK $@ ($(if $(NVCC),CPU and CUDA,CPU only))"
	@$(LINK) $(ALLOCATOR)

$(LIBRARY): $(LIBRARY_OBJECTS) kernels/cuda/library/exports.map
	@echo "LINK $@"
	@$(CC) -shared $(LDFLAGS) -o $@ $(LIBRARY_OBJECTS) $(CUDA_LIBS) -lm \
		-Wl,-soname,$(@F),--no-undefined,--version-script=$(filter %.map,$^)

$(BUILD)/bench/grammar $(BUILD)/bench/schedule: $(BUILD)/bench/%: \
		$(BUILD)/bench/programs/%.c.o $(BUILD)/libgannet.a
	@$(LINK)

$(BUILD)/bench/load: $(call objects,bench/programs/load*.c) $(BUILD)/libgannet.a
	@$(LINK)

ifneq ($(CUBLAS),)
$(BUILD)/bench/gemm: $(BUILD)/kernels/cuda/bench/gemm.cu.o $(BUILD)/libgannet.a
	@mkdir -p $(@D)
	@$(LINK) -L$(dir $(CUBLAS)) -l:$(notdir $(CUBLAS)) -Wl,-rpath,$(dir $(CUBLAS))
else
$(BUILD)/bench/gemm: FORCE
	$(error the GEMM benchmark needs a CUDA toolkit with cuBLAS, and $(if $(NVCC),$(CUDA_ROOT) \
		has none; name another with NVCC=path,there is no usable nvcc))
endif

$(call executables,tests/tools/*.c): %: %.c.o $(BUILD)/libgannet.a
	@$(LINK)

TILE_TEST := $(BUILD)/tests/ops/test_tiles
$(TILE_TEST): $(BUILD)/kernels/cuda/tests/test_tiles.cu.o $(BUILD)/libgannet.a
	@mkdir -p $(@D)
	@$(LINK)

$(UNIT_TESTS): %: %.c.o $(BUILD)/tests/unit/main.c.o $(BUILD)/tests/libsupport.a \
		$(BUILD)/libgannet.a
	@$(LINK) $(shell pkg-config --libs check)

$(BUILD)/tests/unit/bench/test_window: $(BUILD)/bench/programs/load_window.c.o
$(BUILD)/tests/sim/test_simulation: private LIBS += \
	-Wl,--wrap=matcher_work_on_mask,--wrap=prefill_share_note

FAULTY_SERVER := $(BUILD)/tests/faults/gannet
$(FAULTY_SERVER): $(call objects,server/main.c tests/faults/device.c) $(BUILD)/libgannet.a
	@$(LINK) $(ALLOCATOR) -Wl,--wrap=cpu_open,--wrap=cuda_open,--wrap=mmap,--wrap=model_release_files

FUZZ_HARNESS := $(filter-out tests/fuzz/fuzz_%,$(wildcard tests/fuzz/*.c)) \
	tests/support/tiny_tokenizer.c
$(call executables,tests/fuzz/fuzz_*.c): %: %.c.o $(call objects,$(FUZZ_HARNESS)) \
		$(BUILD)/libgannet.a
	@$(LINK) -fsanitize=fuzzer
# No fuzzer tests the kernels, which are slow to instrument.
$(BUILD)/kernels/cpu/%.o: private C_FLAGS += \
	$(if $(findstring fuzzer,$(SANITIZE)),-fno-sanitize=all -O0)
# Tracing comparisons would take two thirds of a grammar's time.
$(BUILD)/text/grammar/%.o: private C_FLAGS += \
	$(if $(findstring fuzzer,$(SANITIZE)),-fno-sanitize-coverage=trace-cmp)

# PyTorch and the clients have their own environments, so that no other test comes to need them.
$(BUILD)/venv/installed: tests/requirements.txt
$(BUILD)/venv-torch/installed: tests/requirements-torch.txt tests/requirements.txt
$(BUILD)/venv-clients/installed: tests/requirements-clients.txt tests/requirements.txt
$(BUILD)/venv-clients/installed: WITHOUT_DEPENDENCIES := 'trl==1.21.0; python_version >= "3.11"'
$(BUILD)/venv/installed $(BUILD)/venv-torch/installed $(BUILD)/venv-clients/installed:
	@echo 'Installing $^ into $(@D)'
	@python3 -m venv $(@D)
	@$(@D)/bin/python -m pip install --quiet --disable-pip-version-check uv==0.13.15
	@$(@D)/bin/uv pip install --quiet --python $(@D) $(addprefix -r ,$^)
	@$(if $(WITHOUT_DEPENDENCIES),$(@D)/bin/uv pip install --quiet --python $(@D) --no-deps \
		$(WITHOUT_DEPENDENCIES))
	@touch $@

# Packages are compiled at their first import. Unless that is kept, each one costs seconds more.
unexport PYTHONDONTWRITEBYTECODE

-include $(patsubst %.o,%.d,$(OBJECTS) $(LIBRARY_OBJECTS) \
	$(call objects,server/main.c bench/programs/*.c kernels/cuda/bench/*.cu kernels/cuda/tests/*.cu \
	tests/*/*.c tests/unit/*/*.c))

# ---- Commands. Each installs first, then builds in a sub-make that sees what was installed.

JOBS = $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc))
SANITIZED := BUILD=$(BUILD)/sanitized NVCC= SANITIZE=address,undefined CFLAGS='-O1 -g1'
SANITIZED_PYTEST_ARGS := tests/api tests/text --ignore tests/api/test_openapi.py \
	--ignore tests/api/test_page.py
PYTEST_ARGS := $(addprefix --ignore tests/,benchmarks clients gpu kubernetes packers parity)
OWN_PYTHON := $(filter file,$(origin PYTHON))
TORCH_PYTHON := $(if $(OWN_PYTHON),$(BUILD)/venv-torch/bin/python,$(PYTHON))
CLIENTS_PYTHON := $(if $(OWN_PYTHON),$(BUILD)/venv-clients/bin/python,$(PYTHON))
# Runs share the cores, where NumPy's and PyTorch's threads would spin waiting for each other.
pytest_in = BUILD_DIR=$(BUILD) OMP_NUM_THREADS=1 $1 -m pytest -o cache_dir=$(BUILD)/pytest
PYTEST = $(call pytest_in,$(PYTHON))
INSTALL_FOR_TESTS := $(if $(OWN_PYTHON),scripts/install-packages.sh build test,:)

python: $(if $(OWN_PYTHON),$(BUILD)/venv/installed)
	@:

torch-python: $(if $(OWN_PYTHON),$(BUILD)/venv-torch/installed)
	@:

BENCH_PROGRAMS := $(BUILD)/bench/grammar $(BUILD)/bench/load $(BUILD)/bench/schedule
programs: $(BUILD)/gannet $(BENCH_PROGRAMS) $(UNIT_TESTS) $(call executables,tests/tools/*.c) \
	$(if $(NVCC),library $(TILE_TEST)) $(if $(CUBLAS),$(call objects,kernels/cuda/bench/*.cu))

library: $(if $(NVCC),$(LIBRARY))
	$(if $(NVCC),,$(error the kernel library needs nvcc, and there is no usable one))

op-suites: $(OP_SUITES) $(TILE_TEST)
	$(if $(NVCC),,$(error the GPU tests need nvcc, and there is no usable one))

sm80-programs:
	@$(MAKE) BUILD=$(BUILD)/sm80 NVCC=$(NVCC) CUDA_ARCH=80 op-suites library

gpu-programs: $(BUILD)/gannet $(FAULTY_SERVER) \
	$(call executables,tests/tools/*.c) op-suites library sm80-programs

# Builds for the GPUs that are here. Without one it leaves CUDA out, unless NVCC or CUDA_ARCH is given.
for-this-machine:
ifeq ($(and $(NVCC),$(filter file,$(origin CUDA_ARCH))),)
	@$(MAKE) $(JOBS) all
else
	@arch=$$(scripts/local-arch.sh $(NVCC)) || exit; \
	if [ -n "$$arch" ]; then $(MAKE) $(JOBS) all CUDA_ARCH="$$arch"; \
	else $(MAKE) $(JOBS) all $(if $(filter file,$(origin NVCC)),NVCC=); fi
endif

run:
	@scripts/install-packages.sh build run
	@$(PREPARE_GPU)
	@$(MAKE) for-this-machine
	@exec $(BUILD)/gannet $(if $(MODEL),--model "$(MODEL:~/%=$(HOME)/%)") $(ARGS)

install: $(BUILD)/gannet
	@packaging/install.sh "$(DESTDIR)" "$(PREFIX:~/%=$(HOME)/%)" "$(SYSCONFDIR:~/%=$(HOME)/%)" $<

# lib/gannet is where 0.1.0 kept a copy of cuBLASLt.
uninstall:
	cd "$(DESTDIR)$(PREFIX:~/%=$(HOME)/%)" && rm -rf bin/gannet lib/gannet lib/systemd/system/gannet.service

deb:
	@scripts/install-packages.sh build deb
	@$(PREPARE_GPU)
	@rm -rf $(BUILD)/deb
	@$(MAKE) $(JOBS) install DESTDIR=$(BUILD)/deb PREFIX=/usr SYSCONFDIR=/etc
	@packaging/deb.sh $(BUILD)/deb $(BUILD)

test-image:
	@scripts/install-packages.sh image
	python3 scripts/try_image.py --folder $(BUILD)/image --build-arg CUDA_ARCH='$(CUDA_ARCH)' $(IMAGES)

UNIT_RUNS := $(UNIT_TESTS:%=%.run)
.PHONY: $(UNIT_RUNS)
unit: $(UNIT_RUNS)
$(UNIT_RUNS): %.run: %
	@$<

# Tests often wait for a server's timer, so there are more workers than a small machine has cores.
pytest: python programs $(FAULTY_SERVER)
	$(PYTEST) --numprocesses 3 --dist loadfile --durations 5 $(PYTEST_ARGS)

# The two kinds run side by side, and the output of each is printed whole at its end.
TEST_BOTH = $(JOBS) --keep-going --output-sync=target pytest unit
test:
	@$(INSTALL_FOR_TESTS) browser
	@$(MAKE) $(TEST_BOTH)

test-sanitized:
	@$(INSTALL_FOR_TESTS)
	@$(MAKE) python
	@$(MAKE) $(SANITIZED) PYTHON=$(PYTHON) PYTEST_ARGS='$(SANITIZED_PYTEST_ARGS)' $(TEST_BOTH)

test-parity:
	@$(INSTALL_FOR_TESTS)
	@$(MAKE) $(JOBS) torch-python $(BUILD)/gannet $(call executables,tests/tools/*.c)
	$(call pytest_in,$(TORCH_PYTHON)) --numprocesses 2 --dist loadfile tests/parity

# Their dependencies ask for other versions of PyTorch and transformers than ours.
$(BUILD)/packers/installed: tests/requirements-packers.txt | torch-python
	@$(TORCH_PYTHON) -m uv pip install --quiet --python $(TORCH_PYTHON) --no-deps --target $(@D) -r $<
	@touch $@

.PHONY: test-packers
test-packers:
	@$(INSTALL_FOR_TESTS)
	@$(MAKE) $(JOBS) $(BUILD)/packers/installed $(BUILD)/gannet
	HF_HUB_OFFLINE=1 PYTHONPATH=$(BUILD)/packers $(call pytest_in,$(TORCH_PYTHON)) tests/packers

test-bench:
	@$(INSTALL_FOR_TESTS) bench
	@$(MAKE) $(JOBS) torch-python $(BUILD)/gannet $(BENCH_PROGRAMS)
	$(call pytest_in,$(TORCH_PYTHON)) tests/benchmarks

test-clients:
	@$(INSTALL_FOR_TESTS)
	@$(MAKE) $(JOBS) $(if $(OWN_PYTHON),$(BUILD)/venv-clients/installed) $(BUILD)/gannet
	$(call pytest_in,$(CLIENTS_PYTHON)) tests/clients

.PHONY: faults
faults:
	@$(INSTALL_FOR_TESTS)
	@$(MAKE) $(JOBS) python $(BUILD)/gannet $(FAULTY_SERVER)
	$(PYTEST) tests/faults tests/start/test_hub.py

.PHONY: test-replicas test-kubernetes
test-replicas:
	@$(INSTALL_FOR_TESTS)
	@$(MAKE) $(JOBS) python $(BUILD)/gannet
	FAIL_SKIPS=1 RESTARTS=$(or $(RESTARTS),100) $(PYTEST) -s tests/deploy/test_replicas.py

test-kubernetes:
	@$(INSTALL_FOR_TESTS)
	@$(MAKE) $(JOBS) python $(BUILD)/gannet
	FAIL_SKIPS=1 $(PYTEST) -s tests/kubernetes tests/deploy/test_manifests.py

.PHONY: soak soak-threads
SOAK = PYTHONPATH=tests $(PYTHON) -m soak
soak:
	@$(INSTALL_FOR_TESTS)
	@$(MAKE) $(JOBS) python $(BUILD)/gannet
	BUILD_DIR=$(BUILD) $(SOAK) $(SOAK_ARGS)

soak-threads: python
	@$(MAKE) $(JOBS) BUILD=$(BUILD)/threads NVCC= SANITIZE=thread CFLAGS='-Og -g1' \
		$(BUILD)/threads/gannet
	BUILD_DIR=$(BUILD)/threads $(SOAK) --answers 200 --cases 42 --draft

test-gpu:
	@$(INSTALL_FOR_TESTS)
	@$(if $(OWN_PYTHON),$(PREPARE_GPU))
	@$(MAKE) $(JOBS) torch-python gpu-programs
	PYTHON=$(TORCH_PYTHON) scripts/test-gpu.sh $(BUILD) $(BUILD)/sm80

bench:
	@$(INSTALL_FOR_TESTS) bench
	@$(if $(OWN_PYTHON),$(PREPARE_GPU))
	@$(MAKE) $(JOBS) torch-python $(BUILD)/gannet $(BENCH_PROGRAMS)
	BUILD_DIR=$(BUILD) $(TORCH_PYTHON) -m bench.run $(BENCH_ARGS)

bench-kernels:
	@$(INSTALL_FOR_TESTS)
	@$(if $(OWN_PYTHON),$(PREPARE_GPU))
	@$(MAKE) $(JOBS) torch-python library
	BUILD_DIR=$(BUILD) $(TORCH_PYTHON) -m bench.kernels.run $(BENCH_ARGS)

bench-gemm:
	@$(MAKE) $(JOBS) $(BUILD)/bench/gemm
	$(BUILD)/bench/gemm $(BENCH_ARGS)

FUZZ_TARGETS ?= $(patsubst tests/fuzz/fuzz_%.c,%,$(wildcard tests/fuzz/fuzz_*.c))
FUZZ_PROGRAMS := $(FUZZ_TARGETS:%=$(BUILD)/fuzz/tests/fuzz/fuzz_%)
.PHONY: fuzz
fuzz:
	@scripts/install-packages.sh build fuzz
	@$(MAKE) $(JOBS) BUILD=$(BUILD)/fuzz CC=clang NVCC= CFLAGS='-O1 -g1' \
		SANITIZE=address,undefined,fuzzer-no-link $(FUZZ_PROGRAMS)
	@printf '%s\n' $(FUZZ_PROGRAMS) | xargs -n 1 -P "$$(nproc)" tests/fuzz/run.sh

lint:
	@$(INSTALL_FOR_TESTS) lint
	@$(MAKE) python
	@PYTHON=$(PYTHON) scripts/lint.sh

clean:
	rm -rf $(BUILD)

help:
	@: $(info $(HELP))
