//! Encodes the rows of a block as order-preserving keys.

use super::encoding::{
    MAX_KEY_OVERHEAD_BYTES, decode_value, encode_double, encode_int, encode_null, encode_unescaped_text,
    find_encoded_len, get_invert_mask, push_value, starts_with_null,
};
use super::{Key, WordCodec};
use crate::error::Result;
use crate::row::scan::Span;
use crate::row::{Block, Dialect, Field, Format, Projection, Row};
use crate::runtime::buffer::{Buffer, ByteStrings, copy_padded, read_varint};
use crate::value::json::Json;
use crate::value::nested::{MapKeyStyle, write_canonical};
use crate::value::{Type, Value, parse_date, parse_double_fast, parse_int_fast, parse_timestamp_field};

/// A row ordering, defined by a byte key for each row. The keys must be prefix-free.
pub trait RowOrdering: Send + Sync {
    /// Replaces `keys` with the keys of the rows in `block`. An invalid row truncates the block and sets its
    /// `deferred_error`.
    fn encode(&self, block: &mut Block, spans: &mut Vec<Span>, keys: &mut ByteStrings);

    /// Returns the 64-bit encoding for rows that consist only of their key, if this ordering supports one.
    fn word_codec(&self) -> Option<WordCodec> {
        None
    }
}

/// Orders records by their first item, a length-prefixed key.
pub struct RecordKeyOrder;

impl RowOrdering for RecordKeyOrder {
    fn encode(&self, block: &mut Block, _: &mut Vec<Span>, keys: &mut ByteStrings) {
        keys.clear();
        keys.fill(block.rows.data.len(), block.rows.iter_padded(), |(mut record, _), buffer| {
            let len = read_varint(&mut record) as usize;
            Some(copy_padded(buffer, record, len))
        });
    }
}

#[derive(Clone)]
pub struct KeyEncoder {
    pub projection: Projection,
    parts: Vec<KeyPart>,
    /// Number of leading `parts` that are grouping keys.
    group_key_count: usize,
    /// Length in bytes of the tag at the start of each row, or 0. See `with_tag`.
    tag_len: usize,
    /// Whether the key is the whole line instead of `parts`.
    is_whole_line: bool,
    is_line_descending: bool,
    has_nonstandard_numbers: bool,
    /// Whether the rows are not text, but records that start with their encoded key.
    pub has_stored_keys: bool,
}

#[derive(Clone, Copy)]
struct KeyPart {
    key: Key,
    field: Field,
    /// The type that the field is parsed as. It differs from the key's type if a join compares two types.
    parse_type: Type,
    path: EncodePath,
    invert_mask: u8,
    lenient: bool,
}

/// Selects the fast path that encodes a key part. `General` means that the part has no fast path.
#[derive(Clone, Copy, PartialEq)]
enum EncodePath {
    Text,
    Int,
    Double,
    /// Dates, timestamps and booleans, which are all encoded as integers.
    IntegerLike,
    General,
}

impl KeyEncoder {
    /// Creates an encoder that orders rows by `group_keys` and then by `sort_keys`.
    pub fn new(format: &Format, group_keys: &[Key], sort_keys: &[Key]) -> Self {
        let mut projection = Projection::new(format);
        let parts = group_keys.iter().chain(sort_keys).enumerate().map(|(index, &key)| {
            let is_grouping = index < group_keys.len();
            let path = match key.ty() {
                _ if key.declared_type.is_some_and(Type::is_nested) => EncodePath::General,
                Type::String => EncodePath::Text,
                Type::Double if !is_grouping => EncodePath::Double,
                ty if ty.is_int() => EncodePath::Int,
                Type::Date | Type::Timestamp | Type::Boolean => EncodePath::IntegerLike,
                _ => EncodePath::General,
            };
            KeyPart {
                key,
                field: projection.add_column(key.column_index),
                parse_type: key.ty(),
                path,
                invert_mask: get_invert_mask(&key),
                lenient: format.lenient,
            }
        });
        let parts: Vec<KeyPart> = parts.collect();

        Self {
            projection,
            parts,
            group_key_count: group_keys.len(),
            tag_len: 0,
            is_whole_line: false,
            is_line_descending: false,
            has_nonstandard_numbers: format.has_nonstandard_numbers(),
            has_stored_keys: false,
        }
    }

