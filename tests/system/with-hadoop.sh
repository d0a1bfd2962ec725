#!/usr/bin/env bash
# Runs a command with HDFS and two Hive Metastores on loopback.
# usage: with-hadoop.sh COMMAND... Needs Maven, and pyspark for the jars of Hive 2.3. HIVE_JAVA names a JDK 17.
# The command gets HDFS_URL, HADOOP_CONF_DIR, METASTORE_URL (Hive 4) and METASTORE_2_URL (Hive 2.3).
# HDFS_BLOCK_SIZE is 1m by default, so that small files have many blocks.
set -euo pipefail
system_tests=$(cd "$(dirname "$0")" && pwd)
hadoop_jars=$("$system_tests/fetch-jars.sh" hadoop)
hive4_jars=$("$system_tests/fetch-jars.sh" hive4)
hive2_jars=$(python3 -c 'import pyspark; print(pyspark.__path__[0])')/jars
java=${HIVE_JAVA:-/usr/lib/jvm/java-17-openjdk-$(dpkg --print-architecture)/bin/java}
work=$(mktemp -d)
server_ids=()
trap 'kill -9 "${server_ids[@]}" 2> /dev/null; wait 2> /dev/null; rm -rf "$work"' EXIT

# usage: start_server NAME JARS CLASS ARGUMENTS...
start_server() {
    (
        cd "$work"
        LC_ALL=C.UTF-8 exec "$java" -Xmx2g -XX:+UseSerialGC -Djava.io.tmpdir="$work" -Duser.home="$work" \
            --add-opens=java.base/java.{lang,net}=ALL-UNNAMED -cp "$2/*" "$system_tests/hadoop/$3.java" "${@:4}"
    ) > "$work/$1.log" 2>&1 &
    server_ids+=($!)
}

# Prints the URL that the server NAME writes to FILE when it is ready.
# usage: wait_for_url NAME FILE
wait_for_url() {
    for _ in {1..1200}; do
        if [ -s "$2" ]; then
            cat "$2"
            return
        fi
        kill -0 "${server_ids[@]}" 2> /dev/null || break
        sleep 0.2
    done
    echo "$1 did not start:" >&2
    tail -n 40 "$work/$1.log" >&2
    return 1
}

start_server hdfs "$hadoop_jars" RunHdfs "$work"
HDFS_URL=$(wait_for_url hdfs "$work/url")
start_server hive4 "$hive4_jars" RunMetastore "$work/hive4.url" "$HDFS_URL/hive4"
start_server hive2 "$hive2_jars" RunMetastore "$work/hive2.url" "$HDFS_URL/hive2"
METASTORE_URL=$(wait_for_url hive4 "$work/hive4.url")
METASTORE_2_URL=$(wait_for_url hive2 "$work/hive2.url")
export HDFS_URL METASTORE_URL METASTORE_2_URL HADOOP_CONF_DIR=$work
"$@"
