//! Encodes one ORC column of a stripe, with its nested columns.

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Decimal128Type, Float32Type, Float64Type, Int8Type, Int16Type, Int32Type, Int64Type,
};
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType, BooleanArray};
use arrow_schema::DataType;
use foldhash::HashMap;
use hpipe_core::error::Result;
use hpipe_core::failure;
use hpipe_core::value::{Decimal, Timestamp, Type, Value, compare_text};
use orc_rust::proto::column_encoding::Kind as EncodingKind;
use orc_rust::proto::stream::Kind as StreamKind;
use orc_rust::proto::{ColumnEncoding, CompressionKind};

use super::orc_statistics::Statistics;
use super::orc_streams::{
    compress_stream, encode_booleans, encode_bytes, encode_integers, encode_zigzag, write_varint,
};
use super::row_groups::convert_library_error;
use super::times::decode_int96;

/// ORC's timestamp epoch, 2015-01-01, in seconds since the Unix epoch.
pub const ORC_EPOCH_SECONDS: i64 = 1_420_070_400;
/// Dictionary encoding is abandoned as soon as the distinct strings exceed half of `max(string count,
/// DICTIONARY_SAMPLE_LEN)`.
const DICTIONARY_SAMPLE_LEN: usize = 10_000;

/// Buffers one column's values for the current stripe. `is_present` has an entry for every value, and the other buffers
/// hold only the non-NULL values.
pub struct ColumnWriter {
    ty: Type,
    is_present: Vec<bool>,
    /// Integers, seconds, lengths or scales, zigzag-encoded if they are signed.
    integers: Vec<u64>,
    encoded_nanos: Vec<u64>,
    booleans: Vec<bool>,
    bytes: Vec<u8>,
    statistics: Statistics,
    children: Vec<ColumnWriter>,
}

pub struct EncodedColumn {
    pub ty: Type,
    pub encoding: ColumnEncoding,
    pub streams: Vec<(StreamKind, Vec<u8>)>,
    pub statistics: Statistics,
}

/// The types of the columns directly inside a column of type `ty`.
pub fn list_child_types(ty: Type) -> Vec<Type> {
    // A union's tags are one of its own streams.
    ty.iter_child_types().skip(ty.is_union().into()).collect()
}

impl ColumnWriter {
    pub fn new(ty: Type) -> Self {
        Self {
            ty,
            is_present: Vec::new(),
            integers: Vec::new(),
            encoded_nanos: Vec::new(),
            booleans: Vec::new(),
            bytes: Vec::new(),
            statistics: Statistics::default(),
            children: list_child_types(ty).into_iter().map(Self::new).collect(),
        }
    }

    pub fn append(&mut self, array: &dyn Array) -> Result<()> {
        let Some(validity) = array.nulls().filter(|nulls| nulls.null_count() > 0) else {
            self.is_present.resize(self.is_present.len() + array.len(), true);
            return self.append_values(array);
        };
        self.is_present.extend(validity);
        self.statistics.has_null = true;
        let mask = BooleanArray::new(validity.inner().clone(), None);
        self.append_values(&arrow_select::filter::filter(array, &mask).map_err(convert_library_error)?)
    }

    /// Appends the values of `array`, which must contain no NULL.
    fn append_values(&mut self, array: &dyn Array) -> Result<()> {
        self.statistics.value_count += array.len() as u64;
        match array.data_type() {
            DataType::Boolean => {
                self.booleans.extend(array.as_boolean().values());
                self.statistics.true_count += array.as_boolean().true_count() as u64;
            }
            DataType::Int8 => {
                let values = self.record_min_max::<Int8Type>(array, |value| Value::Int(value.into()));
                self.bytes.extend(values.iter().map(|&value| value as u8));
            }
            DataType::Int16 => self.append_integers::<Int16Type>(array, |value| Value::Int(value.into())),
            DataType::Int32 => self.append_integers::<Int32Type>(array, |value| Value::Int(value.into())),
            DataType::Int64 => self.append_integers::<Int64Type>(array, Value::Int),
            DataType::Date32 => self.append_integers::<Date32Type>(array, Value::Date),
            DataType::Float32 => {
                let values = self.record_min_max::<Float32Type>(array, |value| Value::Double(value.into()));
                self.bytes.extend(values.iter().flat_map(|value| value.to_le_bytes()));
            }
            DataType::Float64 => {
                let values = self.record_min_max::<Float64Type>(array, Value::Double);
                self.bytes.extend(values.iter().flat_map(|value| value.to_le_bytes()));
            }
            &DataType::Decimal128(_, scale) => {
                let to_value = |unscaled| Decimal::new(unscaled, scale as u8).map_or(Value::Null, Value::Decimal);
                for &unscaled in self.record_min_max::<Decimal128Type>(array, to_value) {
                    write_varint((unscaled << 1 ^ unscaled >> 127) as u128, &mut self.bytes);
                    self.integers.push(encode_zigzag(scale.into()));
                }
            }
            DataType::FixedSizeBinary(_) => {
                for bytes in array.as_fixed_size_binary().iter().flatten() {
                    self.append_timestamp(decode_int96(bytes.try_into().expect("INT96 has 12 bytes")))?;
                }
            }
            DataType::Utf8 => self.append_strings(array.as_string::<i32>().iter().flatten().map(str::as_bytes)),
            DataType::Binary => self.append_strings(array.as_binary::<i32>().iter().flatten()),
            DataType::List(_) => {
                let lists = array.as_list::<i32>();
                self.append_collections(lists.value_offsets(), &[lists.values()])?;
            }
            DataType::Map(..) => {
                let maps = array.as_map();
                self.append_collections(maps.value_offsets(), &[maps.keys(), maps.values()])?;
            }
            _ if self.ty.is_union() => self.append_unions(array.as_struct().columns())?,
            _ => {
                for (child, field) in self.children.iter_mut().zip(array.as_struct().columns()) {
                    child.append(field)?;
                }
            }
        }
        Ok(())
    }

