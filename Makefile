# `make` builds build/gannet and installs nothing.
comma := ,
BUILD ?= build
NVCC ?= $(shell command -v nvcc)
CUDA_ARCH ?= 80 90a
CFLAGS ?= -O2 -g
SANITIZE ?=

PACKAGES := libmicrohttpd libcjson libutf8proc libpcre2-8 libcurl
WARNINGS := -Wall -Wextra $(if $(WERROR),-Werror)
SANITIZE_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all)
# Contraction is off because the compiler may fuse one loop and not its twin, which changes bits.
C_FLAGS = -std=c11 -D_GNU_SOURCE -I. -pthread -ffp-contract=off $(WARNINGS) -Wshadow \
	-Wstrict-prototypes $(SANITIZE_FLAGS) $(CFLAGS)
LIBS = $(shell pkg-config --libs $(PACKAGES)) -lm -pthread $(CUDA_LIBS)
ALLOCATOR := $(if $(SANITIZE),,-Wl,--push-state,--no-as-needed -ljemalloc -Wl,--pop-state)

SOURCES := $(filter-out server/main.c,$(wildcard base/*.c config/*.c kvcache/*.c kernels/dtype.c \
	kernels/cpu/*.c engine/*.c engine/*/*.c server/*.c))
ifeq ($(NVCC),)
SOURCES += kernels/no_cuda.c
else
SOURCES += $(wildcard kernels/cuda/*.cu)
CUDA_ROOT := $(abspath $(dir $(realpath $(NVCC)))..)
CUDA_LIBS := -L$(CUDA_ROOT)/lib64 -L$(CUDA_ROOT)/lib -lcudart_static -ldl -lrt -lstdc++
# The PTX is that of sm_80, which every later card can compile.
NVCC_FLAGS := -std=c++17 -O3 -I. -Xcompiler -fPIC,-Wall,-Wextra \
	$(if $(WERROR),-Werror all-warnings -Xcompiler -Werror) \
	$(foreach arch,$(CUDA_ARCH),-gencode arch=compute_$(arch),code=sm_$(arch)) \
	$(if $(filter 80,$(CUDA_ARCH)),-gencode arch=compute_80$(comma)code=compute_80)
endif
OBJECTS := $(SOURCES:%=$(BUILD)/%.o)

UNIT_TESTS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/unit/test_*.c))
TEST_SUPPORT := $(patsubst %,$(BUILD)/%.o,$(wildcard tests/support/*.c))

.PHONY: all clean unit
.SECONDARY:
all: $(BUILD)/gannet

$(BUILD)/gannet: $(BUILD)/server/main.c.o $(BUILD)/libgannet.a
	$(CC) $(SANITIZE_FLAGS) $(LDFLAGS) -o $@ $^ $(ALLOCATOR) $(LIBS)

$(BUILD)/libgannet.a: $(OBJECTS)
	rm -f $@ && $(AR) qcs $@ $^

$(BUILD)/tests/libsupport.a: $(TEST_SUPPORT)
	mkdir -p $(@D) && rm -f $@ && $(AR) qcs $@ $^

$(BUILD)/tests/unit/test_%: $(BUILD)/tests/unit/test_%.c.o $(BUILD)/tests/unit/main.c.o \
		$(BUILD)/tests/libsupport.a $(BUILD)/libgannet.a
	$(CC) $(SANITIZE_FLAGS) $(LDFLAGS) -o $@ $^ $(shell pkg-config --libs check) $(LIBS)

$(BUILD)/tests/tools/%: $(BUILD)/tests/tools/%.c.o $(BUILD)/libgannet.a
	$(CC) $(SANITIZE_FLAGS) $(LDFLAGS) -o $@ $^ $(LIBS)

$(BUILD)/%.c.o: %.c
	@mkdir -p $(@D)
	$(CC) $(C_FLAGS) -MMD -MP -c -o $@ $<

$(BUILD)/%.cu.o: %.cu
	@mkdir -p $(@D)
	$(NVCC) $(NVCC_FLAGS) -MMD -MP -c -o $@ $<

unit: $(UNIT_TESTS)
	@set -e; for test in $^; do $$test; done

clean:
	rm -rf $(BUILD)

-include $(shell find $(BUILD) -name '*.[cu].d' -o -name '*.cu.d' 2>/dev/null | grep -v /venv/)
