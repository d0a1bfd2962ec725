#!/usr/bin/env bash
# Fetches the dependencies of NAME/pom.xml once, and prints their directory.
# usage: fetch-jars.sh NAME. Needs Maven.
set -euo pipefail
system_tests=$(cd "$(dirname "$0")" && pwd)
jars=$(realpath -m "$system_tests/../../.ci/$1")
if [ ! -e "$jars/complete" ]; then
    mvn -B -q -f "$system_tests/$1/pom.xml" dependency:copy-dependencies -DoutputDirectory="$jars" >&2
    touch "$jars/complete"
fi
echo "$jars"
