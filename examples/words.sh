#!/bin/sh
# Mapper: emits each word in lower case, with the count 1.
awk '{ n = split(tolower($0), words, /[^a-z]+/); for (i = 1; i <= n; i++) if (words[i] != "") print words[i] "\t1" }'