    /// Creates an encoder that orders rows by `keys`, or by the whole line if there are none.
    pub fn for_sort(format: &Format, keys: &[Key]) -> Self {
        let is_whole_line = keys.iter().all(|key| key.column_index == Key::WHOLE_LINE);
        let is_line_descending = is_whole_line && keys.iter().any(|key| key.descending);
        Self { is_whole_line, is_line_descending, ..Self::new(format, &[], if is_whole_line { &[] } else { keys }) }
    }

    /// Configures the encoder for rows that start with a tag of `len` bytes, which becomes the first grouping key.
    #[must_use]
    pub fn with_tag(mut self, len: usize) -> Self {
        self.projection.set_tag_len(len);
        self.tag_len = len;
        self
    }

    #[must_use]
    pub fn with_stored_keys(self) -> Self {
        Self { has_stored_keys: true, ..self }
    }

    /// Widens each key to the corresponding entry of `types`, so that it is comparable with the other side of a join.
    #[must_use]
    pub fn with_widened_types(mut self, types: &[Type]) -> Self {
        for (part, &ty) in self.parts.iter_mut().zip(types) {
            if part.key.ty() != ty && !(part.key.ty().is_int() && ty.is_int()) {
                part.path = EncodePath::General;
                part.key.declared_type = Some(ty);
            }
        }
        self
    }

    /// Returns an encoder for only the tag and the grouping keys.
    #[must_use]
    pub fn to_group_encoder(&self) -> Self {
        let group_keys: Vec<Key> = self.parts[..self.group_key_count].iter().map(|part| part.key).collect();
        Self::new(&self.projection.format, &group_keys, &[]).with_tag(self.tag_len)
    }

    pub fn has_groups(&self) -> bool {
        self.group_key_count > 0 || self.tag_len > 0
    }

    /// Length of the prefix of `key` that encodes the tag and the grouping keys.
    #[inline(always)]
    pub fn find_group_prefix_len(&self, key: &[u8]) -> usize {
        self.parts[..self.group_key_count]
            .iter()
            .fold(self.tag_len, |len, part| len + find_encoded_len(&part.key, &key[len..]))
    }

    /// Whether any part of `key` is NULL, ignoring parts whose entry in `null_safe` is true.
    pub fn has_null(&self, mut key: &[u8], null_safe: &[bool]) -> bool {
        match (&self.parts[..], null_safe) {
            ([part], [false]) => starts_with_null(&part.key, key),
            (parts, _) => parts
                .iter()
                .zip(null_safe)
                .any(|(part, is_null_safe)| decode_value(&part.key, &mut key).is_null() && !is_null_safe),
        }
    }

    /// Validates the key fields, and truncates `block` at the same invalid row as `encode`. `keys` is scratch space.
    pub fn validate_keys(&self, block: &mut Block, spans: &mut Vec<Span>, keys: &mut ByteStrings) {
        self.projection.locate_fields(block, spans);
        if self.projection.format.lenient || self.parts.iter().any(|part| part.path != EncodePath::Text) {
            self.encode_located(block, spans, keys);
        }
    }

    /// Replaces `keys` with the keys of rows whose field `spans` have been located. `encode_fast` encodes runs of
    /// consecutive rows, and `push_key` encodes each row that it rejects.
    pub fn encode_located(&self, block: &mut Block, spans: &mut Vec<Span>, keys: &mut ByteStrings) {
        keys.clear();
        if self.parts.is_empty() && self.tag_len == 0 && !self.is_whole_line {
            return keys.bounds.resize(block.len() + 1, 0);
        }
        let dialect = &self.projection.format.dialect;
        let has_fast_path =
            !self.has_nonstandard_numbers && self.parts.iter().all(|part| part.path != EncodePath::General);
        let has_quoting = dialect.has_quoting(&block.rows.data);
        let max_bytes = self.compute_max_key_bytes(&block.rows, spans);
        self.projection.visit_located_rows(block, spans, |row| {
            if !has_fast_path || self.encode_fast(row, has_quoting, max_bytes, keys) == 0 {
                self.push_key(row, &mut keys.data).inspect_err(|_| keys.truncate(row.index))?;
                keys.finish_item();
            }
            Ok(keys.len())
        });
    }

