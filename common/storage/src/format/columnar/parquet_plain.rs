//! Decodes Parquet values in the plain encoding directly into vectors.

use bytes::Bytes;
use hpipe_core::error::Result;
use hpipe_core::row::{BadValue, Dictionary};
use hpipe_core::value::{Decimal64, Element, Timestamp, Type, Value, Vector, is_consecutive};
use parquet::basic::{ConvertedType, Encoding, LogicalType, TimeUnit, Type as Physical};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::schema::types::ColumnDescriptor;

use super::hybrid::create_truncation_error;
use super::times::{INT96_LEN, decode_int96};
use super::values::build_decimals;

/// The stored form of a column's values.
#[derive(Clone, Copy)]
pub enum ValueLayout {
    /// One byte, 0 or 1. The bits of a page are read as indices into a dictionary of both.
    Boolean,
    /// A tinyint or smallint in 32 bits, of which `unused_bits` are above the sign.
    NarrowInt {
        unused_bits: u32,
    },
    Int32,
    Int64,
    Float,
    Double,
    Date,
    Timestamp {
        unit: TimeUnit,
        is_instant: bool,
    },
    Int96,
    Decimal32 {
        scale: u8,
    },
    Decimal64 {
        scale: u8,
    },
    /// A big-endian unscaled value of `width` bytes.
    DecimalBytes {
        scale: u8,
        width: usize,
    },
    /// Like `DecimalBytes`, with a precision above 18.
    WideDecimalBytes {
        scale: u8,
        width: usize,
    },
    Text,
}

impl ValueLayout {
    /// Returns the layout of `chunk`, whose values have the type `ty`, or `None` if it needs the general decoder.
    pub fn find(chunk: &ColumnChunkMetaData, ty: Type) -> Option<Self> {
        let column = chunk.column_descr();
        #[expect(deprecated, reason = "writers list BIT_PACKED for levels that take no bits")]
        let [rle, bit_packed] = [Encoding::RLE, Encoding::BIT_PACKED];
        let is_supported = |encoding| {
            [Encoding::PLAIN, Encoding::PLAIN_DICTIONARY, Encoding::RLE_DICTIONARY, rle, bit_packed].contains(&encoding)
        };
        let has_encoding = |expected| chunk.encodings().any(|encoding| encoding == expected);
        let has_legacy_levels = column.max_def_level() > 0 && has_encoding(bit_packed) && !has_encoding(rle);
        if column.max_rep_level() > 0 || has_legacy_levels || !chunk.encodings().all(is_supported) {
            return None;
        }
        Some(match (column.physical_type(), ty) {
            (Physical::BOOLEAN, Type::Boolean) => Self::Boolean,
            (Physical::INT32, Type::TinyInt) => Self::NarrowInt { unused_bits: 24 },
            (Physical::INT32, Type::SmallInt) => Self::NarrowInt { unused_bits: 16 },
            (Physical::INT32, Type::Int) => Self::Int32,
            (Physical::FLOAT, Type::Float) => Self::Float,
            (Physical::INT64, Type::Timestamp) => Self::find_timestamp_layout(column)?,
            (Physical::INT96, Type::Timestamp) => Self::Int96,
            (Physical::INT64, Type::BigInt) => Self::Int64,
            (Physical::DOUBLE, Type::Double) => Self::Double,
            (Physical::INT32, Type::Date) => Self::Date,
            (Physical::INT32, Type::Decimal(Some((_, scale)))) => Self::Decimal32 { scale },
            (Physical::INT64, Type::Decimal(Some((..=18, scale)))) => Self::Decimal64 { scale },
            (Physical::FIXED_LEN_BYTE_ARRAY, Type::Decimal(Some((precision, scale))))
                if let width @ 1..=16 = column.type_length() as usize =>
            {
                if precision <= 18 {
                    Self::DecimalBytes { scale, width }
                } else {
                    Self::WideDecimalBytes { scale, width }
                }
            }
            (Physical::BYTE_ARRAY, Type::String | Type::Binary) if column.type_precision() <= 0 => Self::Text,
            _ => return None,
        })
    }

