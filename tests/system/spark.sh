#!/usr/bin/env bash
# Runs jobs on two real Spark executors, and compares their files with the local engine's.
# Needs the tools, Java and pyspark on PATH.
set -euo pipefail
examples=$(cd "$(dirname "$0")/../../examples" && pwd)
bin=$(dirname "$(command -v hjob)")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

SPARK_HOME=$(python3 -c 'import pyspark; print(pyspark.__path__[0])')
export SPARK_HOME SPARK_SCALA_VERSION=2.13 SPARK_LOCAL_IP=127.0.0.1 SPARK_WORKER_DIR=$work/worker
engine=(--engine spark --master 'local-cluster[2,1,1024]' --conf spark.ui.enabled=false)
passed=0

record_pass() {
    passed=$((passed + 1))
    echo "ok: $1"
}

# Runs `hjob ARGS` on both engines. The tables and the stderr output must be identical.
compare_engines() {
    local name=$1
    shift
    hjob "$@" -o "local/$name" 2> local.stderr
    hjob "${engine[@]}" "$@" -o "spark/$name" 2> spark.stderr || { cat spark.stderr; false; }
    diff -r "local/$name" "spark/$name"
    diff local.stderr spark.stderr
    record_pass "$name"
}

run_examples() {
    make -s -C "$examples" BIN="$bin" ROWS=60000 OUT="$work/$1" ENGINE="${*:2}" report stocks words sessions
}
run_examples local > local.stderr 2>&1
run_examples spark "${engine[@]@Q}" > spark.stderr 2>&1 || { cat spark.stderr; false; }
diff local.stderr spark.stderr
# On Spark, ORDER BY range-partitions at sampled keys, so the file boundaries differ and only the row order is compared.
diff -r -x order_by local spark
cmp <(cat local/order_by/0*) <(cat spark/order_by/0*)
test "$(find spark/order_by -name '0*' -size +10k | wc -l)" = 3
record_pass 'the examples'

visits=(-H local/visits.txt --split-size 200K)
# Spark parses paths as URIs, so this name contains a space and a # to test their escaping.
compare_engines 'round robin #1' "${visits[@]}" -n 5 --partition-by all=1,page --where "page < '/page/12'" --compress gzip
compare_engines top "${visits[@]}" -n 3 -k user --sort-by page:desc --limit 700

# The first attempt at one split kills its executor. Speculation adds second attempts of others.
cat > kill_executor_once.sh <<'END'
if [ "$mapreduce_task_partition" = 5 ] && [ -n "${SPARK_EXECUTOR_DIRS:-}" ] && mkdir "$1/killed" 2> /dev/null; then
    head -n 100
    process=$$
    until grep -qa CoarseGrainedExecutorBackend "/proc/$process/cmdline"; do
        process=$(awk '/^PPid/ {print $2}' "/proc/$process/status")
    done
    kill -KILL "$process"
    sleep 300
fi
echo reporter:counter:test,splits,1 >&2
cat
END
engine+=(--conf spark.speculation=true --conf spark.speculation.quantile=0.1 --conf spark.speculation.multiplier=0.1)
compare_engines killed "${visits[@]}" --map "sh kill_executor_once.sh $work" --map-as '*' --file kill_executor_once.sh -n 4 --cluster-by user
test -d killed

if hjob "${engine[@]}" "${visits[@]}" --map 'echo no good >&2; exit 3' --map-as a -o failed 2> spark.stderr; then false; fi
grep -qx 'no good' spark.stderr
grep -q 'exited with status 3' spark.stderr
test ! -e failed
test -z "$(find . -name '*.hpipe-*')"
record_pass 'a failed job reports its cause and leaves no files'

echo "spark: $passed passed, 0 failed"
