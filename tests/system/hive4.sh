#!/usr/bin/env bash
# Runs a script on Hive 4, in local MapReduce mode with an in-memory metastore. It opens no port.
# usage: hive4.sh WORK_DIRECTORY SCRIPT. Needs Maven. HIVE_JAVA names a Java 17, which Hive 4.1 requires.
set -euo pipefail
sources=$(cd "$(dirname "$0")/hive4" && pwd)
jars=$("$sources/../fetch-jars.sh" hive4)
script=$(realpath "$2")
mkdir -p "$1/tmp"
cd "$1"

options=()
for package in java.net java.util java.lang java.nio java.io java.util.concurrent java.util.concurrent.atomic \
    java.lang.reflect java.math java.util.regex; do
    options+=("--add-opens=java.base/$package=ALL-UNNAMED")
done
for setting in \
    "javax.jdo.option.ConnectionURL=jdbc:derby:memory:meta;create=true" \
    datanucleus.schema.autoCreateAll=true hive.metastore.schema.verification=false \
    "hive.metastore.warehouse.dir=file://$PWD/warehouse" "hive.exec.scratchdir=$PWD/scratch" \
    "hive.exec.local.scratchdir=$PWD/local" "hive.downloaded.resources.dir=$PWD/resources" \
    "hadoop.tmp.dir=$PWD/hadoop" "mapreduce.jobtracker.staging.root.dir=$PWD/staging" \
    fs.defaultFS=file:/// mapreduce.framework.name=local hive.execution.engine=mr \
    hive.exec.submit.local.task.via.child=false hive.exec.counters.pull.interval=20 mapreduce.task.io.sort.mb=8 \
    hive.exec.show.job.failure.debug.info=false hive.auto.convert.join=false hive.stats.autogather=false \
    hive.stats.column.autogather=false hive.query.results.cache.enabled=false \
    hive.materializedview.rewriting=false hive.server2.materializedviews.registry.impl=DUMMY; do
    options+=("-Dconf.$setting")
done
export LC_ALL=C.UTF-8
exec "${HIVE_JAVA:-java}" -Xmx2g -XX:TieredStopAtLevel=1 -XX:+UseSerialGC "${options[@]}" \
    -Dlog4j2.level=OFF -Duser.timezone="${TZ:-UTC}" -Duser.home="$PWD" -Djava.io.tmpdir="$PWD/tmp" \
    -cp "$jars/*" "$sources/RunScript.java" "$script"
