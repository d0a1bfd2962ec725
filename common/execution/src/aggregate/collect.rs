//! `collect_list` and `collect_set`, which hold all of a group's values.
//!
//! The elements are appended to an `ElementLog`, so a group needs no allocation of its own. An element is its 8-byte row
//! ordinal, followed by its length-prefixed value, which is encoded as `ElementEncoding` says.

use std::ops::Range;
use std::rc::Rc;

use bumpalo::Bump;
use foldhash::HashSet;
use hpipe_core::error::{Error, Result};
use hpipe_core::failure;
use hpipe_core::row::MAX_ROW_BYTES;
use hpipe_core::runtime::buffer::{Buffer, MAX_VARINT_BYTES, encode_varint, read_length_prefixed, read_varint};
use hpipe_core::value::nested::write_element;
use hpipe_core::value::{Array, ItemRange, Type, Value, Vector, parse_json_values};

use super::accumulator::{Accumulator, SerializedState, Signature, for_each_serialized_state};
use super::element_log::ElementLog;

/// The duplicates of `collect_set` are removed when the log has grown by this factor since they were last removed.
const COMPACTION_FACTOR: usize = 4;
const MIN_COMPACTION_BYTES: usize = 1024;

/// A row ordinal, and the encoding of that row's value.
type Element<'a> = (u64, &'a [u8]);

fn iter_elements(mut bytes: &[u8]) -> impl Iterator<Item = Element<'_>> {
    std::iter::from_fn(move || {
        let row_ordinal;
        (row_ordinal, bytes) = bytes.split_first_chunk()?;
        Some((u64::from_ne_bytes(*row_ordinal), read_length_prefixed(&mut bytes)))
    })
}

#[inline(always)]
fn push_element((row_ordinal, text): Element, out: &mut Buffer) {
    out.extend(&row_ordinal.to_ne_bytes());
    out.write_length_prefixed(text);
}

/// The total length of the encoded values, with one separator each. It is at most the length of the array's text.
fn sum_encoded_lens<'a>(elements: impl IntoIterator<Item = Element<'a>>) -> usize {
    elements.into_iter().map(|(_, text)| text.len() + 1).sum()
}

/// Equal values have equal encodings, and no encoding is longer than the value's text.
#[derive(Clone, Copy)]
enum ElementEncoding {
    /// A varint of the zigzag code.
    Integer,
    /// The bytes of the string.
    Text,
    Json,
}

impl ElementEncoding {
    fn for_type(ty: Type) -> Self {
        match ty {
            _ if ty.is_int() => Self::Integer,
            _ if ty.is_text() => Self::Text,
            _ => Self::Json,
        }
    }

    /// Appends `value` with its length.
    #[inline(always)]
    fn encode(self, value: &Value, ty: Type, scratch: &mut Buffer, out: &mut Buffer) {
        match (self, value) {
            (Self::Text, Value::Text(text)) => {
                out.write_varint(text.len() as u64);
                out.extend_short(text);
            }
            (Self::Integer, &Value::Int(number)) => {
                let spare_capacity = out.spare_capacity(1 + MAX_VARINT_BYTES);
                let len = encode_varint((number << 1 ^ number >> 63) as u64, &mut spare_capacity[1..]);
                spare_capacity[0] = len as u8;
                out.advance(1 + len);
            }
            _ => {
                scratch.clear();
                if matches!(self, Self::Json) {
                    write_element(value, ty, scratch)
                } else {
                    value.print(scratch)
                }
                out.write_length_prefixed(scratch);
            }
        }
    }

    fn decode<'a>(self, elements: Vec<&'a [u8]>, ty: Type, arena: &'a Bump) -> Result<Vector<'a>> {
        let decode_integer = |mut bytes| {
            let code = read_varint(&mut bytes);
            (code >> 1) as i64 ^ -((code & 1) as i64)
        };
        match self {
            Self::Integer => Ok(Vector::new(elements.into_iter().map(decode_integer).collect(), Vec::new())),
            Self::Text => Ok(Vector::new(elements, Vec::new())),
            Self::Json => parse_json_values(&elements, ty, arena, &mut |_, error| Err(error)),
        }
    }
}

