//! Parses JSON text in place, without building a tree.
//!
//! It also accepts Hive's output for nested values: unquoted map keys, `NaN`, `Infinity` and invalid UTF-8.

use std::borrow::Cow;

use bstr::ByteSlice;
use wide::u8x16;

use super::{Type, Value, parse, parse_number};
use crate::error::{Error, Result, quote_truncated};
use crate::failure;
use crate::runtime::buffer::Buffer;

const MAX_DEPTH: usize = 200;
const KEYWORDS: [&str; 5] = ["null", "true", "false", "NaN", "Infinity"];

/// The text of one well-formed value, with no spaces around it.
#[derive(Clone, Copy)]
pub struct Json<'a>(pub &'a [u8]);

/// The key and the value of an object's member.
pub type Member<'a> = (Json<'a>, Json<'a>);

/// A position in JSON text that has not yet been validated.
pub struct Cursor<'a> {
    text: &'a [u8],
    pub offset: usize,
    /// Whether a string may contain an unescaped tab or line break.
    allows_raw_whitespace: bool,
}

impl<'a> Json<'a> {
    pub const NULL: Self = Self(b"null");

    pub fn parse(text: &'a [u8]) -> Result<Self> {
        let mut cursor = Cursor::new(text);
        let value = cursor.parse_value()?;
        cursor.expect_end()?;
        Ok(value)
    }

    /// Like `parse`, but a string may contain an unescaped tab or line break. If `text` is an object, its members are
    /// appended to `members`.
    pub fn parse_as_hive(text: &'a [u8], members: &mut Vec<Member<'a>>) -> Result<Self> {
        let mut cursor = Cursor { allows_raw_whitespace: true, ..Cursor::new(text) };
        let value = cursor.parse_with_items(b'{', |key, value| members.push((key, value)))?;
        cursor.expect_end()?;
        Ok(value)
    }

    /// Like `parse`. If `text` starts with `opening_bracket`, also calls `visit` with the key and the value of each item.
    #[inline(always)]
    pub fn parse_with_items(text: &'a [u8], opening_bracket: u8, visit: impl FnMut(Self, Self)) -> Result<Self> {
        let mut cursor = Cursor::new(text);
        let value = cursor.parse_with_items(opening_bracket, visit)?;
        cursor.expect_end()?;
        Ok(value)
    }

    /// Appends the value as Hive's JSON functions print it: compact, with normalized escapes and numbers. A number
    /// that would lose precision as a double is copied unchanged.
    pub fn write_as_hive(self, out: &mut Buffer) {
        let mut cursor = Cursor { allows_raw_whitespace: true, ..Cursor::new(self.0) };
        while let Some(byte) = cursor.peek() {
            let start = cursor.offset;
            let is_scalar = matches!(byte, b'"' | b'-' | b'0'..=b'9') && cursor.parse_value().is_ok();
            cursor.offset = if is_scalar { cursor.offset } else { start + 1 };
            let token = Json(&self.0[start..cursor.offset]);
            match byte {
                b'"' => write_string(&token.decode_text(), out),
                _ if is_scalar && let Some(number) = normalize_number(token.0) => number.print(out),
                _ => out.extend(token.0),
            }
        }
    }

    /// Whether `text` is valid JSON. Most invalid text is rejected by its first bytes, without building an error.
    #[inline]
    pub fn is_valid(text: &[u8]) -> bool {
        let may_be_valid = match text.trim_ascii() {
            number @ [b'0'..=b'9', ..] => {
                number.iter().all(|byte| byte.is_ascii_digit() || b".eE".contains(byte))
                    || number.find_byteset("eE").is_some()
            }
            [b'-' | b'[' | b'{' | b'"', ..] => true,
            word => KEYWORDS.iter().any(|keyword| keyword.as_bytes() == word),
        };
        may_be_valid && Json::parse(text).is_ok()
    }

    #[inline]
    pub fn is_null(self) -> bool {
        self.0 == b"null"
    }

    #[inline]
    pub fn is_string(self) -> bool {
        self.0[0] == b'"'
    }

