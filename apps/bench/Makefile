# Builds OUT/rankweave-bench against the header in INCLUDE and the library in LIB.
# It has the cases on a GPU if CUDA_HOME has nvcc. `make bench` at the top of the source tree sets all but that.
INCLUDE ?= ../../include
LIB ?= ../../target/release
OUT ?= $(LIB)
CUDA_HOME ?= /usr/local/cuda
MPICC ?= mpicc
CFLAGS ?= -O2 -Wall -Wextra

SOURCES := $(filter-out gpu%,$(wildcard *.c))
LIBS := -L$(LIB) -Wl,-rpath,$(abspath $(LIB)) -lrankweave -lm

ifneq ($(wildcard $(CUDA_HOME)/bin/nvcc),)
SOURCES += $(wildcard gpu*.c) $(OUT)/bench-kernels.o
CUDA_FLAGS := -DWITH_CUDA -isystem $(CUDA_HOME)/include
LIBS += -L$(CUDA_HOME)/lib64 -Wl,-rpath,$(CUDA_HOME)/lib64 -L$(CUDA_HOME)/lib64/stubs -lcublas -lcudart -lcuda -lstdc++
endif

$(OUT)/rankweave-bench: $(SOURCES) $(wildcard *.h) $(INCLUDE)/rankweave.h
	$(MPICC) -std=c11 $(CFLAGS) $(CUDA_FLAGS) -I$(INCLUDE) $(SOURCES) $(LIBS) -o $@

$(OUT)/bench-kernels.o: kernels.cu kernels.h noise.h
	$(CUDA_HOME)/bin/nvcc -O2 -arch=all-major -Xcompiler -fPIC -c $< -o $@