    fn find_timestamp_layout(column: &ColumnDescriptor) -> Option<Self> {
        let (unit, is_instant) = match (column.logical_type_ref(), column.converted_type()) {
            (Some(LogicalType::Timestamp(timestamp)), _) => (timestamp.unit, timestamp.is_adjusted_to_u_t_c),
            (None, ConvertedType::TIMESTAMP_MILLIS) => (TimeUnit::MILLIS, true),
            (None, ConvertedType::TIMESTAMP_MICROS) => (TimeUnit::MICROS, true),
            _ => return None,
        };
        Some(Self::Timestamp { unit, is_instant })
    }

    /// The size of one value in bytes, if it is fixed.
    fn get_width(self) -> Option<usize> {
        match self {
            Self::Boolean => Some(1),
            Self::NarrowInt { .. } | Self::Int32 | Self::Float | Self::Date | Self::Decimal32 { .. } => Some(4),
            Self::Int64 | Self::Double | Self::Timestamp { .. } | Self::Decimal64 { .. } => Some(8),
            Self::Int96 => Some(INT96_LEN as usize),
            Self::DecimalBytes { width, .. } | Self::WideDecimalBytes { width, .. } => Some(width),
            Self::Text => None,
        }
    }
}

/// Values in the plain encoding: those of a dictionary, or of a page that has none.
pub struct PlainValues {
    pub layout: ValueLayout,
    bytes: Bytes,
    pub len: usize,
    /// For text: the offset of each value's 4-byte length, followed by the end of the last value.
    text_offsets: Vec<u32>,
    pub dictionary: Dictionary,
}

impl PlainValues {
    pub fn parse(layout: ValueLayout, bytes: Bytes, len: usize) -> Result<Self> {
        if len * layout.get_width().unwrap_or(size_of::<u32>()) > bytes.len() {
            return Err(create_truncation_error());
        }
        let mut text_offsets = Vec::new();
        if layout.get_width().is_none() {
            let mut rest = &bytes[..];
            text_offsets.reserve(len + 1);
            text_offsets.push(0);
            for _ in 0..len {
                split_length_prefixed(&mut rest)?;
                text_offsets.push((bytes.len() - rest.len()) as u32);
            }
        }
        Ok(Self { layout, bytes, len, text_offsets, dictionary: Dictionary::new(len + 1) })
    }

