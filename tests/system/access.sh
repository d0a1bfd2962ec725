#!/usr/bin/env bash
# Checks that output files get the same group, setgid bit and ACLs as a file that `touch` creates in the same directory.
# Needs root, setfacl and setpriv, and the tools on PATH.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 777 "$work"
cd "$work"
mkdir bin
cp "$(command -v hpipe)" "$(command -v hshuffle)" "$(command -v hsort)" bin
PATH=$work/bin:$PATH
seq 4 | sed 's/$/\tx/' > in

print_permissions() { stat -c '%G %a' "$1"; getfacl -cp "$1"; }
run_as_group_member() { setpriv --reuid 4001 --regid 4001 --groups 4000 "$@"; }

# Usage: check_permissions DIRECTORY COMMAND...
# COMMAND must preserve DIRECTORY's owner and permissions, and its last data file must match one created by `touch`.
check_permissions() {
    local directory=$1 before
    shift
    before=$(stat -c %u "$directory"; print_permissions "$directory")
    "$@"
    test "$(stat -c %u "$directory"; print_permissions "$directory")" = "$before"
    "${run_as[@]}" touch "$directory/_reference"
    test "$(print_permissions "$(find "$directory" -name '0*' | sort | tail -n 1)")" = "$(print_permissions "$directory/_reference")"
    rm "$directory/_reference"
}

passed=0
for writer in command run_as_group_member; do
    run_as=("$writer")
    for mode in --append --overwrite; do
        rm -rf t p
        hshuffle in -o t
        hshuffle in --partition-by day=1 -o p
        chgrp 4000 t p p/day=1
        chmod 2770 t p p/day=1
        setfacl -m u:4002:rx -d -m u:4002:r t p/day=1
        check_permissions t "$writer" hshuffle in -o t "$mode"
        check_permissions p/day=1 "$writer" hshuffle in --partition-by day=1 -o p "$mode"
        check_permissions t "$writer" hsort --each t
        passed=$((passed + 3))
    done
done

cp in out
setfacl -m u:4002:rw out
before=$(print_permissions out)
hsort in -o out
test "$(print_permissions out)" = "$before"

# A commit that cannot replace its second partition rolls back the first.
rm -rf p
printf '1\ta\n2\tb\n' > two
run_as_group_member hshuffle two --partition-by '2 as p' -o p
chmod 555 p/p=b
if printf '3\ta\n4\tb\n' > two && run_as_group_member hshuffle two --partition-by '2 as p' -o p --overwrite 2> /dev/null; then exit 1; fi
test "$(hsort p | paste -s)" = "$(printf '1\ta\t2\tb')"

echo "access: $((passed + 2)) passed, 0 failed"
