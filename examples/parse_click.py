#!/usr/bin/env python3
"""Mapper: parses each line of a request log into date, media, slot, device and cost."""

import sys

for line in sys.stdin:
    time, _, url = line.split()
    query = dict(pair.split("=") for pair in url.partition("?")[2].split("&"))
    print(time[:10].replace("-", ""), query["media"], query["slot"], query.get("idfa", r"\N"), query["cost"], sep="\t")