    /// Returns the values at `positions`, which must be less than `len`.
    pub fn gather(&self, positions: &[u32], nulls: Vec<bool>) -> Result<Vector<'_>> {
        let to_decimal = |unscaled, scale| Decimal64 { unscaled, scale };
        Ok(match self.layout {
            ValueLayout::Boolean => self.gather_fixed(positions, nulls, |[byte]| byte != 0),
            ValueLayout::NarrowInt { unused_bits } => self.gather_fixed(positions, nulls, |bytes| {
                i64::from(i32::from_le_bytes(bytes) << unused_bits >> unused_bits)
            }),
            ValueLayout::Float => self.gather_fixed(positions, nulls, |bytes| Value::Float(f32::from_le_bytes(bytes))),
            ValueLayout::Timestamp { unit: TimeUnit::MILLIS, .. } => self.gather_ticks::<1000>(positions, nulls),
            ValueLayout::Timestamp { unit: TimeUnit::MICROS, .. } => self.gather_ticks::<1_000_000>(positions, nulls),
            ValueLayout::Timestamp { unit: TimeUnit::NANOS, .. } => {
                self.gather_ticks::<1_000_000_000>(positions, nulls)
            }
            ValueLayout::Int96 => self.gather_fixed(positions, nulls, decode_int96),
            ValueLayout::Int32 => self.gather_fixed(positions, nulls, |bytes| i64::from(i32::from_le_bytes(bytes))),
            ValueLayout::Int64 => self.gather_fixed(positions, nulls, i64::from_le_bytes),
            ValueLayout::Double => self.gather_fixed(positions, nulls, f64::from_le_bytes),
            ValueLayout::Date => self.gather_fixed(positions, nulls, i32::from_le_bytes),
            ValueLayout::Decimal32 { scale } => {
                self.gather_fixed(positions, nulls, |bytes| to_decimal(i32::from_le_bytes(bytes).into(), scale))
            }
            ValueLayout::Decimal64 { scale } => {
                self.gather_fixed(positions, nulls, |bytes| to_decimal(i64::from_le_bytes(bytes), scale))
            }
            ValueLayout::DecimalBytes { scale, width } => {
                // The precision is at most 18, so only the last 8 bytes are significant.
                let used_width = width.min(size_of::<i64>());
                let read_decimal = |&position: &u32| {
                    let word = self.load_word((position as usize + 1) * width - used_width);
                    to_decimal(i64::from_be_bytes(word) >> (8 * (size_of::<i64>() - used_width)), scale)
                };
                Vector::new(positions.iter().map(read_decimal).collect(), nulls)
            }
            ValueLayout::WideDecimalBytes { scale, width } => {
                let read_unscaled = |&position: &u32| {
                    i128::from_be_bytes(self.load_word(position as usize * width)) >> (8 * (size_of::<i128>() - width))
                };
                build_decimals(positions.iter().map(read_unscaled).collect(), scale, nulls)
                    .map_err(|BadValue(_, error)| error)?
            }
            ValueLayout::Text => {
                let (bytes, offsets) = (&self.bytes[..], &self.text_offsets[..]);
                let read_text = |&position: &u32| {
                    let [start, end] = [0, 1].map(|index| offsets[position as usize + index] as usize);
                    &bytes[start + size_of::<u32>()..end]
                };
                Vector::new(positions.iter().map(read_text).collect(), nulls)
            }
        })
    }

    /// Returns the bytes at `offset`. Those past the end of the values are zero.
    #[inline(always)]
    fn load_word<const LEN: usize>(&self, offset: usize) -> [u8; LEN] {
        let tail = &self.bytes[offset..];
        tail.first_chunk()
            .copied()
            .unwrap_or_else(|| std::array::from_fn(|index| tail.get(index).map_or(0, |&byte| byte)))
    }

    fn gather_ticks<const TICKS_PER_SECOND: i64>(&self, positions: &[u32], nulls: Vec<bool>) -> Vector<'_> {
        self.gather_fixed(positions, nulls, |bytes| {
            Timestamp::from_ticks::<TICKS_PER_SECOND>(i64::from_le_bytes(bytes))
        })
    }

    #[inline(always)]
    fn gather_fixed<'a, const WIDTH: usize, T: Element<'a>>(
        &self,
        positions: &[u32],
        nulls: Vec<bool>,
        convert: impl Fn([u8; WIDTH]) -> T,
    ) -> Vector<'a> {
        let values = self.bytes.as_chunks::<WIDTH>().0;
        let elements = match positions.first() {
            Some(&first) if is_consecutive(positions) => {
                values[first as usize..][..positions.len()].iter().map(|&bytes| convert(bytes)).collect()
            }
            _ => positions.iter().map(|&position| convert(values[position as usize])).collect(),
        };
        Vector::new(elements, nulls)
    }
}

/// Removes a 4-byte length and that many bytes from `bytes`, and returns the latter.
#[inline(always)]
pub fn split_length_prefixed<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8]> {
    let (len, rest) = bytes.split_first_chunk().ok_or_else(create_truncation_error)?;
    let (item, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize).ok_or_else(create_truncation_error)?;
    *bytes = rest;
    Ok(item)
}
