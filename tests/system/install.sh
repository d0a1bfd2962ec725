#!/usr/bin/env bash
# `make install` installs every file, keeps an existing process viewer, and can be undone.
# Needs mandoc, zsh and fish. Arguments go to make.
set -euo pipefail
cd "$(dirname "$0")/../.."
prefix=$(mktemp -d)
trap 'rm -rf "$prefix"' EXIT

make -s install PREFIX="$prefix" "$@"
test "$(seq 3 | "$prefix/bin/htop" -n 1 -k 1:int:desc)" = 3
test "$(find "$prefix" -name 'htop*' ! -name 'htopn*')" = "$prefix/bin/htop"
test "$(readlink "$prefix/bin/hsort")" = hpipe
test "$(du -sm "$prefix" | cut -f 1)" -le 45
mandoc -T lint "$prefix"/share/man/*/*
for file in "$prefix"/share/zsh/site-functions/*; do zsh -n "$file"; done
for file in "$prefix"/share/bash-completion/completions/*; do bash -n "$file"; done
fish --no-config -c "source $prefix/share/fish/vendor_completions.d/hsort.fish; complete -C 'hsort --uni'" | grep -q '^--unique'

make -s uninstall PREFIX="$prefix"
test -z "$(find "$prefix" ! -type d)"

printf '#!/bin/sh\necho viewer\n' > "$prefix/bin/htop"
chmod +x "$prefix/bin/htop"
make -s install PREFIX="$prefix" "$@" > /dev/null
test "$("$prefix/bin/htop")" = viewer

echo 'install: 3 passed, 0 failed'
