//! Encodes vectors as order-preserving keys, one column at a time.

use std::rc::Rc;

use hpipe_core::failure;
use hpipe_core::key::encoding::{
    MAX_KEY_OVERHEAD_BYTES, encode_int, encode_null, encode_unpadded_text, get_invert_mask, push_text, push_value,
};
use hpipe_core::key::{Key, push_grouping_key};

use hpipe_core::runtime::buffer::{Buffer, ByteStrings, copy_unpadded};
use hpipe_core::value::{Type, Value, Vector, VectorData};
use hpipe_expr::{Chunk, EvalResult};

/// Replaces `out` with the encoded key of each row of `chunk`. `key_vectors` has one vector for each of `keys`, of which the first
/// `group_key_count` are grouping keys.
pub fn encode_key_vectors(
    key_vectors: &[Rc<Vector>],
    (keys, group_key_count): (&[Key], usize),
    chunk: &Chunk,
    out: &mut ByteStrings,
) -> EvalResult<()> {
    // Each row's key is built in a slot of its own, one column at a time. An encoder may write past the value's end, so a
    // slot fits the longest encoding of each value.
    let mut slot_sizes = vec![(key_vectors.len() + 1) * MAX_KEY_OVERHEAD_BYTES; chunk.len()];
    let mut general_values = Vec::new();
    for (index, (values, key)) in key_vectors.iter().zip(keys).enumerate() {
        let encode_values = || encode_general_values(values, (key, index < group_key_count), chunk);
        let encoded = (!has_fast_encoder(values, key)).then(encode_values).transpose()?;
        match (&encoded, &values.data) {
            (Some(encoded), _) => {
                slot_sizes.iter_mut().zip(encoded.iter()).for_each(|(size, value)| *size += value.len())
            }
            // Escapes can double the size of text.
            (_, VectorData::Text(texts)) => {
                slot_sizes.iter_mut().zip(texts).for_each(|(size, text)| *size += 2 * text.len())
            }
            _ => {}
        }
        general_values.push(encoded);
    }
    let mut total_bytes = 0;
    let starts = Vec::from_iter(slot_sizes.iter().map(|size| {
        total_bytes += size;
        total_bytes - size
    }));
    out.clear();
    let mut slots = KeySlots { bytes: out.data.spare_capacity(total_bytes), ends: starts.clone() };
    for ((values, key), encoded) in key_vectors.iter().zip(keys).zip(general_values) {
        let invert_mask = get_invert_mask(key);
        match (encoded, &values.data) {
            (Some(encoded), _) => slots.append(key, encoded.iter(), &[], |value, buffer| copy_unpadded(buffer, value)),
            (_, VectorData::Int(numbers)) => slots
                .append(key, numbers.iter(), &values.nulls, |&number, buffer| encode_int(invert_mask, number, buffer)),
            (_, VectorData::Date(days)) => slots
                .append(key, days.iter(), &values.nulls, |&day, buffer| encode_int(invert_mask, day.into(), buffer)),
            (_, VectorData::Text(texts)) => slots.append(key, texts.iter(), &values.nulls, |text, buffer| {
                encode_unpadded_text(invert_mask, text, buffer).unwrap_or_else(|| {
                    let mut escaped = Buffer::default();
                    push_text(key, text, &mut escaped);
                    copy_unpadded(buffer, &escaped)
                })
            }),
            _ => unreachable!("has_fast_encoder accepts no other type"),
        }
    }
    // Move the keys together. No key moves to a higher offset.
    let KeySlots { bytes, ends } = slots;
    let mut len = 0;
    out.bounds.extend(starts.into_iter().zip(ends).map(|(start, end)| {
        match bytes[start..].first_chunk::<SHORT_KEY_BYTES>() {
            Some(&short_key) if end - start <= SHORT_KEY_BYTES => {
                bytes[len..][..SHORT_KEY_BYTES].copy_from_slice(&short_key)
            }
            _ => bytes.copy_within(start..end, len),
        }
        len += end - start;
        u32::try_from(len).expect("a block stays under 4 GB")
    }));
    out.data.advance(len);
    Ok(())
}

/// A key of up to this size is moved with one fixed-size copy. A slot is never smaller, unless there are no keys.
const SHORT_KEY_BYTES: usize = 16;

struct KeySlots<'a> {
    bytes: &'a mut [u8],
    /// For each row, the offset after the values that have been appended to its key.
    ends: Vec<usize>,
}

impl KeySlots<'_> {
    /// Appends one of `values` to each row's key. `encode` returns the number of bytes that it has written.
    #[inline(always)]
    fn append<T>(
        &mut self,
        key: &Key,
        values: impl Iterator<Item = T>,
        nulls: &[bool],
        encode: impl Fn(T, &mut [u8]) -> usize,
    ) {
        for (row, (end, value)) in self.ends.iter_mut().zip(values).enumerate() {
            let buffer = &mut self.bytes[*end..];
            *end += if nulls.get(row) == Some(&true) { encode_null(key, buffer) } else { encode(value, buffer) };
        }
    }
}

fn has_fast_encoder(values: &Vector, key: &Key) -> bool {
    match values.data {
        VectorData::Int(_) => key.ty().is_int(),
        VectorData::Date(_) => key.ty() == Type::Date,
        _ => matches!(values.data, VectorData::Text(_)),
    }
}

fn encode_general_values(values: &Vector, (key, is_grouping): (&Key, bool), chunk: &Chunk) -> EvalResult<ByteStrings> {
    let mut encoded = ByteStrings::default();
    for index in 0..values.len() {
        match (values.get(index), key.ty()) {
            (Value::Double(number), Type::Decimal(_)) => {
                return Err(chunk.row_error(index, failure!("{number:e} is not a decimal of at most 38 digits")));
            }
            (value @ (Value::Double(_) | Value::Float(_)), _) if !is_grouping => {
                push_value(key, &value, &mut encoded.data)
            }
            (value, _) => push_grouping_key(key, value, &mut encoded.data),
        }
        encoded.finish_item();
    }
    Ok(encoded)
}
