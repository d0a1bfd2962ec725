//! An arbitrary `_table.json` is either rejected, or can be described and round-trips through serialization.
#![no_main]

use hpipe_storage::table::Manifest;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(manifest) = Manifest::parse(data) else { return };
    let _ = (manifest.describe_buckets(), manifest.describe_keys(&manifest.sort_keys));
    assert_eq!(manifest.merge_write(&manifest).unwrap(), manifest);
    assert_eq!(Manifest::parse(manifest.to_json().as_bytes()).unwrap(), manifest);
});