    /// The unescaped contents of a string, or the source text of any other value.
    #[inline]
    pub fn decode_text(self) -> Cow<'a, [u8]> {
        match self.0 {
            [b'"', contents @ .., b'"'] if has_backslash(contents) => unescape(contents).into(),
            [b'"', contents @ .., b'"'] => contents.into(),
            other => other.into(),
        }
    }

    /// Whether `decode_text` would return `expected`.
    #[inline(always)]
    pub fn has_text(self, expected: &[u8]) -> bool {
        let [b'"', contents @ .., _] = self.0 else { return self.0 == expected };
        // The first byte that differs decides, unless an escape starts at or before it.
        match contents.iter().zip(expected).find(|&(&byte, &expected_byte)| byte != expected_byte || byte == b'\\') {
            Some((b'\\', _)) => *unescape(contents) == *expected,
            Some(_) => false,
            None => contents.len() == expected.len(),
        }
    }

    /// The array's elements. `None` if this is not an array.
    pub fn elements(self) -> Option<impl Iterator<Item = Json<'a>>> {
        let mut cursor = Cursor { text: self.0.strip_prefix(b"[")?, offset: 0, allows_raw_whitespace: true };
        Some(std::iter::from_fn(move || {
            cursor.consume(b',');
            (cursor.peek() != Some(b']')).then(|| cursor.parse_value().ok())?
        }))
    }

    /// The object's keys and values. `None` if this is not an object.
    pub fn members(self) -> Option<impl Iterator<Item = (Json<'a>, Json<'a>)>> {
        let mut cursor = Cursor { text: self.0.strip_prefix(b"{")?, offset: 0, allows_raw_whitespace: true };
        Some(std::iter::from_fn(move || {
            cursor.consume(b',');
            (cursor.peek() != Some(b'}')).then(|| Some((cursor.parse_key().ok()?, cursor.parse_value().ok()?)))?
        }))
    }

    /// If this is an object, calls `visit` with each key and value.
    #[inline(always)]
    pub fn for_each_member(self, visit: impl FnMut(Self, Self)) {
        if self.0[0] == b'{' {
            let mut cursor = Cursor { allows_raw_whitespace: true, ..Cursor::new(self.0) };
            cursor.parse_items(b'{', 1, visit).expect("the value is well-formed");
        }
    }

    /// Appends the value to `out` with no whitespace between tokens.
    pub fn write_compact(self, out: &mut Buffer) {
        let mut cursor = Cursor { allows_raw_whitespace: true, ..Cursor::new(self.0) };
        while let Some(byte) = cursor.peek() {
            let start = cursor.offset;
            if byte != b'"' || cursor.skip_string().is_err() {
                cursor.offset += 1;
            }
            out.extend(&self.0[start..cursor.offset]);
        }
    }
}

#[inline(always)]
fn has_backslash(text: &[u8]) -> bool {
    if text.len() < 32 {
        text.iter().fold(false, |is_found, &byte| is_found | (byte == b'\\'))
    } else {
        memchr::memchr(b'\\', text).is_some()
    }
}

