//! The binary form in which typed rows pass through the sorter: a length-prefixed key, and then each column's value.
//!
//! ```text
//! value:  [ kind: 5 bits | size of the word - 1: 3 bits ] [ word: 1 to 8 bytes ] [ `word` bytes, for some kinds ]
//! ```
//!
//! A value names its own kind, since a typed block may hold values that do not have their column's type.

use bumpalo::Bump;
use hpipe_core::runtime::buffer::{
    Buffer, ByteStrings, MAX_VARINT_BYTES, copy_padded, copy_unpadded, encode_varint, load_prefix, read_varint,
};
use hpipe_core::value::{
    Array, Decimal, Decimal64, Element, Timestamp, Type, Value, Vector, VectorData, move_to_arena,
};

/// The kinds up to `LAST_KIND_WITH_BYTES` are followed by bytes.
const TEXT: u8 = 0;
const WIDE_DECIMAL: u8 = 1;
const WIDE_TIMESTAMP: u8 = 2;
const LAST_KIND_WITH_BYTES: u8 = WIDE_TIMESTAMP;
const NULL: u8 = 3;
const BOOLEAN: u8 = 4;
const INT: u8 = 5;
const FLOAT: u8 = 6;
const DOUBLE: u8 = 7;
const DATE: u8 = 8;
const TIMESTAMP: u8 = 9;
/// The kind of a decimal that fits in the word is this plus its scale.
const DECIMAL: u8 = 10;
const MAX_DECIMAL_SCALE: u8 = 31 - DECIMAL;

const MAX_HEADER_BYTES: usize = 1 + size_of::<i64>();

/// Returns the kind, the word and the bytes of `value`.
#[inline(always)]
fn split_value<'a>(value: Value<'a>, arena: &'a Bump) -> (u8, i64, &'a [u8]) {
    let with_bytes = |kind, bytes: &'a [u8]| (kind, bytes.len() as i64, bytes);
    match value {
        Value::Null => (NULL, 0, &[]),
        Value::Text(text) => with_bytes(TEXT, move_to_arena(text, arena)),
        Value::Boolean(boolean) => (BOOLEAN, boolean.into(), &[]),
        Value::Int(number) => (INT, number, &[]),
        Value::Float(number) => (FLOAT, number.to_bits().into(), &[]),
        Value::Double(number) => (DOUBLE, number.to_bits() as i64, &[]),
        Value::Date(days) => (DATE, days.into(), &[]),
        Value::Timestamp(time) => match time.to_nanos().try_into() {
            Ok(nanos) => (TIMESTAMP, nanos, &[]),
            Err(_) => with_bytes(WIDE_TIMESTAMP, arena.alloc(time.to_nanos().to_le_bytes())),
        },
        Value::Decimal(number) => match number.unscaled().try_into() {
            Ok(unscaled) if number.scale() <= MAX_DECIMAL_SCALE => (DECIMAL + number.scale(), unscaled, &[]),
            _ => {
                let bytes = arena.alloc([number.scale(); 1 + size_of::<i128>()]);
                bytes[..size_of::<i128>()].copy_from_slice(&number.unscaled().to_le_bytes());
                with_bytes(WIDE_DECIMAL, bytes)
            }
        },
    }
}

/// The inverse of `split_value`.
fn join_value(kind: u8, word: i64, bytes: &[u8]) -> Value<'_> {
    let read_wide_number = || i128::from_le_bytes(load_prefix(bytes));
    match kind {
        TEXT => Value::Text(bytes.into()),
        WIDE_DECIMAL => {
            Value::Decimal(Decimal::new(read_wide_number(), bytes[size_of::<i128>()]).expect("it was a decimal"))
        }
        WIDE_TIMESTAMP => Value::Timestamp(Timestamp::from_nanos(read_wide_number())),
        NULL => Value::Null,
        BOOLEAN => Value::Boolean(word != 0),
        INT => Value::Int(word),
        FLOAT => Value::Float(f32::from_bits(word as u32)),
        DOUBLE => Value::Double(f64::from_bits(word as u64)),
        DATE => Value::Date(word as i32),
        TIMESTAMP => Value::Timestamp(Timestamp::from_nanos(word.into())),
        _ => Value::Decimal(Decimal64 { unscaled: word, scale: kind - DECIMAL }.into()),
    }
}

/// Writes a value's kind and word to the start of the padded `buffer`, and returns their size.
#[inline(always)]
fn write_header(kind: u8, word: i64, buffer: &mut [u8]) -> usize {
    let last_byte_index = ((word ^ word >> 63) as u64).bit_width() / 8;
    let buffer = &mut buffer[..MAX_HEADER_BYTES];
    buffer[0] = kind << 3 | last_byte_index as u8;
    buffer[1..].copy_from_slice(&word.to_le_bytes());
    2 + last_byte_index as usize
}

