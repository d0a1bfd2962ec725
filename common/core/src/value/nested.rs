//! The text of arrays, maps, structs and unions. A text row holds the JSON that Hive prints, and the files of a text table use
//! Hive's separators.

use std::borrow::Cow;
use std::sync::Arc;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use bstr::ByteSlice;
use foldhash::HashSet;
use serde::{Deserialize, Serialize};

use super::json::{Json, write_string};
use super::{Timestamp, Type, Value, parse, parse_alternate_format, parse_number};
use crate::error::{Error, Result, quote_value};
use crate::failure;
use crate::runtime::buffer::Buffer;

/// Hive 4 writes base64 with no padding. Its decoder accepts padded and unpadded text, and non-zero trailing bits.
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_encode_padding(false)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true),
);

/// Appends `value` as a JSON element of an array, a map or a struct.
#[inline]
pub fn write_element(value: &Value, ty: Type, out: &mut Buffer) {
    match value {
        Value::Null => out.extend(b"null"),
        Value::Text(text) if !ty.is_nested() => write_string(text, out),
        Value::Date(_) | Value::Timestamp(_) => {
            out.push(b'"');
            value.print(out);
            out.push(b'"');
        }
        _ => value.print(out),
    }
}

/// Appends `items`, separated by commas, between the `open` and `close` brackets.
pub fn write_list<T>(
    [open, close]: [u8; 2],
    items: impl IntoIterator<Item = T>,
    out: &mut Buffer,
    mut write_item: impl FnMut(T, &mut Buffer) -> Result<()>,
) -> Result<()> {
    out.push(open);
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write_item(item, out)?;
    }
    out.push(close);
    Ok(())
}

/// Appends a struct's field name and its colon.
pub fn write_field_name(name: &str, out: &mut Buffer) {
    write_string(name.as_bytes(), out);
    out.push(b':');
}

pub(super) fn build_type_mismatch_error(text: &[u8], ty: Type) -> Error {
    failure!("{} is not {}", quote_value(text), ty.format_with_article())
}

#[inline]
pub fn read_element(element: Json, ty: Type) -> Result<Value> {
    match ty.to_physical() {
        _ if element.is_null() => Ok(Value::Null),
        Type::String => Ok(Value::Text(element.decode_text())),
        _ if ty.is_int()
            && let Some(number) = parse_short_int(element.0) =>
        {
            Ok(Value::Int(number))
        }
        _ => read_scalar(&element.decode_text(), ty),
    }
}

/// Parses up to 18 digits. `None` does not mean invalid.
#[inline(always)]
fn parse_short_int(digits: &[u8]) -> Option<i64> {
    let append_digit = |number: i64, digit: &u8| digit.is_ascii_digit().then(|| number * 10 + i64::from(digit - b'0'));
    if digits.len() <= 18 { digits.iter().try_fold(0, append_digit) } else { None }
}

fn read_scalar(text: &[u8], ty: Type) -> Result<Value<'static>> {
    parse(ty, text)
        .map(|value| value.to_static())
        .or_else(|| parse_alternate_format(ty, text))
        // An untyped number that no decimal can hold is a double.
        .or_else(|| parse_number(text).filter(|_| ty == Type::UNBOUNDED_DECIMAL))
        .ok_or_else(|| build_type_mismatch_error(text, ty))
}

fn iter_elements(array: Json, ty: Type) -> Result<impl Iterator<Item = Json>> {
    array.elements().ok_or_else(|| build_type_mismatch_error(array.0, ty))
}

fn iter_entries(map: Json, ty: Type) -> Result<impl Iterator<Item = (Json, Json)>> {
    map.members().ok_or_else(|| build_type_mismatch_error(map.0, ty))
}

/// Parses the `tag` of a union of `members`.
fn parse_union_tag(tag: &[u8], members: &[Type]) -> Option<usize> {
    tag.to_str().ok()?.parse().ok().filter(|&tag| tag < members.len())
}

/// Returns the tag and the value of a union of `members`, whose JSON is `{tag:value}`.
pub(super) fn split_union<'a>(union: Json<'a>, members: &'static [Type]) -> Result<(usize, Json<'a>)> {
    let mut entries = iter_entries(union, Type::Union(members))?;
    match (entries.next(), entries.next()) {
        (Some((tag, value)), None) if let Some(tag) = parse_union_tag(&tag.decode_text(), members) => Ok((tag, value)),
        _ => Err(build_type_mismatch_error(union.0, Type::Union(members))),
    }
}

