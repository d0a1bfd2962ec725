//! Hash partitioning of rows to reducers, bit-compatible with Hive, Spark and Hadoop.

use serde::{Deserialize, Serialize};

use super::Key;
use crate::error::Result;
use crate::failure;
use crate::row::{Field, Projection, Row};
use crate::value::{Decimal, Timestamp, Type, Value};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HashScheme {
    /// Hive 3 and 4 (bucketing version 2)
    #[default]
    Hive,
    /// Hive 2 and older (bucketing version 1)
    HiveV1,
    /// Spark's hash(), repartition and bucketBy
    Spark,
    /// Hadoop Streaming's default partitioner
    Hadoop,
}

impl std::fmt::Display for HashScheme {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        clap::ValueEnum::to_possible_value(self).map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

impl HashScheme {
    fn seed(self) -> i32 {
        match self {
            Self::Hive | Self::HiveV1 => 0,
            Self::Spark => 42,
            Self::Hadoop => 1,
        }
    }

    /// Combines `hash` with the value of the next key column.
    #[inline(always)]
    fn add_column(self, hash: i32, ty: Type, value: &Value) -> i32 {
        match self {
            Self::Hive => combine_java_hash(hash, hash_hive_v2(ty, value)),
            Self::Spark => hash_spark(hash, ty, value),
            _ => combine_java_hash(hash, hash_hive_v1(ty, value)),
        }
    }

    /// Hashes a key from its typed `values`. Returns `None` for `Hadoop`, which hashes the fields' text.
    pub fn hash_values<'a>(self, values: impl Iterator<Item = (Type, &'a Value<'a>)>) -> Option<i32> {
        (self != Self::Hadoop).then(|| values.fold(self.seed(), |hash, (ty, value)| self.add_column(hash, ty, value)))
    }

    #[inline]
    pub fn compute_bucket(self, hash: i32, bucket_count: u32) -> u32 {
        match self {
            Self::Spark => hash.rem_euclid(bucket_count as i32) as u32,
            _ => (hash & i32::MAX) as u32 % bucket_count,
        }
    }
}

#[derive(Clone)]
pub struct RowHasher {
    pub scheme: HashScheme,
    fields: Vec<(Field, Type)>,
}

impl RowHasher {
    pub fn new(scheme: HashScheme, keys: &[Key], projection: &mut Projection) -> Self {
        Self { scheme, fields: keys.iter().map(|key| (projection.add_column(key.column_index), key.ty())).collect() }
    }

    #[inline(always)]
    pub fn hash(&self, row: Row) -> Result<i32> {
        let mut hash = self.scheme.seed();
        for (index, &(field, ty)) in self.fields.iter().enumerate() {
            if self.scheme == HashScheme::Hadoop {
                // Hadoop Streaming's key is the text of its fields, with the tabs between them.
                hash = hash_java_bytes(hash, if index > 0 { b"\t" } else { b"" });
                hash = hash_java_bytes(hash, row.decode_text(field).as_deref().unwrap_or(b"\\N"));
                continue;
            }
            // Fast path for the most common key type: hash the string in place, without building a `Value`.
            if let (HashScheme::Hive, Type::String, true) = (self.scheme, ty, row.has_plain_style()) {
                let field_hash =
                    row.padded_field(field).map_or(0, |(padded, len)| hash_hive_murmur_padded(padded, len));
                hash = combine_java_hash(hash, field_hash);
                continue;
            }
            let mut value = row.parse_value(field, ty)?;
            if let Value::Int(number) = value
                && !ty.can_represent(number)
            {
                row.fail_unless_lenient(field, || {
                    failure!("{number} is too large to hash as {}; use bigint", ty.format_with_article())
                })?;
                value = Value::Null;
            }
            hash = self.scheme.add_column(hash, ty, &value);
        }
        Ok(hash)
    }

    #[inline(always)]
    pub fn compute_bucket(&self, row: Row, bucket_count: u32) -> Result<u32> {
        Ok(self.scheme.compute_bucket(self.hash(row)?, bucket_count))
    }
}

/// Java's `hashCode` combiner: `31 * hash + part`.
#[inline(always)]
fn combine_java_hash(hash: i32, part: i32) -> i32 {
    hash.wrapping_mul(31).wrapping_add(part)
}

