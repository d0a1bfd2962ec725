//! Replaces text keys that come from a dictionary, such as a join's build side, with small integer codes. The keys of a
//! dictionary entry are evaluated and hashed once, and the group table holds compact keys:
//!
//! ```text
//! key:      i_brand, d_year, i_class        i_brand and i_class come from one dictionary
//! compact:  code of (i_brand, i_class), d_year
//! ```
//!
//! A compact key is expanded when its group is flushed.

use std::rc::Rc;

use hpipe_core::key::encoding::{decode_value, find_encoded_len};
use hpipe_core::key::{Key, KeySet};
use hpipe_core::row::Dictionary;
use hpipe_core::runtime::buffer::{Buffer, ByteStrings};
use hpipe_core::value::{Type, Value, Vector, find_true_indices};
use hpipe_expr::{Chunk, EvalResult};

use super::keys::KeyColumn;
use super::plan::Aggregation;
use crate::key_vectors::encode_key_vectors;

/// In `InternedKeys::codes`, an entry that has not been seen, and one that is about to be interned.
const UNKNOWN: u32 = 0;
const PENDING: u32 = 1;
pub const FIRST_CODE: u32 = 2;

/// The keys that depend only on one dictionary.
pub struct InternedKeys {
    key_indices: Vec<usize>,
    /// The input columns that the keys read.
    columns: Vec<usize>,
    /// The distinct encoded values of the keys. A code is an ID in this set plus `FIRST_CODE`.
    values: KeySet,
    /// The dictionary of the last chunk, and the code of each of its entries.
    dictionary: Option<Dictionary>,
    codes: Vec<u32>,
}

pub struct KeyInterner {
    interned: Vec<InternedKeys>,
    /// The indices of the keys that are not interned.
    plain_indices: Vec<usize>,
    /// The parts of a compact key: one code for each of `interned`, and then the plain keys.
    pub compact_keys: Vec<Key>,
    /// For each key, the index of the part of a compact key that stands for it.
    part_indices: Vec<usize>,
    max_dictionary_len: usize,
}

#[derive(Default)]
pub struct ExpandedKey {
    pub bytes: Buffer,
    /// Scratch space: for each code, the offset of its next encoded value in the set of values.
    value_offsets: Vec<usize>,
}

/// Returns the dictionary from which `chunk` takes all of `columns`, if there is one.
fn find_common_dictionary(columns: &[usize], chunk: &Chunk) -> Option<Dictionary> {
    let mut dictionaries = columns.iter().map(|&column| chunk.find_dictionary(column));
    dictionaries.next()?.filter(|&first| dictionaries.all(|other| other == Some(first)))
}

impl KeyInterner {
    /// Chooses the keys to intern by the dictionaries of `chunk`. Returns `None` if there are none.
    pub fn try_new(aggregation: &Aggregation, chunk: &Chunk, max_bytes: usize) -> Option<Self> {
        // The codes of all dictionaries may take a quarter of the memory.
        let max_code_count = max_bytes / 4 / size_of::<u32>();
        let mut interned: Vec<InternedKeys> = Vec::new();
        for (key_index, expr) in aggregation.key_exprs.iter().enumerate() {
            let Some(columns) = expr.list_input_columns() else { continue };
            let dictionary = find_common_dictionary(&columns, chunk);
            match interned.iter_mut().find(|keys| keys.dictionary == dictionary) {
                _ if dictionary.is_none() => {}
                Some(keys) => {
                    keys.key_indices.push(key_index);
                    keys.columns.extend(columns);
                }
                None => interned.push(InternedKeys { dictionary, ..InternedKeys::for_key(aggregation, key_index) }),
            }
        }
        // A single number is already as compact as a code.
        interned
            .retain(|keys| keys.key_indices.len() > 1 || aggregation.keys[keys.key_indices[0]].ty() == Type::String);
        let max_dictionary_len = max_code_count / interned.len().max(1);
        interned.retain(|keys| keys.dictionary.is_some_and(|dictionary| dictionary.len <= max_dictionary_len));
        let find_part = |key_index| interned.iter().position(|keys| keys.key_indices.contains(&key_index));
        let plain_indices = Vec::from_iter((0..aggregation.keys.len()).filter(|&index| find_part(index).is_none()));
        let get_part_index =
            |index| find_part(index).unwrap_or(interned.len() + plain_indices.partition_point(|&other| other < index));
        let part_indices = (0..aggregation.keys.len()).map(get_part_index).collect();
        let code_keys = interned.iter().map(|_| Key::ascending(0, Some(Type::BigInt)));
        let compact_keys = code_keys.chain(plain_indices.iter().map(|&index| aggregation.keys[index])).collect();
        (!interned.is_empty()).then_some(Self {
            interned,
            plain_indices,
            compact_keys,
            part_indices,
            max_dictionary_len,
        })
    }

    pub fn memory_size(&self) -> usize {
        self.interned.iter().map(InternedKeys::memory_size).sum()
    }

    /// The maximum number of bytes that `expand_key` adds to a key.
    pub fn max_key_len(&self) -> usize {
        self.interned.iter().map(|keys| keys.values.keys.iter().map(<[u8]>::len).max().unwrap_or(0)).sum()
    }