    /// Upper bound on the total key size, if every row uses the fast path.
    fn compute_max_key_bytes(&self, rows: &ByteStrings, spans: &[Span]) -> usize {
        let sum_field_bytes = |part: &KeyPart| -> usize {
            let fields = spans.chunks_exact(self.projection.column_count()).map(|spans| spans[part.field.slot]);
            fields.map(|span| span.end.saturating_sub(span.start) as usize).sum()
        };
        let text_bytes = if self.is_whole_line {
            rows.data.len()
        } else {
            self.parts.iter().filter(|part| part.path == EncodePath::Text).map(sum_field_bytes).sum()
        };
        text_bytes + rows.len() * (self.parts.len() * MAX_KEY_OVERHEAD_BYTES + self.tag_len)
    }

    /// Encodes rows from `first_row` until one needs the general path. Returns the number of rows encoded.
    fn encode_fast(&self, first_row: Row, has_quoting: bool, max_bytes: usize, keys: &mut ByteStrings) -> usize {
        let (rows, spans) = first_row.remaining_spans();
        let data = rows.data.padded();
        let dialect = &first_row.format().dialect;
        let tag_len = self.tag_len;
        let bounds = &rows.bounds[first_row.index..];
        if self.is_whole_line {
            return keys.fill(max_bytes, bounds.array_windows(), |&[start, end], buffer| {
                let (line, len) = (&data[start as usize..], (end - start) as usize - 1);
                encode_unescaped_text(0u8.wrapping_sub(self.is_line_descending.into()), line, len, buffer)
            });
        }
        let spans = spans.chunks_exact(self.projection.column_count().max(1));
        // The most common key types get specialized loops, in which each `EncodePath` is a constant.
        macro_rules! fill {
            (tag $tag_len:expr; $($parts:expr => $path:expr),+) => {
                keys.fill(max_bytes, spans.zip(bounds), |(spans, &start), buffer| {
                    let mut len = if $tag_len > 0 { copy_padded(buffer, &data[start as usize..], $tag_len) } else { 0 };
                    $(for part in $parts {
                        let path = $path.unwrap_or(part.path);
                        let span = spans[part.field.slot];
                        len += encode_field_fast(part, path, data, span, dialect, has_quoting, &mut buffer[len..])?;
                    })+
                    Some(len)
                })
            };
        }
        const TEXT: Option<EncodePath> = Some(EncodePath::Text);
        const INT: Option<EncodePath> = Some(EncodePath::Int);
        match &self.parts[..] {
            &[a] if tag_len == 0 && a.path == EncodePath::Int => fill!(tag 0; [&a] => INT),
            &[a] if tag_len == 0 && a.path == EncodePath::Text => fill!(tag 0; [&a] => TEXT),
            &[a] if tag_len == 0 && a.path == EncodePath::Double => fill!(tag 0; [&a] => Some(EncodePath::Double)),
            &[a, b] if a.path == EncodePath::Text && b.path == EncodePath::Text => {
                fill!(tag tag_len; [&a] => TEXT, [&b] => TEXT)
            }
            &[a, b] if a.path == EncodePath::Text && b.path == EncodePath::Int => {
                fill!(tag tag_len; [&a] => TEXT, [&b] => INT)
            }
            parts => fill!(tag tag_len; parts => None::<EncodePath>),
        }
    }

    fn push_key(&self, row: Row, out: &mut Buffer) -> Result<()> {
        if self.is_whole_line {
            let mut line = Buffer::from(row.line());
            row.format().dialect.unescape_separators(&mut line);
            push_value(
                &Key { descending: self.is_line_descending, ..Key::ascending(0, None) },
                &Value::Text(line[..].into()),
                out,
            );
        }
        out.extend_padded(row.padded_row().0, self.tag_len);
        for (index, &KeyPart { key, field, parse_type, .. }) in self.parts.iter().enumerate() {
            let value = match (row.parse_value(field, parse_type)?, key.declared_type) {
                (Value::Text(text), Some(ty)) if ty.is_nested() => {
                    let mut canonical = Buffer::default();
                    match Json::parse(&text)
                        .and_then(|json| write_canonical(json, ty, MapKeyStyle::Sorted, &mut canonical))
                    {
                        Ok(()) => Value::Text(canonical.to_vec().into()),
                        Err(error) => row.fail_unless_lenient(field, || error).map(|()| Value::Null)?,
                    }
                }
                (value, _) => value,
            };
            if index < self.group_key_count {
                push_grouping_key(&key, value, out)
            } else {
                push_value(&key, &widen_value(value, key.ty()), out)
            }
        }
        Ok(())
    }
}

