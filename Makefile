# `make install PREFIX=~/.local` installs the tools, their man pages and their completions.

PREFIX ?= /usr/local

BIN ?= $(or $(CARGO_TARGET_DIR),target)/release

# The process viewer owns the man page and the completions that are called htop.
TOOLS := hagg hjob hjoin hmap hmerge hql hshuffle hsort htable htopn
ROOT := $(DESTDIR)$(PREFIX:~/%=$(HOME)/%)
IS_HPIPE_HTOP := "$(ROOT)/bin/htop" --help 2> /dev/null | grep -q htopn

.PHONY: build install uninstall benchmarks
build:
	cargo build --release --locked

install: build
	mkdir -p "$(ROOT)"
	cd "$(ROOT)" && mkdir -p bin share/man/man1 share/man/man7 \
	  share/bash-completion/completions share/zsh/site-functions share/fish/vendor_completions.d
	install -m 755 "$(BIN)/hpipe" "$(ROOT)/bin/"
	set -e; for tool in $(TOOLS); do \
	  ln -sf hpipe "$(ROOT)/bin/$$tool"; \
	  install -m 644 man/$$tool.1 "$(ROOT)/share/man/man1/"; \
	  "$(BIN)/$$tool" --completions bash > "$(ROOT)/share/bash-completion/completions/$$tool"; \
	  "$(BIN)/$$tool" --completions zsh > "$(ROOT)/share/zsh/site-functions/_$$tool"; \
	  "$(BIN)/$$tool" --completions fish > "$(ROOT)/share/fish/vendor_completions.d/$$tool.fish"; \
	done
	install -m 644 man/hpipe.7 "$(ROOT)/share/man/man7/"
	if [ ! -e "$(ROOT)/bin/htop" ] || $(IS_HPIPE_HTOP); then ln -sf hpipe "$(ROOT)/bin/htop"; \
	else echo "$(ROOT)/bin/htop is the process viewer, and stays; use htopn"; fi

uninstall:
	if $(IS_HPIPE_HTOP); then rm "$(ROOT)/bin/htop"; fi
	cd "$(ROOT)" && for tool in $(TOOLS); do \
	  rm -f bin/$$tool share/man/man1/$$tool.1 share/bash-completion/completions/$$tool \
	    share/zsh/site-functions/_$$tool share/fish/vendor_completions.d/$$tool.fish; \
	done && rm -f bin/hpipe share/man/man7/hpipe.7

# docs/speed.md has the set-up. A benchmark fails if a job misses its target, which must not stop the report.
benchmarks: build
	-python3 benches/benchmark.py --bin "$(BIN)" --json "$(BIN)/rows.json"
	-python3 benches/query_benchmark.py --bin "$(BIN)" --json "$(BIN)/queries.json"
	python3 benches/report.py docs/speed.svg "$(BIN)/rows.json" "$(BIN)/queries.json"