pub struct CollectAccumulator {
    log: ElementLog,
    /// For each group, a lower bound on the length of its array's text. Once that exceeds `MAX_ROW_BYTES`, the group
    /// accepts no more elements and `evaluate` fails.
    encoded_lens: Vec<u32>,
    /// The size of `log` after its duplicates were last removed.
    compacted_bytes: usize,
    is_set: bool,
    encoding: ElementEncoding,
    signature: Signature,
    scratch: Buffer,
}

impl CollectAccumulator {
    pub fn new_boxed(signature: Signature, is_set: bool) -> Box<dyn Accumulator> {
        Box::new(Self {
            log: ElementLog::default(),
            encoded_lens: Vec::new(),
            compacted_bytes: 0,
            is_set,
            encoding: ElementEncoding::for_type(signature.input_type),
            signature,
            scratch: Buffer::default(),
        })
    }

    fn is_too_long(&self, group: usize) -> bool {
        self.encoded_lens[group] as usize > MAX_ROW_BYTES
    }

    fn add_encoded_len(&mut self, group: usize, len: usize) {
        self.encoded_lens[group] = (self.encoded_lens[group] as usize + len).min(MAX_ROW_BYTES + 1) as u32;
    }

    /// Returns the bytes of the new element.
    #[inline(always)]
    fn append_value(&mut self, group: usize, value: &Value, row_ordinal: u64) -> &[u8] {
        self.log.append_run(group, |out| {
            out.extend(&row_ordinal.to_ne_bytes());
            self.encoding.encode(value, self.signature.input_type, &mut self.scratch, out);
        })
    }

    /// Replaces `elements` with those of the array of `group`, in order.
    fn list_elements<'a>(&'a self, group: usize, elements: &mut Vec<Element<'a>>) {
        elements.clear();
        elements.extend(iter_elements(self.log.get_group_bytes(group)));
        elements.sort_by_key(|&(row_ordinal, _)| row_ordinal);
        if self.is_set {
            let mut seen_values = HashSet::with_capacity_and_hasher(elements.len().min(1024), Default::default());
            elements.retain(|&(_, value)| seen_values.insert(value));
        }
    }

    /// Returns the arrays of `groups`, up to the first that is too long.
    fn build_arrays<'a>(&'a self, groups: Range<usize>, arena: &'a Bump) -> Result<Vector<'a>> {
        let (mut elements, mut values, mut ranges) = (Vec::new(), Vec::new(), Vec::new());
        for group in groups.take_while(|&group| !self.is_too_long(group)) {
            self.list_elements(group, &mut elements);
            if sum_encoded_lens(elements.iter().copied()) > MAX_ROW_BYTES {
                break;
            }
            ranges.push(ItemRange::new(values.len()..values.len() + elements.len()));
            values.extend(elements.iter().map(|&(_, value)| value));
        }
        let values = self.encoding.decode(values, self.signature.input_type, arena)?;
        let ty = self.signature.result_type.expect("the result is an array");
        Ok(Vector::new_nested(ty, ranges, vec![values], Vec::new()))
    }

    fn build_size_error(&self) -> Error {
        failure!("{} exceeds the maximum row size of 256 MB", self.signature.source_text)
    }

    fn remove_duplicates_if_grown(&mut self) {
        let max_bytes = COMPACTION_FACTOR * self.compacted_bytes + MIN_COMPACTION_BYTES;
        // Several groups come from one batch of records, whose size bounds theirs.
        if !self.is_set || self.encoded_lens.len() != 1 || self.log.byte_count() <= max_bytes {
            return;
        }
        let mut elements = Vec::new();
        self.list_elements(0, &mut elements);
        let mut log = ElementLog::default();
        log.append_run(0, |out| elements.iter().for_each(|&element| push_element(element, out)));
        let encoded_len = sum_encoded_lens(elements);
        self.add_encoded_len(0, encoded_len.saturating_sub(self.encoded_lens[0] as usize));
        self.compacted_bytes = log.byte_count();
        self.log = log;
    }
}