/// Returns the value that Hive prints for the JSON number `text`, or `None` if `text` must be copied unchanged.
fn normalize_number(text: &[u8]) -> Option<Value<'static>> {
    if text.find_byteset(".eE").is_none() {
        return (text == b"-0").then_some(Value::Int(0));
    }
    let double = parse(Type::Double, text)?.to_static();
    let reprinted = parse_number(&double.clone().into_text()?)?;
    parse_number(text)?.compare(&reprinted)?.is_eq().then_some(double)
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self { text, offset: 0, allows_raw_whitespace: false }
    }

    /// Skips whitespace and returns the next byte.
    #[inline(always)]
    pub fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.text.get(self.offset)? {
                byte @ b'!'.. => return Some(byte),
                b' ' | b'\t' | b'\r' | b'\n' => self.offset += 1,
                byte => return Some(byte),
            }
        }
    }

    #[inline(always)]
    pub fn consume(&mut self, byte: u8) -> bool {
        let is_match = self.peek() == Some(byte);
        self.offset += usize::from(is_match);
        is_match
    }

    #[inline(always)]
    pub fn expect(&mut self, byte: u8, expected: &str) -> Result<()> {
        if self.consume(byte) { Ok(()) } else { Err(self.build_syntax_error(expected)) }
    }

    pub fn expect_end(&mut self) -> Result<()> {
        self.peek().map_or(Ok(()), |_| Err(self.build_syntax_error("the end")))
    }

    #[cold]
    pub fn build_syntax_error(&self, expected: &str) -> Error {
        match &self.text[self.offset.min(self.text.len())..] {
            [] => failure!("malformed JSON: expected {expected}, but the text ends"),
            rest => failure!(
                "malformed JSON: expected {expected} at byte {}, {}",
                self.offset + 1,
                quote_truncated(20, rest)
            ),
        }
    }

    /// Parses an object member's key and the colon after it.
    #[inline(always)]
    pub fn parse_key(&mut self) -> Result<Json<'a>> {
        if matches!(self.peek(), Some(b'[' | b'{')) {
            return Err(self.build_syntax_error("a key"));
        }
        let key = self.parse_value()?;
        self.expect(b':', "a colon")?;
        Ok(key)
    }

    #[inline(always)]
    pub fn parse_value(&mut self) -> Result<Json<'a>> {
        self.parse_value_at_depth(0)
    }

    #[inline(always)]
    fn parse_value_at_depth(&mut self, depth: usize) -> Result<Json<'a>> {
        let (first_byte, start) = (self.peek(), self.offset);
        match first_byte {
            Some(b'"') => self.skip_string(),
            Some(b'-' | b'0'..=b'9') => self.skip_number(),
            Some(b'[' | b'{') => self.skip_container(depth + 1),
            _ => self.skip_keyword(),
        }?;
        Ok(Json(&self.text[start..self.offset]))
    }

    /// Parses a value. If it starts with `opening_bracket`, calls `visit` with the key and the value of each item.
    #[inline(always)]
    fn parse_with_items(&mut self, opening_bracket: u8, visit: impl FnMut(Json<'a>, Json<'a>)) -> Result<Json<'a>> {
        if self.peek() != Some(opening_bracket) {
            return self.parse_value();
        }
        let start = self.offset;
        self.parse_items(opening_bracket, 1, visit)?;
        Ok(Json(&self.text[start..self.offset]))
    }

    #[inline(never)]
    fn skip_container(&mut self, depth: usize) -> Result<()> {
        if depth > MAX_DEPTH {
            return Err(failure!("the JSON is nested more than {MAX_DEPTH} levels deep"));
        }
        self.parse_items(self.text[self.offset], depth, |_, _| {})
    }

    /// Parses the container that starts with `opening_bracket`. The key of an array's element is `Json::NULL`.
    #[inline(always)]
    fn parse_items(
        &mut self,
        opening_bracket: u8,
        depth: usize,
        mut visit: impl FnMut(Json<'a>, Json<'a>),
    ) -> Result<()> {
        let closing_bracket = if opening_bracket == b'[' { b']' } else { b'}' };
        self.offset += 1;
        if self.consume(closing_bracket) {
            return Ok(());
        }
        loop {
            let key = if closing_bracket == b'}' { self.parse_key()? } else { Json::NULL };
            visit(key, self.parse_value_at_depth(depth)?);
            if !self.consume(b',') {
                return self.expect(closing_bracket, "a comma or a closing bracket");
            }
        }
    }

    #[inline(always)]
    fn skip_string(&mut self) -> Result<()> {
        self.offset += 1;
        loop {
            self.offset += find_unescaped_prefix_len(&self.text[self.offset..]);
            match self.text[self.offset..] {
                [b'"', ..] => {
                    self.offset += 1;
                    return Ok(());
                }
                [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => self.offset += 2,
                [b'\\', b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(u8::is_ascii_hexdigit) => self.offset += 6,
                [b'\\', ..] => return Err(self.build_syntax_error("a known escape")),
                // Hive's parser accepts these control characters unescaped.
                [b'\t' | b'\n' | b'\r', ..] if self.allows_raw_whitespace => self.offset += 1,
                _ => return Err(self.build_syntax_error("a closing quote")),
            }
        }
    }

    #[inline(always)]
    fn skip_digits(&mut self) -> usize {
        let digit_count = self.text[self.offset..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.offset += digit_count;
        digit_count
    }

    #[inline(always)]
    fn skip_number(&mut self) -> Result<()> {
        self.offset += usize::from(self.text[self.offset] == b'-');
        let (start, digit_count) = (self.offset, self.skip_digits());
        if digit_count == 0 {
            return self.skip_keyword();
        }
        let mut is_valid = digit_count == 1 || self.text[start] != b'0';
        if self.text.get(self.offset) == Some(&b'.') {
            self.offset += 1;
            is_valid &= self.skip_digits() > 0;
        }
        if matches!(self.text.get(self.offset), Some(b'e' | b'E')) {
            self.offset += 1 + usize::from(matches!(self.text.get(self.offset + 1), Some(b'+' | b'-')));
            is_valid &= self.skip_digits() > 0;
        }
        if is_valid { Ok(()) } else { Err(Self { offset: start, ..*self }.build_syntax_error("a number")) }
    }

    fn skip_keyword(&mut self) -> Result<()> {
        let keywords: &[&str] = if self.text[..self.offset].ends_with(b"-") { &["Infinity"] } else { &KEYWORDS };
        let word = keywords.iter().find(|word| self.text[self.offset..].starts_with(word.as_bytes()));
        self.offset += word.ok_or_else(|| self.build_syntax_error("a value"))?.len();
        Ok(())
    }
}

/// The length of the prefix of `text` that needs no escaping in a JSON string.
#[inline(always)]
fn find_unescaped_prefix_len(text: &[u8]) -> usize {
    let mut offset = 0;
    while let Some(&chunk) = text[offset..].first_chunk() {
        let bytes = u8x16::from_array(chunk);
        let is_control = bytes.min(u8x16::splat(0x1F)).simd_eq(bytes);
        match (is_control | bytes.simd_eq(u8x16::splat(b'"')) | bytes.simd_eq(u8x16::splat(b'\\'))).to_bitmask() {
            0 => offset += 16,
            mask => return offset + mask.trailing_zeros() as usize,
        }
    }
    offset + text[offset..].iter().take_while(|&&byte| byte >= b' ' && byte != b'"' && byte != b'\\').count()
}

/// Pairs of the letter after a backslash and the byte that it denotes.
const ESCAPES: [(u8, u8); 5] = [(b'b', 8), (b'f', 12), (b'n', b'\n'), (b'r', b'\r'), (b't', b'\t')];

/// Decodes the escapes in a JSON string's contents. An unpaired surrogate becomes U+FFFD.
fn unescape(mut text: &[u8]) -> Vec<u8> {
    let mut decoded = Vec::with_capacity(text.len());
    while let Some(offset) = memchr::memchr(b'\\', text) {
        decoded.extend(&text[..offset]);
        text = &text[offset..];
        let code_units = std::iter::from_fn(|| {
            let unit = u16::from_str_radix(text.strip_prefix(b"\\u")?.get(..4)?.to_str().ok()?, 16).ok()?;
            text = &text[6..];
            Some(unit)
        });
        let characters: String =
            char::decode_utf16(code_units).map(|unit| unit.unwrap_or(char::REPLACEMENT_CHARACTER)).collect();
        decoded.extend(characters.bytes());
        if characters.is_empty() {
            decoded.push(
                ESCAPES
                    .iter()
                    .find(|(letter, _)| *letter == text[1])
                    .map_or(text[1], |(_, decoded_byte)| *decoded_byte),
            );
            text = &text[2..];
        }
    }
    decoded.extend(text);
    decoded
}

/// Appends `text` to `out` as a quoted and escaped JSON string.
#[inline]
pub fn write_string(mut text: &[u8], out: &mut Buffer) {
    out.push(b'"');
    loop {
        let len = find_unescaped_prefix_len(text);
        out.extend_short(&text[..len]);
        let Some(&byte) = text.get(len) else { return out.push(b'"') };
        match ESCAPES.iter().find(|(_, decoded_byte)| *decoded_byte == byte) {
            Some(&(letter, _)) => out.extend(&[b'\\', letter]),
            None if byte < b' ' => out.extend(format!("\\u{byte:04x}").as_bytes()),
            None => out.extend(&[b'\\', byte]),
        }
        text = &text[len + 1..];
    }
}