/// Java's polynomial hash of `bytes`, starting from `seed`. Java's bytes are signed.
fn hash_java_bytes(seed: i32, bytes: &[u8]) -> i32 {
    bytes.iter().fold(seed, |hash, &byte| combine_java_hash(hash, (byte as i8).into()))
}

fn hash_java_long(value: i64) -> i32 {
    (value >> 32) as i32 ^ value as i32
}

fn to_float_bits(value: f32) -> i32 {
    if value.is_nan() { 0x7FC0_0000 } else { value.to_bits() as i32 }
}

fn to_double_bits(value: f64) -> i64 {
    if value.is_nan() { 0x7FF8 << 48 } else { value.to_bits() as i64 }
}

fn hash_hive_v1(ty: Type, value: &Value) -> i32 {
    match *value {
        Value::Null => 0,
        Value::Text(ref text) => hash_java_bytes(0, text),
        Value::Boolean(value) => value.into(),
        Value::Int(value) if ty == Type::BigInt => hash_java_long(value),
        Value::Int(value) => value as i32,
        Value::Float(value) => to_float_bits(value),
        Value::Double(value) => hash_java_long(to_double_bits(value)),
        Value::Date(days) => days,
        Value::Timestamp(value) => hash_java_long(value.seconds << 30 | i64::from(value.nanos)),
        Value::Decimal(value) => {
            let value = value.strip_trailing_zeros();
            let words = [96, 64, 32, 0].map(|shift| (value.unscaled().unsigned_abs() >> shift) as i32);
            let hash = words.iter().fold(0i32, |hash, &word| combine_java_hash(hash, word));
            hash.wrapping_mul(value.unscaled().signum() as i32 * 31).wrapping_add(value.scale().into())
        }
    }
}

#[inline(always)]
fn hash_hive_v2(ty: Type, value: &Value) -> i32 {
    match *value {
        Value::Null => 0,
        Value::Text(ref text) => hash_hive_murmur(text),
        Value::Boolean(value) => value.into(),
        Value::Int(value) if ty == Type::TinyInt => value as i32,
        Value::Int(value) => hash_hive_murmur(&value.to_be_bytes()[8 - ty.int_width().unwrap_or(8)..]),
        // Hive casts the bit pattern numerically from integer to float here, instead of reinterpreting it.
        Value::Float(value) => hash_hive_murmur(&(to_float_bits(value) as f32).to_be_bytes()),
        Value::Double(value) => hash_hive_murmur(&(to_double_bits(value) as f64).to_be_bytes()),
        Value::Date(days) => hash_hive_murmur(&days.to_be_bytes()),
        Value::Timestamp(value) => hash_hive_murmur(&serialize_hive_timestamp(value)),
        Value::Decimal(value) => hash_hive_murmur(&to_minimal_bytes(value.strip_trailing_zeros())),
    }
}

fn hash_spark(seed: i32, ty: Type, value: &Value) -> i32 {
    let hash_bytes = |bytes: &[u8]| {
        let (hash, tail) = mix_murmur_words(seed as u32, bytes);
        finalize_murmur(tail.iter().fold(hash, |hash, &byte| mix_murmur_word(hash, byte as i8 as u32)), bytes.len())
    };
    match *value {
        Value::Null => seed,
        Value::Text(ref text) => hash_bytes(text),
        Value::Boolean(value) => hash_bytes(&i32::from(value).to_le_bytes()),
        Value::Int(value) if ty == Type::BigInt => hash_bytes(&value.to_le_bytes()),
        Value::Int(value) => hash_bytes(&(value as i32).to_le_bytes()),
        Value::Float(value) => hash_bytes(&to_float_bits(value + 0.0).to_le_bytes()),
        Value::Double(value) => hash_bytes(&to_double_bits(value + 0.0).to_le_bytes()),
        Value::Date(days) => hash_bytes(&days.to_le_bytes()),
        Value::Timestamp(value) => {
            hash_bytes(&(value.seconds * 1_000_000 + i64::from(value.nanos / 1000)).to_le_bytes())
        }
        Value::Decimal(value) => match ty {
            Type::Decimal(Some((..=18, _))) => hash_bytes(&(value.unscaled() as i64).to_le_bytes()),
            Type::Decimal(Some(_)) => hash_bytes(&to_minimal_bytes(value)),
            // Spark has no decimal without a scale. Trailing zeros are trimmed so that equal values hash equally.
            _ => hash_bytes(&to_minimal_bytes(value.strip_trailing_zeros())),
        },
    }
}