/// Appends one more value to the record that ends `out`.
#[inline(always)]
pub fn push_record_value(value: Value, arena: &Bump, out: &mut Buffer) {
    let (kind, word, bytes) = split_value(value, arena);
    let header_len = write_header(kind, word, out.spare_capacity(MAX_HEADER_BYTES));
    out.advance(header_len);
    out.extend_short(bytes);
}

/// The results of `split_value` for one column.
struct SplitColumn<'a> {
    kinds: Vec<u8>,
    words: Vec<i64>,
    /// Empty if no value has bytes.
    bytes: Vec<&'a [u8]>,
}

impl<'a> SplitColumn<'a> {
    fn new(values: Vector<'a>, arena: &'a Bump) -> Self {
        let with_kind = |kind, words: Vec<i64>| Self { kinds: vec![kind; words.len()], words, bytes: Vec::new() };
        let mut column = match values.data {
            VectorData::Int(numbers) => with_kind(INT, numbers),
            VectorData::Date(days) => with_kind(DATE, days.into_iter().map(i64::from).collect()),
            VectorData::Double(numbers) => {
                with_kind(DOUBLE, numbers.into_iter().map(|number| number.to_bits() as i64).collect())
            }
            VectorData::Decimal64(numbers) if numbers.iter().all(|number| number.scale <= MAX_DECIMAL_SCALE) => Self {
                kinds: numbers.iter().map(|number| DECIMAL + number.scale).collect(),
                words: numbers.iter().map(|number| number.unscaled).collect(),
                bytes: Vec::new(),
            },
            VectorData::Text(texts) => {
                let column = with_kind(TEXT, texts.iter().map(|text| text.len() as i64).collect());
                Self { bytes: texts, ..column }
            }
            _ => {
                let (kinds, words, bytes) = (0..values.len()).map(|row| split_value(values.get(row), arena)).collect();
                return Self { kinds, words, bytes };
            }
        };
        for (row, _) in values.nulls.iter().enumerate().filter(|(_, is_null)| **is_null) {
            (column.kinds[row], column.words[row]) = (NULL, 0);
        }
        column
    }

    /// Reads the value at each of `offsets` in `data`, and advances each offset past it.
    fn read(data: &'a [u8], offsets: &mut [u32]) -> Self {
        let (mut kinds, mut words) = (vec![0; offsets.len()], vec![0; offsets.len()]);
        for ((offset, kind), word) in offsets.iter_mut().zip(&mut kinds).zip(&mut words) {
            let [tag, word_bytes @ ..] = load_prefix::<MAX_HEADER_BYTES>(&data[*offset as usize..]);
            let unused_bits = 8 * (7 - tag % 8);
            (*kind, *word) = (tag >> 3, i64::from_le_bytes(word_bytes) << unused_bits >> unused_bits);
            *offset += 2 + u32::from(tag % 8) + if *kind <= LAST_KIND_WITH_BYTES { *word as u32 } else { 0 };
        }
        let get_bytes = |((&end, &kind), &word): ((&u32, &u8), &i64)| {
            let len = if kind <= LAST_KIND_WITH_BYTES { word as usize } else { 0 };
            &data[end as usize - len..end as usize]
        };
        let has_bytes = kinds.iter().copied().min().is_some_and(|kind| kind <= LAST_KIND_WITH_BYTES);
        let bytes =
            if has_bytes { offsets.iter().zip(&kinds).zip(&words).map(get_bytes).collect() } else { Vec::new() };
        Self { kinds, words, bytes }
    }

    fn into_array(self) -> Array {
        let Self { kinds, words, bytes } = self;
        let get_value = |row: usize| join_value(kinds[row], words[row], bytes.get(row).copied().unwrap_or_default());
        let Some(first_row) = kinds.iter().position(|&kind| kind != NULL) else {
            return Vector::all_null(Type::Boolean, kinds.len()).into();
        };
        let first_kind = kinds[first_row];
        let is_uniform =
            kinds.iter().fold(true, |is_uniform, &kind| is_uniform & ((kind == first_kind) | (kind == NULL)));
        let nulls = if kinds.contains(&NULL) { kinds.iter().map(|&kind| kind == NULL).collect() } else { Vec::new() };
        let data = match is_uniform.then_some(first_kind) {
            Some(INT) => VectorData::Int(words),
            Some(TEXT) => VectorData::Text(bytes),
            Some(DATE) => Element::into_data(words.into_iter().map(|word| word as i32).collect()),
            Some(DOUBLE) => Element::into_data(words.into_iter().map(|word| f64::from_bits(word as u64)).collect()),
            Some(kind @ DECIMAL..) => Element::into_data(
                words.iter().map(|&unscaled| Decimal64 { unscaled, scale: kind - DECIMAL }).collect(),
            ),
            // A vector of decimals would also accept integers, and change their representation.
            _ if is_uniform && first_kind != WIDE_DECIMAL => {
                let ty = get_value(first_row).ty().expect("the value is not NULL");
                return Vector::from_values(ty, (0..kinds.len()).map(get_value), &Bump::new()).into();
            }
            _ => VectorData::Any((0..kinds.len()).map(get_value).collect()),
        };
        Vector { data, nulls }.into()
    }
}

