LOAD DATA LOCAL INPATH 'events/${day}.json' OVERWRITE INTO TABLE raw PARTITION (day = '${day}');

INSERT OVERWRITE TABLE events PARTITION (day = '${day}')
SELECT lower(e.who), unix_timestamp(e.moment), parse_url(e.url, 'PATH')
FROM raw LATERAL VIEW json_tuple(line, 'user', 'at', 'url') e AS who, moment, url
WHERE day = '${day}' AND e.who IS NOT NULL;

-- Each reducer runs its own awk process, so smaller reducers use more cores.
SET hive.exec.reducers.bytes.per.reducer=32000000;
ADD FILE sessions.awk;
FROM (SELECT who, seconds FROM events WHERE day = '${day}' DISTRIBUTE BY who SORT BY who, seconds) visits
INSERT OVERWRITE TABLE sessions PARTITION (day = '${day}')
SELECT TRANSFORM (who, seconds) USING 'awk -f sessions.awk' AS (who STRING, pages INT);

INSERT OVERWRITE TABLE summary PARTITION (day = '${day}')
SELECT count(*), max(pages) FROM sessions WHERE day = '${day}';
