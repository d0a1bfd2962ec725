#!/usr/bin/env python3
"""Reducer: splits each user's time-ordered visits into sessions at every gap of more than 30 minutes."""

import sys
from datetime import datetime, timedelta
from itertools import groupby

SESSION_TIMEOUT = timedelta(minutes=30)
user_count = 0

for user, visits in groupby((line.split("\t") for line in sys.stdin), key=lambda row: row[0]):
    user_count += 1
    sessions: list[list[datetime]] = []
    for time in (datetime.fromisoformat(visit[1]) for visit in visits):
        if not sessions or time - sessions[-1][-1] > SESSION_TIMEOUT:
            sessions.append([])
        sessions[-1].append(time)
    for times in sessions:
        print(user, times[0], int((times[-1] - times[0]).total_seconds()), len(times), sep="\t")

print(f"reporter:counter:sessions,users,{user_count}", file=sys.stderr)