/// Appends to `out` one record for each of `keys`, with that row's values from `columns`.
pub fn encode_records<'a>(keys: &ByteStrings, columns: Vec<Vector<'a>>, arena: &'a Bump, out: &mut ByteStrings) {
    let columns = Vec::from_iter(columns.into_iter().map(|values| SplitColumn::new(values, arena)));
    let value_bytes: usize = columns.iter().flat_map(|column| &column.bytes).map(|bytes| bytes.len()).sum();
    let max_bytes = keys.data.len() + value_bytes + keys.len() * (MAX_VARINT_BYTES + columns.len() * MAX_HEADER_BYTES);
    out.fill(max_bytes, keys.iter_padded().enumerate(), |(row, (key, key_len)), buffer| {
        let mut len = encode_varint(key_len as u64, buffer);
        len += copy_padded(&mut buffer[len..], key, key_len);
        for SplitColumn { kinds, words, bytes } in &columns {
            len += write_header(kinds[row], words[row], &mut buffer[len..]);
            if kinds[row] <= LAST_KIND_WITH_BYTES {
                len += copy_unpadded(&mut buffer[len..], bytes[row]);
            }
        }
        Some(len)
    });
}

/// Returns the first columns of `records`, one for each of `is_needed`. A column that is not needed is empty.
pub fn decode_records(records: &ByteStrings, is_needed: &[bool]) -> Vec<Array> {
    let data = records.data.padded();
    let skip_key = |(mut record, _): (&[u8], usize)| {
        let key_len = read_varint(&mut record) as usize;
        (data.len() - record.len() + key_len) as u32
    };
    let mut offsets = Vec::from_iter(records.iter_padded().map(skip_key));
    let read_column = |&is_needed: &bool| {
        let column = SplitColumn::read(data, &mut offsets);
        if is_needed { column.into_array() } else { Array::default() }
    };
    is_needed.iter().map(read_column).collect()
}

#[cfg(test)]
mod tests {
    use bumpalo::Bump;
    use hpipe_core::runtime::buffer::ByteStrings;
    use hpipe_core::value::{Decimal, Timestamp, Type, Value, Vector};

    use super::{decode_records, encode_records};

    fn generate_value(kind: u8, random: &mut fastrand::Rng) -> Value<'static> {
        let number = random.i64(..) >> random.u32(0..64);
        match kind {
            _ if random.u8(..4) == 0 => Value::Null,
            0 => Value::Int(number),
            1 => Value::Text(vec![b'\n'; random.usize(..300)].into()),
            2 => Value::Double(number as f64 / 3.0),
            3 => Value::Float(number as f32),
            4 => Value::Boolean(number > 0),
            5 => Value::Date((number % 100_000) as i32),
            6 => Value::Timestamp(Timestamp { seconds: number % 60_000_000_000, nanos: random.u32(..1_000_000_000) }),
            7 => Value::Decimal(Decimal::new(number.into(), 2).unwrap()),
            _ => Value::Decimal(Decimal::new(i128::from(number) << random.u8(..40), random.u8(..=38)).unwrap()),
        }
    }

    #[test]
    fn records_preserve_every_value() {
        let (mut random, arena) = (fastrand::Rng::with_seed(1), Bump::new());
        for _ in 0..2000 {
            let (mut keys, mut records) = (ByteStrings::default(), ByteStrings::default());
            (0..random.usize(..6)).for_each(|_| keys.push(&vec![7; random.usize(..200)]));
            let generate_column = |_| {
                let kinds = if random.bool() { 0..=8 } else { random.u8(..=8)..=8 };
                let kinds = if random.bool() { kinds } else { *kinds.start()..=*kinds.start() };
                let values = Vec::from_iter(keys.iter().map(|_| generate_value(random.u8(kinds.clone()), &mut random)));
                let ty = values.iter().find_map(Value::ty).unwrap_or(Type::Int);
                Vector::from_values(ty, values.into_iter(), &arena)
            };
            let columns = Vec::from_iter((0..3).map(generate_column));
            encode_records(&keys, columns.clone(), &arena, &mut records);
            let arrays = decode_records(&records, &[true, false, true]);
            for column in [0, 2] {
                let actual = arrays[column].gather(&Vec::from_iter(0..keys.len() as u32));
                let format_values =
                    |values: &Vector| Vec::from_iter((0..keys.len()).map(|row| format!("{:?}", values.get(row))));
                assert_eq!(format_values(&actual), format_values(&columns[column]));
            }
        }
    }
}
