# make install PREFIX=DIR builds and installs the libraries, headers and commands. It needs cargo and a C compiler.
PREFIX ?= /usr/local
CARGO ?= cargo
# The reductions need the loops that -O3 vectorises.
CFLAGS ?= -O3
OBJCOPY ?= objcopy
# Where libfabric is, if the compiler does not find it by itself.
FABRIC_CFLAGS ?= $(shell pkg-config --cflags libfabric 2>/dev/null)
FABRIC_LIBS ?= $(shell pkg-config --libs-only-L libfabric 2>/dev/null) -lfabric
CARGO_TARGET_DIR ?= $(abspath ../target)

rust := $(CARGO_TARGET_DIR)/release
out := $(CARGO_TARGET_DIR)/am-c
version := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
# The names that the libraries export. Each name of OpenSHMEM also has a profiling form, with a p before it.
standard := shmem_* shmalloc shmemalign shrealloc shfree start_pes _my_pe _num_pes
public := amcell_* shmemx_* $(standard) $(standard:%=p%)
system := -pthread -ldl -lm
has_fabric := $(shell $(CC) $(FABRIC_CFLAGS) -fsyntax-only -include rdma/providers/fi_prov.h -xc /dev/null 2>/dev/null && echo yes)
# Not every shell expands a ~ in an argument.
prefix := $(shell realpath -ms "$$(echo '$(PREFIX)' | sed "s,^~,$$HOME,")")
root := $(DESTDIR)$(prefix)

.PHONY: all rust install
all: $(out)/libamcell.so.0 $(out)/libamcell.a $(if $(has_fabric),$(out)/libamcell-fi.so)

$(rust)/libam_c.a: rust
	@:
rust:
	$(CARGO) build --locked --release --target-dir '$(CARGO_TARGET_DIR)' -p am-c -p amcell

$(out)/shmem.o: src/shmem.c $(wildcard include/*.h include/amcell-internal/*.h)
	mkdir -p $(out)
	$(CC) $(CFLAGS) -std=gnu11 -fPIC -fwrapv -Wall -Wextra -Wno-unused-parameter -Werror -Iinclude -c -o $@ $<

# One object in which only the public names are global, so that none clashes with a program's or another Rust
# library's. Rust's bitcode goes too, as tools that have an older LLVM fail on it.
$(out)/amcell.o: $(out)/shmem.o $(rust)/libam_c.a Makefile
	$(LD) -r -o $@.all $< --whole-archive $(rust)/libam_c.a
	$(OBJCOPY) -R .llvmbc -R .llvmcmd --strip-debug --wildcard $(public:%=-G '%') -L 'amcell_shmem_*' -L 'amcell_fabric_*' $@.all $@

$(out)/libamcell.a: $(out)/amcell.o
	rm -f $@
	$(AR) rcs $@ $<

# It cannot be unloaded, as its threads go on running.
$(out)/libamcell.so.0: $(out)/amcell.o
	$(CC) $(LDFLAGS) -shared -o $@ -Wl,-soname,libamcell.so.0,--gc-sections,-z,nodelete,-z,defs $< $(system)

# The provider has its own copy of amcell, and exports only its entry point. A table of libfabric's may have more
# calls than are named here, as its first field says how many there are.
$(out)/libamcell-fi.so: $(wildcard src/fabric/*.[ch]) $(rust)/libam_c.a Makefile
	mkdir -p $(out)
	$(CC) $(CFLAGS) $(FABRIC_CFLAGS) $(LDFLAGS) -std=gnu11 -fPIC -fvisibility=hidden -shared -o $@ \
		-Wall -Wextra -Wno-unused-parameter -Wno-missing-field-initializers -Werror \
		-DVERSION_MAJOR=$(word 1,$(subst ., ,$(version))) -DVERSION_MINOR=$(word 2,$(subst ., ,$(version))) \
		src/fabric/*.c $(rust)/libam_c.a -Wl,--exclude-libs,ALL,--gc-sections,--strip-debug,-z,nodelete,-z,defs $(FABRIC_LIBS) $(system)

install: all
	install -d '$(root)/bin' '$(root)/include/mpp' '$(root)/include/amcell-internal' '$(root)/lib/pkgconfig'
	install -m 644 include/*.h '$(root)/include'
	install -m 644 include/mpp/*.h '$(root)/include/mpp'
	install -m 644 include/amcell-internal/*.h '$(root)/include/amcell-internal'
	install -m 644 $(out)/libamcell.a $(out)/libamcell.so.0 '$(root)/lib'
	ln -sf libamcell.so.0 '$(root)/lib/libamcell.so'
	install $(rust)/amcell bin/oshcc bin/oshrun '$(root)/bin'
	for name in oshc++ oshcxx oshCC; do ln -sf oshcc '$(root)'/bin/$$name; done
	for name in amcell shmem; do \
		printf '%s\n' 'prefix=$(prefix)' "Name: $$name" 'Description: Active Messages and OpenSHMEM 1.6 over UDP' \
			'Version: $(version)' 'Cflags: -I"$${prefix}/include"' 'Libs.private: $(system)' \
			'Libs: -L"$${prefix}/lib" -Wl,-rpath,"$${prefix}/lib" -lamcell' >'$(root)'/lib/pkgconfig/$$name.pc; \
	done
ifdef has_fabric
	install -D -m 644 $(out)/libamcell-fi.so '$(root)/lib/libfabric/libamcell-fi.so'
	install bin/amcell-mpirun '$(root)/bin'
else
	@echo "The provider for MPI is left out, as libfabric's headers are missing. Debian has them in libfabric-dev."
endif
