#!/usr/bin/env python3
"""Print deterministic synthetic data for the examples.

usage: generate.py click_log|prices|text|visits ROWS
"""

import random
import sys
from collections.abc import Iterator
from datetime import datetime, timedelta

next_random = random.Random(1).random


def random_below(limit: int, skew: int = 1) -> int:
    return int(next_random() ** skew * limit)


def generate_click_log(row_count: int) -> Iterator[str]:
    for _ in range(row_count):
        time = datetime(2018, 3, 30) + timedelta(seconds=random_below(12 * 86400))
        device = ["", "&idfa=", f"&idfa=D{random_below(5000):04}", f"&idfa=D{random_below(5000):04}"][random_below(4)]
        query = f"media={random_below(40, 2)}&slot={random_below(12)}{device}&cost={random_below(700000, 4) / 100:.2f}"
        yield f"{time.isoformat()} GET /click?{query}"


def generate_prices(_: int) -> Iterator[str]:
    yield "exchange\tsymbol\tymd\tclose"
    for day in (5, 4, 3, 2):
        for exchange, symbol in [("NASDAQ", "AAPL"), ("NASDAQ", "INTC"), ("NYSE", "GE"), ("NYSE", "IBM")]:
            yield f"{exchange}\t{symbol}\t2024-01-0{day}\t{50 + random_below(15000) / 100:.2f}"


def generate_text(row_count: int) -> Iterator[str]:
    words = [
        prefix + stem
        for prefix in ["", "re", "un", "pre"]
        for stem in ["sort", "map", "merge", "join", "hash", "split"]
    ]
    for _ in range(row_count):
        yield " ".join(words[random_below(len(words), 2)] for _ in range(1 + random_below(6))).capitalize() + "."


def generate_visits(row_count: int) -> Iterator[str]:
    yield "user\ttime\tpage"
    for _ in range(row_count):
        yield f"u{random_below(row_count // 40, 2)}\t{datetime(2024, 1, 1) + timedelta(seconds=random_below(86400))}\t/page/{random_below(50)}"


GENERATORS = {
    "click_log": generate_click_log,
    "prices": generate_prices,
    "text": generate_text,
    "visits": generate_visits,
}

if __name__ == "__main__":
    generate_rows = GENERATORS[sys.argv[1]]
    sys.stdout.writelines(f"{line}\n" for line in generate_rows(int(sys.argv[2])))