/// Returns the unscaled value in minimal big-endian two's complement, like Java's `BigInteger.toByteArray`.
fn to_minimal_bytes(value: Decimal) -> Vec<u8> {
    let unscaled = value.unscaled();
    let redundant_sign_bits = (unscaled ^ (unscaled >> 127)).leading_zeros() - 1;
    unscaled.to_be_bytes()[(redundant_sign_bits / 8) as usize..].to_vec()
}

fn serialize_hive_timestamp(Timestamp { seconds, nanos }: Timestamp) -> Vec<u8> {
    let reversed_nanos = (0..9).fold(0, |reversed, digit| reversed * 10 + i64::from(nanos / 10u32.pow(digit) % 10));
    let has_extended_seconds = !(0..1 << 31).contains(&seconds);
    let mut bytes =
        (seconds as u32 & i32::MAX as u32 | u32::from(has_extended_seconds || nanos != 0) << 31).to_be_bytes().to_vec();
    if has_extended_seconds {
        push_hadoop_vint(-reversed_nanos - 1, &mut bytes);
        push_hadoop_vint(seconds >> 31, &mut bytes);
    } else if nanos != 0 {
        push_hadoop_vint(reversed_nanos, &mut bytes);
    }
    bytes
}

fn push_hadoop_vint(value: i64, out: &mut Vec<u8>) {
    if (-112..=127).contains(&value) {
        return out.push(value as u8);
    }
    let magnitude = value ^ (value >> 63);
    let len = 8 - magnitude.leading_zeros() as usize / 8;
    out.push((if value < 0 { -120 } else { -112 } - len as i32) as u8);
    out.extend(&magnitude.to_be_bytes()[8 - len..]);
}

#[inline]
fn hash_hive_murmur(bytes: &[u8]) -> i32 {
    hash_hive_murmur_padded(bytes, bytes.len())
}

/// Murmur3 of the first `len` bytes, except that the tail bytes are sign-extended. If `padded` has padding, the tail is
/// loaded without branching on its length.
#[inline(always)]
fn hash_hive_murmur_padded(padded: &[u8], len: usize) -> i32 {
    let (words, rest) = padded.split_at(len / 4 * 4);
    let tail =
        rest.first_chunk().copied().unwrap_or_else(|| std::array::from_fn(|index| *rest.get(index).unwrap_or(&0)));
    let tail = u32::from_le_bytes(tail) & ((1 << (len % 4 * 8)) - 1);
    let tail = [0, 8, 16].iter().fold(0, |word, shift| word ^ ((tail >> shift) as i8 as u32) << shift);
    finalize_murmur(mix_murmur_words(104_729, words).0 ^ scramble_murmur_word(tail), len)
}

#[inline]
fn mix_murmur_words(seed: u32, bytes: &[u8]) -> (u32, &[u8]) {
    let (words, tail) = bytes.as_chunks();
    (words.iter().fold(seed, |hash, &word| mix_murmur_word(hash, u32::from_le_bytes(word))), tail)
}

#[inline]
fn scramble_murmur_word(word: u32) -> u32 {
    word.wrapping_mul(0xCC9E_2D51).rotate_left(15).wrapping_mul(0x1B87_3593)
}

#[inline]
fn mix_murmur_word(hash: u32, word: u32) -> u32 {
    (hash ^ scramble_murmur_word(word)).rotate_left(13).wrapping_mul(5).wrapping_add(0xE654_6B64)
}

#[inline]
fn finalize_murmur(hash: u32, len: usize) -> i32 {
    let mix = |hash: u32, shift: u32, factor: u32| (hash ^ hash >> shift).wrapping_mul(factor);
    mix(mix(mix(hash ^ len as u32, 16, 0x85EB_CA6B), 13, 0xC2B2_AE35), 16, 1) as i32
}
