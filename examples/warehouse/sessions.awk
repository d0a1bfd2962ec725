# Prints each session's user and page count. A session ends after 30 minutes of inactivity.
BEGIN { FS = OFS = "\t" }
NR > 1 && ($1 != user || $2 - last_seconds > 1800) { print user, page_count; page_count = 0 }
{ user = $1; last_seconds = $2; page_count++ }
END { if (NR) print user, page_count }
