# make install PREFIX=DIR builds and installs the libraries, headers and commands. It needs cargo and a C compiler.
PREFIX ?= /usr/local
CARGO ?= cargo
# The reductions need the loops that -O3 vectorises.
CFLAGS ?= -O3
OBJCOPY ?= objcopy
CARGO_TARGET_DIR ?= $(abspath ../target)

rust := $(CARGO_TARGET_DIR)/release
out := $(CARGO_TARGET_DIR)/am-c
version := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
# The names that the libraries export. Each name of OpenSHMEM also has a profiling form, with a p before it.
standard := shmem_* shmalloc shmemalign shrealloc shfree start_pes _my_pe _num_pes
public := amcell_* $(standard) $(standard:%=p%)
system := -pthread -ldl -lm
# Not every shell expands a ~ in an argument.
prefix := $(shell realpath -ms "$$(echo '$(PREFIX)' | sed "s,^~,$$HOME,")")
root := $(DESTDIR)$(prefix)

.PHONY: all rust install
all: $(out)/libamcell.so.0 $(out)/libamcell.a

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
	$(OBJCOPY) -R .llvmbc -R .llvmcmd --strip-debug --wildcard $(public:%=-G '%') -L 'amcell_shmem_*' $@.all $@

$(out)/libamcell.a: $(out)/amcell.o
	rm -f $@
	$(AR) rcs $@ $<

# It cannot be unloaded, as its threads go on running.
$(out)/libamcell.so.0: $(out)/amcell.o
	$(CC) $(LDFLAGS) -shared -o $@ -Wl,-soname,libamcell.so.0,--gc-sections,-z,nodelete,-z,defs $< $(system)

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
