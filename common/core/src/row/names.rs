//! Column names are strings, but a header need not be valid UTF-8. Each invalid byte is mapped to a code point at the
//! end of the last private-use plane, and is mapped back on output.

const INVALID_BYTE_BASE: u32 = 0x10_FF00;

pub fn name_from_bytes(bytes: &[u8]) -> String {
    let mut name = String::new();
    for chunk in bytes.utf8_chunks() {
        name += chunk.valid();
        name.extend(chunk.invalid().iter().filter_map(|&byte| char::from_u32(INVALID_BYTE_BASE + u32::from(byte))));
    }
    name
}

pub fn name_to_bytes(name: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    for character in name.chars() {
        match u32::from(character).checked_sub(INVALID_BYTE_BASE) {
            Some(invalid_byte @ 0x80..) => bytes.push(invalid_byte as u8),
            _ => bytes.extend(character.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    bytes
}