impl Accumulator for CollectAccumulator {
    fn resize(&mut self, group_count: usize) {
        if group_count < self.encoded_lens.len() {
            assert_eq!(group_count, 0, "an accumulator that buffers values is only ever cleared whole");
            self.log.clear();
            self.compacted_bytes = 0;
        }
        self.encoded_lens.resize(group_count, 0);
    }

    fn memory_size(&self) -> usize {
        self.log.memory_size() + self.encoded_lens.len() * (size_of::<u32>() + size_of::<usize>())
    }

    fn add_row(&mut self, group: usize, arguments: &[Value], row_ordinal: u64) {
        if arguments[0].is_null() || self.is_too_long(group) {
            return;
        }
        let encoded_len = sum_encoded_lens(iter_elements(self.append_value(group, &arguments[0], row_ordinal)));
        self.add_encoded_len(group, if self.is_set { 0 } else { encoded_len });
        self.remove_duplicates_if_grown();
    }

    /// The caller flushes the states before they can be too long.
    fn update_batch(&mut self, groups: &[u32], arguments: &[Rc<Vector>], ordinals: &[u64]) {
        let values = &arguments[0];
        for (index, &group) in groups.iter().enumerate().filter(|(index, _)| !values.is_null(*index)) {
            self.append_value(group as usize, &values.get(index), ordinals[index]);
        }
    }

    fn serialize(&self, group: usize, out: &mut Buffer) {
        /// Removing the duplicates among fewer bytes of elements saves less than it costs.
        const MIN_DEDUPLICATED_BYTES: usize = 4096;
        let bytes = self.log.get_group_bytes(group);
        out.write_varint(self.is_too_long(group).into());
        if self.is_too_long(group) {
            out.write_length_prefixed(&[]);
        } else if self.is_set && bytes.len() >= MIN_DEDUPLICATED_BYTES {
            let (mut elements, mut distinct_bytes) = (Vec::new(), Buffer::default());
            self.list_elements(group, &mut elements);
            elements.into_iter().for_each(|element| push_element(element, &mut distinct_bytes));
            out.write_length_prefixed(&distinct_bytes);
        } else {
            out.write_length_prefixed(bytes);
        }
    }

    fn merge_batch(&mut self, data: &[u8], states: &mut [SerializedState]) {
        for_each_serialized_state(data, states, |group, serialized| {
            let (is_too_long, bytes) = (read_varint(serialized) > 0, read_length_prefixed(serialized));
            let encoded_len = match self.is_set {
                _ if is_too_long => MAX_ROW_BYTES + 1,
                true => 0,
                false => sum_encoded_lens(iter_elements(bytes)),
            };
            self.add_encoded_len(group, encoded_len);
            if !self.is_too_long(group) {
                self.log.append_run(group, |out| out.extend(bytes));
            }
        });
        self.remove_duplicates_if_grown();
    }

    fn evaluate(&self, group: usize) -> Result<Value<'_>> {
        let arena = Bump::new();
        let arrays = self.build_arrays(group..group + 1, &arena)?;
        if arrays.is_empty() { Err(self.build_size_error()) } else { Ok(arrays.get(0).to_static()) }
    }

    fn evaluate_batch(&self, groups: Range<usize>, _: Type) -> (Array, Option<Error>) {
        match self.build_arrays(groups.clone(), &Bump::new()).map(Array::from) {
            Ok(arrays) if arrays.len() < groups.len() => (arrays, Some(self.build_size_error())),
            Ok(arrays) => (arrays, None),
            Err(error) => (Array::default(), Some(error)),
        }
    }
}
