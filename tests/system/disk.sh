#!/usr/bin/env bash
# Fills a real file system, writes a table at its mount point, and traces the fsync calls of an overwrite.
# Needs the tools and strace on PATH, and permission to create a mount namespace.
set -euo pipefail
if [ "${1:-}" != inside ]; then
    exec unshare --map-root-user --mount "$0" inside
fi
work=$(mktemp -d)
mkdir "$work/small"
mount -t tmpfs -o size=1m none "$work/small"
trap 'cd /; umount "$work/small"; rm -rf "$work"' EXIT
cd "$work"
seq 400000 > big
echo old > small/out
hshuffle small/out --partition-by day=1 -o small/t

assert_disk_full() {
    local expected=$1
    shift
    if "$@" 2> stderr; then false; fi
    diff <(echo "$expected: No space left on device") stderr
    diff <(printf 'old\nold\t1\nout\nt\n') <(cat small/out; hmap small/t; ls -A small)
}

assert_disk_full 'hsort: small/out' hsort big -o small/out
assert_disk_full 'hsort: cannot spill to small (-T sets the spill directory)' hsort big -S 200K -T small -o small/out
assert_disk_full 'hshuffle: small/t' hshuffle big --partition-by day=1 -o small/t --overwrite
assert_disk_full 'hshuffle: small/t' hshuffle big --partition-by day=1 --using cat -o small/t --append

# Neither several merge passes nor an output on the spill file system need twice the input's space.
rm -r small/*
mount -o remount,size=12m small
shuf --random-source=big big | sed 's/$/\tsome padding/' > eight-mb
LC_ALL=C sort eight-mb > sorted
hsort eight-mb -S 600K -T small | cmp - sorted
hsort eight-mb -S 8M -T small -o small/out
cmp small/out sorted
rm small/out

seq 3 | hshuffle -n 2 -o small
hshuffle --from 'seq 4 5' -n 1 -o small --overwrite
diff <(printf '4\n5\n000000_0\n_SUCCESS\n_table.json\n') <(hmap small; ls -A small)

# Every new file is synced before the rename exchange, and the parent directory before any old file is removed.
hshuffle --from 'seq 3' -n 2 -o t
strace -f -qq -y -o calls -e trace=fsync,syncfs,renameat2,unlinkat,unlink hshuffle big -n 2 -o t --overwrite
diff <(printf 'sync data\nsync data\nswap\nsync directory\nremove\nremove\n') <(sed -nE \
    -e 's/.*fsync\(.*00000._0>.*/sync data/p' -e 's/.*RENAME_EXCHANGE.*/swap/p' \
    -e "s|.*fsync\([0-9]+<$work>.*|sync directory|p" -e 's/.*unlink.*00000._0.*/remove/p' calls)
# The default memory budget is a quarter of the cgroup limit. A tmpfs mocks the limit files of cgroup v1 and v2.
mount -t tmpfs none /sys/fs/cgroup
mkdir /sys/fs/cgroup/memory
for limit in 4000000:spills 400000000:fits; do
    echo "${limit%:*}" | tee /sys/fs/cgroup/memory.max > /sys/fs/cgroup/memory/memory.limit_in_bytes
    hsort big -o out --stats stats
    test "$(if grep -q '"spills": 0' stats; then echo fits; else echo spills; fi)" = "${limit#*:}"
done
echo 'disk: 9 passed, 0 failed'
