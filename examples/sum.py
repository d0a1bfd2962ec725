#!/usr/bin/env python3
"""Combiner and reducer: sums the counts of adjacent rows that have the same word."""

import sys
from itertools import groupby

for word, rows in groupby((line.split("\t") for line in sys.stdin), key=lambda row: row[0]):
    print(word, sum(int(count) for _, count in rows), sep="\t")