    /// Returns the values of each part of the compact keys of `chunk`.
    pub fn evaluate_columns<'a, 'e>(
        &mut self,
        aggregation: &'e Aggregation,
        chunk: &Chunk<'a, '_>,
    ) -> EvalResult<Vec<KeyColumn<'a, 'e>>> {
        let mut columns = Vec::new();
        for keys in &mut self.interned {
            let codes = keys.compute_codes(aggregation, chunk, self.max_dictionary_len)?;
            columns.push(KeyColumn::Values(Rc::new(Vector::new(codes, Vec::new()))));
        }
        for &index in &self.plain_indices {
            columns.push(KeyColumn::evaluate(&aggregation.key_exprs[index], chunk)?);
        }
        Ok(columns)
    }

    /// Replaces `out` with the key that the padded `compact_key` stands for, followed by the rest of its `len` bytes.
    pub fn expand_key(&self, aggregation: &Aggregation, (compact_key, len): (&[u8], usize), out: &mut ExpandedKey) {
        let ExpandedKey { bytes: out, value_offsets } = out;
        let mut rest = compact_key;
        value_offsets.clear();
        for (keys, code_key) in self.interned.iter().zip(&self.compact_keys) {
            let Value::Int(code) = decode_value(code_key, &mut rest) else { unreachable!("a code is an integer") };
            value_offsets.push(keys.values.keys.bounds[code as usize - FIRST_CODE as usize] as usize);
        }
        out.clear();
        for (key, &part_index) in aggregation.keys.iter().zip(&self.part_indices) {
            let offset = value_offsets.get_mut(part_index);
            let source =
                offset.as_ref().map_or(rest, |offset| &self.interned[part_index].values.keys.data.padded()[**offset..]);
            let value_len = find_encoded_len(key, source);
            out.extend_padded(source, value_len);
            match offset {
                Some(offset) => *offset += value_len,
                None => rest = &rest[value_len..],
            }
        }
        out.extend_padded(rest, len - (compact_key.len() - rest.len()));
    }
}

impl InternedKeys {
    pub fn for_key(aggregation: &Aggregation, key_index: usize) -> Self {
        let columns = aggregation.key_exprs[key_index].list_input_columns().unwrap_or_default();
        Self { key_indices: vec![key_index], columns, values: KeySet::default(), dictionary: None, codes: Vec::new() }
    }

    pub fn memory_size(&self) -> usize {
        self.values.memory_size() + size_of_val(&self.codes[..])
    }

    /// The encoded values, in the order of their codes.
    pub fn get_values(&self) -> &ByteStrings {
        &self.values.keys
    }

    pub fn get_value(&self, code: i64) -> &[u8] {
        self.values.keys.get(code as usize - FIRST_CODE as usize)
    }

    /// Returns the code of each row of `chunk`. A dictionary of more than `max_len` entries is not used.
    pub fn compute_codes(&mut self, aggregation: &Aggregation, chunk: &Chunk, max_len: usize) -> EvalResult<Vec<i64>> {
        let has_dictionary = find_common_dictionary(&self.columns, chunk).is_some_and(|found| found.len <= max_len);
        let Some((dictionary, indices)) =
            has_dictionary.then(|| chunk.read_dictionary_indices(self.columns[0])).flatten()
        else {
            return Ok(self.intern_rows(aggregation, chunk)?.into_iter().map(i64::from).collect());
        };
        if self.dictionary.replace(dictionary) != Some(dictionary) || self.codes.is_empty() {
            self.codes = vec![UNKNOWN; dictionary.len];
        }
        let look_up = |codes: &[u32]| Vec::from_iter(indices.iter().map(|&index| i64::from(codes[index as usize])));
        let row_codes = look_up(&self.codes);
        if !row_codes.contains(&UNKNOWN.into()) {
            return Ok(row_codes);
        }
        // If a key fails, `self.codes` stays empty, so that no pending entry remains.
        let mut codes = std::mem::take(&mut self.codes);
        let is_first_occurrence = |&index: &u32| {
            let is_unknown = codes[index as usize] == UNKNOWN;
            codes[index as usize] |= u32::from(is_unknown) * PENDING;
            is_unknown
        };
        let positions = find_true_indices(&Vec::from_iter(indices.iter().map(is_first_occurrence)));
        let new_codes = chunk.with_selection(&positions, |selected| self.intern_rows(aggregation, selected))?;
        for (&position, code) in positions.iter().zip(new_codes) {
            codes[indices[position as usize] as usize] = code;
        }
        self.codes = codes;
        Ok(look_up(&self.codes))
    }

    /// Evaluates the keys for every row of `chunk`, and returns their codes.
    fn intern_rows(&mut self, aggregation: &Aggregation, chunk: &Chunk) -> EvalResult<Vec<u32>> {
        let vectors = self.key_indices.iter().map(|&index| aggregation.key_exprs[index].evaluate(chunk));
        let keys = Vec::from_iter(self.key_indices.iter().map(|&index| aggregation.keys[index]));
        let mut encoded = ByteStrings::default();
        encode_key_vectors(&vectors.collect::<EvalResult<Vec<_>>>()?, (&keys, keys.len()), chunk, &mut encoded)?;
        let mut codes = Vec::new();
        self.values.insert_all(&encoded, &mut codes);
        codes.iter_mut().for_each(|code| *code += FIRST_CODE);
        Ok(codes)
    }
}