/// Appends the start of a union's JSON, up to its value.
pub(super) fn write_union_tag(tag: usize, key_style: MapKeyStyle, out: &mut Buffer) {
    let quote = if key_style == MapKeyStyle::Quoted { "\"" } else { "" };
    out.extend(format!("{{{quote}{tag}{quote}:").as_bytes());
}

/// Returns the struct field `name`, matched case-insensitively. A missing field is NULL.
fn get_field<'a>(object: Json<'a>, ty: Type, name: &str) -> Result<Json<'a>> {
    let mut members = iter_entries(object, ty)?;
    Ok(members
        .find(|(key, _)| key.decode_text().eq_ignore_ascii_case(name.as_bytes()))
        .map_or(Json::NULL, |(_, value)| value))
}

#[derive(Clone, Copy, PartialEq)]
pub enum MapKeyStyle {
    /// As Hive prints them: `{1:"a"}`.
    Unquoted,
    /// As JSON requires: `{"1":"a"}`.
    Quoted,
    /// Unquoted, and in byte order, so that equal maps have equal text.
    Sorted,
}

/// Appends `value` in the canonical JSON representation of `ty`.
pub fn write_canonical(value: Json, ty: Type, key_style: MapKeyStyle, out: &mut Buffer) -> Result<()> {
    write_converted(value, ty, ty, key_style, out)
}

/// The fields of a struct type.
type Fields = &'static [(&'static str, Type)];

/// Whether a conversion between these structs matches fields by name, as schema evolution needs, and not by position.
fn are_matched_by_name(source: Fields, target: Fields) -> bool {
    let is_subset = |subset: Fields, superset: Fields| {
        subset.iter().all(|(name, _)| superset.iter().any(|(other_name, _)| name.eq_ignore_ascii_case(other_name)))
    };
    source.as_ptr() == target.as_ptr() || is_subset(source, target) || is_subset(target, source)
}

/// Appends `value`, which has the type `source`, in the canonical JSON representation of `target`.
pub fn write_converted(
    value: Json,
    source: Type,
    target: Type,
    key_style: MapKeyStyle,
    out: &mut Buffer,
) -> Result<()> {
    match (source, target) {
        _ if value.is_null() || !target.is_nested() => {
            write_element(&read_element(value, target)?, target, out);
            Ok(())
        }
        (Type::Array(&source_element), Type::Array(&element)) => {
            write_list(*b"[]", iter_elements(value, target)?, out, |item, out| {
                write_converted(item, source_element, element, key_style, out)
            })
        }
        (Type::Map(&[_, source_value]), Type::Map(&[key_type, value_type])) => {
            let key_type = if key_style == MapKeyStyle::Quoted { Type::String } else { key_type };
            let write_entry = |(key, value), out: &mut Buffer| {
                write_canonical(key, key_type, key_style, out)?;
                out.push(b':');
                write_converted(value, source_value, value_type, key_style, out)
            };
            if key_style != MapKeyStyle::Sorted {
                return write_list(*b"{}", iter_entries(value, target)?, out, write_entry);
            }
            let mut entries = Vec::new();
            let mut entry_text = Buffer::default();
            for entry in iter_entries(value, target)? {
                entry_text.clear();
                write_entry(entry, &mut entry_text)?;
                entries.push(entry_text.to_vec());
            }
            entries.sort_unstable();
            out.extend(&[b"{", &entries.join(&b',')[..], b"}"].concat());
            Ok(())
        }
        (Type::Struct(source_fields), Type::Struct(fields)) => {
            let is_by_name = are_matched_by_name(source_fields, fields);
            if !is_by_name && source_fields.len() != fields.len() {
                return Err(failure!("cannot convert {source} to {target}: they differ in their number of fields"));
            }
            write_list(*b"{}", fields.iter().enumerate(), out, |(index, &(name, field_type)), out| {
                let source_field = match source_fields.get(index) {
                    Some(field) if !is_by_name || field.0 == name => Some(field),
                    _ => source_fields.iter().find(|(source_name, _)| source_name.eq_ignore_ascii_case(name)),
                };
                let &(source_name, source_type) = source_field.unwrap_or(&fields[index]);
                write_field_name(name, out);
                write_converted(get_field(value, source, source_name)?, source_type, field_type, key_style, out)
            })
        }
        (Type::Union(source_members), Type::Union(members)) => {
            let (tag, member) = split_union(value, members)?;
            write_union_tag(tag, key_style, out);
            write_converted(member, *source_members.get(tag).unwrap_or(&members[tag]), members[tag], key_style, out)?;
            out.push(b'}');
            Ok(())
        }
        _ => write_canonical(value, target, key_style, out),
    }
}