    /// Adds the minimum and maximum of `array` to the statistics, and returns its values. NaN counts as the maximum.
    fn record_min_max<'a, T: ArrowPrimitiveType>(
        &mut self,
        array: &'a dyn Array,
        to_value: impl Fn(T::Native) -> Value<'static>,
    ) -> &'a [T::Native] {
        let values = &array.as_primitive::<T>().values()[..];
        if let Some(&first) = values.first() {
            let (mut min, mut max) = (first, first);
            for &value in values {
                let is_nan = value.partial_cmp(&value).is_none();
                min = if value < min { value } else { min };
                max = if value > max || is_nan { value } else { max };
            }
            self.statistics.update_min_max(&to_value(min), &to_value(max));
        }
        values
    }

    fn append_integers<T: ArrowPrimitiveType<Native: Into<i64>>>(
        &mut self,
        array: &dyn Array,
        to_value: impl Fn(T::Native) -> Value<'static>,
    ) {
        let values = self.record_min_max::<T>(array, to_value);
        self.integers.extend(values.iter().map(|&value| encode_zigzag(value.into())));
    }

    fn append_timestamp(&mut self, time: Timestamp) -> Result<()> {
        // Readers subtract one second from a negative time whose fraction is at least 1 ms, so add one second to
        // compensate.
        let is_adjusted = time.seconds < 0 && time.nanos >= 1_000_000;
        if is_adjusted && time.seconds == -1 {
            return Err(failure!("ORC cannot hold a timestamp within the last second of 1969; Parquet can"));
        }
        self.statistics.update_min_max(&Value::Timestamp(time), &Value::Timestamp(time));
        self.integers.push(encode_zigzag(time.seconds + i64::from(is_adjusted) - ORC_EPOCH_SECONDS));
        // Nanoseconds are stored without trailing decimal zeros if there are at least 2. The low three bits then hold
        // the number of removed zeros minus 1.
        let zero_count = (2..=8).rfind(|&count| time.nanos > 0 && time.nanos.is_multiple_of(10u32.pow(count)));
        self.encoded_nanos.push(zero_count.map_or(u64::from(time.nanos) << 3, |count| {
            u64::from(time.nanos / 10u32.pow(count)) << 3 | u64::from(count - 1)
        }));
        Ok(())
    }

    fn append_strings<'a>(&mut self, strings: impl Iterator<Item = &'a [u8]>) {
        let mut bounds: Option<(&[u8], &[u8])> = None;
        for string in strings {
            self.integers.push(string.len() as u64);
            self.bytes.extend_from_slice(string);
            self.statistics.byte_count += string.len() as u64;
            let (min, max) = bounds.get_or_insert((string, string));
            if compare_text(string, min).is_lt() {
                *min = string;
            } else if compare_text(string, max).is_gt() {
                *max = string;
            }
        }
        if let Some((min, max)) = bounds {
            self.statistics.update_min_max(&Value::Text(min.into()), &Value::Text(max.into()));
        }
    }

    fn append_collections(&mut self, offsets: &[i32], child_arrays: &[&dyn Array]) -> Result<()> {
        self.integers.extend(offsets.windows(2).map(|pair| (pair[1] - pair[0]) as u64));
        let (start, end) = (offsets[0] as usize, offsets[offsets.len() - 1] as usize);
        for (child, array) in self.children.iter_mut().zip(child_arrays) {
            child.append(&array.slice(start, end - start))?;
        }
        Ok(())
    }

    /// `columns` are the tags, and then the values of each member type.
    fn append_unions(&mut self, columns: &[ArrayRef]) -> Result<()> {
        let tags = columns[0].as_primitive::<Int8Type>();
        self.bytes.extend(tags.values().iter().map(|&tag| tag as u8));
        for (member_tag, (child, values)) in self.children.iter_mut().zip(&columns[1..]).enumerate() {
            let mask = BooleanArray::from_unary(tags, |tag| tag as usize == member_tag);
            let values = arrow_select::filter::filter(values, &mask).map_err(convert_library_error)?;
            // `orc_rust` decodes this value and a NULL union to the same array.
            if member_tag == 0 && values.null_count() > 0 {
                return Err(failure!("the union {{0:null}} would be read from ORC as NULL; a text table can store it"));
            }
            child.append(&values)?;
        }
        Ok(())
    }

    /// Encodes this column and then its descendants, and appends them to `columns`. This preorder is the order of ORC's
    /// column ids.
    pub fn finish_stripe(self, compression: CompressionKind, columns: &mut Vec<EncodedColumn>) -> Result<()> {
        let mut encoding = ColumnEncoding::default();
        encoding.set_kind(EncodingKind::DirectV2);
        let mut streams = match self.ty {
            Type::Boolean | Type::TinyInt | Type::Float | Type::Double | Type::Struct(_) | Type::Union(_) => {
                encoding.set_kind(EncodingKind::Direct);
                match self.ty {
                    Type::Boolean => vec![(StreamKind::Data, encode_booleans(&self.booleans))],
                    Type::TinyInt | Type::Union(_) => vec![(StreamKind::Data, encode_bytes(&self.bytes))],
                    Type::Struct(_) => Vec::new(),
                    _ => vec![(StreamKind::Data, self.bytes)],
                }
            }
            Type::SmallInt | Type::Int | Type::BigInt | Type::Date => {
                vec![(StreamKind::Data, encode_integers(&self.integers))]
            }
            Type::Decimal(_) => {
                vec![(StreamKind::Data, self.bytes), (StreamKind::Secondary, encode_integers(&self.integers))]
            }
            Type::Timestamp => {
                vec![
                    (StreamKind::Data, encode_integers(&self.integers)),
                    (StreamKind::Secondary, encode_integers(&self.encoded_nanos)),
                ]
            }
            Type::Array(_) | Type::Map(_) => vec![(StreamKind::Length, encode_integers(&self.integers))],
            ty if ty != Type::Binary
                && let Some(dictionary) = Dictionary::build(&self.bytes, &self.integers) =>
            {
                encoding.set_kind(EncodingKind::DictionaryV2);
                encoding.dictionary_size = Some(dictionary.lengths.len() as u32);
                vec![
                    (StreamKind::Data, encode_integers(&dictionary.indices)),
                    (StreamKind::Length, encode_integers(&dictionary.lengths)),
                    (StreamKind::DictionaryData, dictionary.bytes),
                ]
            }
            _ => vec![(StreamKind::Data, self.bytes), (StreamKind::Length, encode_integers(&self.integers))],
        };
        if self.statistics.has_null {
            streams.insert(0, (StreamKind::Present, encode_booleans(&self.is_present)));
        }
        for (_, bytes) in &mut streams {
            *bytes = compress_stream(std::mem::take(bytes), compression)?;
        }
        columns.push(EncodedColumn { ty: self.ty, encoding, streams, statistics: self.statistics });
        self.children.into_iter().try_for_each(|child| child.finish_stripe(compression, columns))
    }
}

/// Distinct strings in the order of their first occurrence.
#[derive(Default)]
struct Dictionary {
    bytes: Vec<u8>,
    lengths: Vec<u64>,
    /// The dictionary index of each value of the column.
    indices: Vec<u64>,
}

impl Dictionary {
    /// Builds a dictionary from the concatenated strings in `bytes`, whose lengths are `lengths`. Returns `None` if too
    /// many strings are distinct.
    fn build(mut bytes: &[u8], lengths: &[u64]) -> Option<Self> {
        let mut dictionary = Self::default();
        let mut string_indices = HashMap::default();
        for &len in lengths {
            let string = bytes.split_off(..len as usize)?;
            let index = *string_indices.entry(string).or_insert_with(|| {
                dictionary.bytes.extend_from_slice(string);
                dictionary.lengths.push(len);
                dictionary.lengths.len() as u64 - 1
            });
            dictionary.indices.push(index);
            if 2 * dictionary.lengths.len() > dictionary.indices.len().max(DICTIONARY_SAMPLE_LEN) {
                return None;
            }
        }
        (2 * dictionary.lengths.len() < lengths.len()).then_some(dictionary)
    }
}
