//! `Json::parse` accepts every document that serde_json accepts, and `write_compact` preserves its value.
#![no_main]

use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::value::json::Json;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let parsed = Json::parse(data);
    let mut compact = Buffer::default();
    let Ok(expected) = serde_json::from_slice::<serde_json::Value>(data) else { return };
    parsed.unwrap().write_compact(&mut compact);
    assert_eq!(serde_json::from_slice::<serde_json::Value>(&compact).unwrap(), expected);
});
