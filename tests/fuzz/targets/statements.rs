//! Parsing an arbitrary HiveQL statement never panics.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let _ = hpipe_sql::parse_command(&String::from_utf8_lossy(data));
});