/// Hive's `COLLECTION ITEMS TERMINATED BY` and `MAP KEYS TERMINATED BY`. Deeper levels use fixed separators.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Separators(pub [u8; 2]);

impl Default for Separators {
    fn default() -> Self {
        Self([2, 3])
    }
}

/// Converts nested and binary values between their in-memory form and the encoding of a Hive text table.
pub struct HiveTextCodec {
    separators: Vec<u8>,
    null_marker: Vec<u8>,
    /// If true, a value that does not parse or does not round-trip gets Hive's result instead of an error.
    lenient: bool,
    pub is_binary_base64: bool,
    /// Parses the table's own timestamp formats.
    pub parse_timestamp: Option<TimestampParser>,
}

pub type TimestampParser = Arc<dyn Fn(&[u8]) -> Option<Timestamp> + Send + Sync>;

impl HiveTextCodec {
    pub fn new(Separators(configured): Separators, null_marker: &[u8], lenient: bool, is_binary_base64: bool) -> Self {
        let separators = configured.into_iter().chain(4..=8).chain([11]).chain(14..=26).chain(28..=31).collect();
        Self { separators, null_marker: null_marker.to_vec(), lenient, is_binary_base64, parse_timestamp: None }
    }

    /// As in Hive, text that is not valid base64 is returned unchanged.
    fn decode_binary<'a>(&self, text: &'a [u8]) -> Cow<'a, [u8]> {
        let decoded = self.is_binary_base64.then(|| BASE64.decode(text).ok()).flatten();
        decoded.map_or(text.into(), Cow::Owned)
    }

    /// Decodes `text`, a nested or binary field of a Hive text table, and appends its in-memory form to `out`.
    pub fn decode_field(&self, text: &[u8], ty: Type, out: &mut Buffer) -> Result<()> {
        if ty.is_nested() {
            return self.decode_nested(text, ty, 0, out);
        }
        out.extend(&self.decode_binary(text));
        Ok(())
    }

    /// Encodes the nested or binary `value` as a field of a Hive text table, and appends it to `out`.
    pub fn encode_field(&self, value: &[u8], ty: Type, out: &mut Buffer) -> Result<()> {
        if ty.is_nested() {
            return self.encode_nested(Json::parse(value)?, ty, out);
        }
        out.extend(BASE64.encode(value).as_bytes());
        Ok(())
    }

    fn get_separator(&self, level: usize) -> Result<u8> {
        self.separators
            .get(level)
            .copied()
            .ok_or_else(|| failure!("Hive's separators allow at most {} nesting levels", self.separators.len()))
    }

    /// Decodes `text`, whose separators start at nesting depth `level`, and appends it as JSON.
    pub fn decode_nested(&self, text: &[u8], ty: Type, level: usize, out: &mut Buffer) -> Result<()> {
        let split_parts = || self.get_separator(level).map(|separator| text.split(move |&byte| byte == separator));
        // An empty array or map has no items, whereas `split` yields one empty slice.
        let split_items = || split_parts().map(|parts| parts.filter(|_| !text.is_empty()));
        match ty {
            _ if level > 0 && text == self.null_marker => out.extend(b"null"),
            Type::Array(&element) => {
                write_list(*b"[]", split_items()?, out, |item, out| self.decode_nested(item, element, level + 1, out))?
            }
            Type::Map(&[key_type, value_type]) => {
                // As in Hive, the first entry wins among duplicate keys, and an entry whose key is NULL is dropped.
                let mut seen_keys = HashSet::from_iter([b"null".to_vec()]);
                let mut key_json = Buffer::default();
                out.push(b'{');
                for entry in split_items()? {
                    let (key, value) =
                        entry.split_once_str(&[self.get_separator(level + 1)?]).unwrap_or((entry, &self.null_marker));
                    key_json.clear();
                    self.decode_nested(key, key_type, level + 2, &mut key_json)?;
                    if seen_keys.insert(key_json.to_vec()) {
                        out.extend(if seen_keys.len() > 2 { b"," } else { b"" });
                        out.extend(&key_json);
                        out.push(b':');
                        self.decode_nested(value, value_type, level + 2, out)?;
                    }
                }
                out.push(b'}');
            }
            Type::Binary => write_string(&self.decode_binary(text), out),
            Type::Struct(fields) => {
                if split_parts()?.count() > fields.len() && !self.lenient {
                    return Err(build_type_mismatch_error(text, ty));
                }
                let values = split_parts()?.chain(std::iter::repeat(&self.null_marker[..]));
                write_list(*b"{}", fields.iter().zip(values), out, |(&(name, ty), value), out| {
                    write_field_name(name, out);
                    self.decode_nested(value, ty, level + 1, out)
                })?;
            }
            Type::Union(members) => {
                let (tag, member) =
                    text.split_once_str(&[self.get_separator(level)?]).unwrap_or((text, &self.null_marker));
                match parse_union_tag(tag, members) {
                    Some(tag) => {
                        write_union_tag(tag, MapKeyStyle::Unquoted, out);
                        self.decode_nested(member, members[tag], level + 1, out)?;
                        out.push(b'}');
                    }
                    None if self.lenient => out.extend(b"null"),
                    None => return Err(build_type_mismatch_error(text, ty)),
                }
            }
            Type::Timestamp if let Some(time) = self.parse_timestamp.as_ref().and_then(|parse| parse(text)) => {
                write_element(&Value::Timestamp(time), ty, out)
            }
            _ if self.lenient => {
                write_element(&parse(ty, text).unwrap_or_else(|| super::parse_lenient(ty, text)), ty, out)
            }
            _ => write_element(&read_scalar(text, ty)?, ty, out),
        }
        Ok(())
    }

    /// Encodes `value` with separators and appends it. Unless `lenient`, fails if the result would decode to a
    /// different value.
    pub fn encode_nested(&self, value: Json, ty: Type, out: &mut Buffer) -> Result<()> {
        let start = out.len();
        self.encode_level(value, ty, 0, out)?;
        // An array or a struct of one NULL is written as the NULL marker, as in Hive, and so reads back as NULL.
        if self.lenient || out[start..] == self.null_marker[..] && value.0.contains_str("null") {
            return Ok(());
        }
        let (mut expected, mut decoded) = (Buffer::default(), Buffer::default());
        write_canonical(value, ty, MapKeyStyle::Unquoted, &mut expected)?;
        if self.decode_nested(&out[start..], ty, 0, &mut decoded).is_err() || *decoded != *expected {
            return Err(failure!(
                "Hive's separators cannot represent {}; --to parquet or --to jsonl can",
                quote_value(value.0)
            ));
        }
        Ok(())
    }

    fn encode_level(&self, value: Json, ty: Type, level: usize, out: &mut Buffer) -> Result<()> {
        let write_separator =
            |index: usize, out: &mut Buffer| self.get_separator(level).map(|byte| out.extend(&[byte][..index.min(1)]));
        match ty {
            _ if value.is_null() => out.extend(&self.null_marker),
            Type::Array(&element) => {
                for (index, item) in iter_elements(value, ty)?.enumerate() {
                    write_separator(index, out)?;
                    self.encode_level(item, element, level + 1, out)?;
                }
            }
            Type::Map(&[key_type, value_type]) => {
                for (index, (key, value)) in iter_entries(value, ty)?.enumerate() {
                    write_separator(index, out)?;
                    self.encode_level(key, key_type, level + 2, out)?;
                    out.push(self.get_separator(level + 1)?);
                    self.encode_level(value, value_type, level + 2, out)?;
                }
            }
            Type::Struct(fields) => {
                for (index, &(name, field_type)) in fields.iter().enumerate() {
                    write_separator(index, out)?;
                    self.encode_level(get_field(value, ty, name)?, field_type, level + 1, out)?;
                }
            }
            Type::Union(members) => {
                let (tag, member) = split_union(value, members)?;
                Value::Int(tag as i64).print(out);
                out.push(self.get_separator(level)?);
                self.encode_level(member, members[tag], level + 1, out)?;
            }
            Type::Binary if self.is_binary_base64 => out.extend(BASE64.encode(value.decode_text()).as_bytes()),
            _ => read_element(value, ty)?.print(out),
        }
        Ok(())
    }
}