#[inline]
fn widen_value(value: Value, ty: Type) -> Value {
    let widened = match ty {
        Type::Decimal(_) => value.as_decimal().map(Value::Decimal),
        Type::Timestamp => value.as_timestamp().map(Value::Timestamp),
        _ => None,
    };
    widened.unwrap_or(value)
}

/// Appends `value` as a grouping key. Adding zero normalizes -0.0 to 0.0.
#[inline]
pub fn push_grouping_key(key: &Key, value: Value, out: &mut Buffer) {
    if key.ty().is_floating_point()
        && let Some(number) = value.as_double()
    {
        push_value(key, &Value::Double(number + 0.0), out);
    } else {
        push_value(key, &widen_value(value, key.ty()), out);
    }
}

/// Encodes the field at `span` into `buffer` and returns the length, or `None` if the field needs the general path.
#[inline(always)]
fn encode_field_fast(
    part: &KeyPart,
    path: EncodePath,
    data: &[u8],
    span: Span,
    dialect: &Dialect,
    has_quoting: bool,
    buffer: &mut [u8],
) -> Option<usize> {
    let (start, end) = (span.start as usize, span.end as usize);
    if path == EncodePath::Int
        && let Some(value) = parse_int_fast(data, start, end)
    {
        return Some(encode_int(part.invert_mask, value, buffer));
    }
    let field = data.get(start..end)?;
    if dialect.is_null(field) {
        return Some(encode_null(&part.key, buffer));
    }
    let Span { start, end } = if has_quoting { dialect.find_unescaped_span(data, span)? } else { span };
    let (start, end) = (start as usize, end as usize);
    match path {
        EncodePath::Text => encode_unescaped_text(part.invert_mask, &data[start..], end - start, buffer),
        EncodePath::Double => Some(encode_double(part.invert_mask, parse_double_fast(data, start, end)?, buffer)),
        EncodePath::IntegerLike => encode_integer_like(part, &data[start..end], buffer),
        _ if field.is_empty() => Some(encode_null(&part.key, buffer)),
        EncodePath::Int if has_quoting => Some(encode_int(part.invert_mask, parse_int_fast(data, start, end)?, buffer)),
        _ => None,
    }
}

#[inline(never)]
fn encode_integer_like(part: &KeyPart, field: &[u8], buffer: &mut [u8]) -> Option<usize> {
    Some(match part.parse_type {
        Type::Date => encode_int(part.invert_mask, parse_date(field, false)?.into(), buffer),
        Type::Timestamp => {
            let time = parse_timestamp_field(field, part.lenient)?;
            let len = encode_int(part.invert_mask, time.seconds, buffer);
            len + encode_int(part.invert_mask, time.nanos.into(), &mut buffer[len..])
        }
        _ => encode_int(
            part.invert_mask,
            [&b"false"[..], b"true"].iter().position(|literal| *literal == field)? as i64,
            buffer,
        ),
    })
}

impl RowOrdering for KeyEncoder {
    fn encode(&self, block: &mut Block, spans: &mut Vec<Span>, keys: &mut ByteStrings) {
        if self.has_stored_keys {
            return RecordKeyOrder.encode(block, spans, keys);
        }
        self.projection.locate_fields(block, spans);
        self.encode_located(block, spans, keys);
    }

    fn word_codec(&self) -> Option<WordCodec> {
        let dialect = &self.projection.format.dialect;
        match &self.parts[..] {
            _ if self.has_stored_keys => None,
            [] if self.is_whole_line && !self.is_line_descending => WordCodec::new(None, dialect),
            [part] if self.tag_len == 0 && part.path != EncodePath::General => WordCodec::new(Some(&part.key), dialect),
            _ => None,
        }
    }
}
