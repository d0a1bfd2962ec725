//! Converts Arrow types and arrays to hpipe's types and vectors.

use hpipe_core::value::format_uuid;
use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Decimal128Type, Float16Type, Float32Type, Float64Type, Int8Type, Int16Type, Int32Type, Int64Type,
    TimestampMicrosecondType, TimestampMillisecondType, TimestampNanosecondType, TimestampSecondType, UInt8Type,
    UInt16Type, UInt32Type, UInt64Type,
};
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType, UnionArray};
use arrow_schema::{DataType, FieldRef, TimeUnit, UnionFields};
use bumpalo::Bump;
use hpipe_core::error::Result;
use hpipe_core::failure;
use hpipe_core::row::BadValue;

use hpipe_core::value::{
    Decimal, Decimal64, Element, ItemRange, MAX_PRECISION, Timestamp, Type, Value, Vector, VectorData, ZoneRules,
    find_parent_row, gather_slice, is_consecutive,
};

use super::times::{Calendar, decode_int96};

/// Converts an Arrow type to an hpipe type. `override_leaf` is called for each leaf type in preorder, and a type that
/// it returns takes precedence. Types that Hive lacks become strings.
pub fn convert_arrow_type(data_type: &DataType, override_leaf: &mut impl FnMut() -> Option<Type>) -> Type {
    match data_type {
        DataType::List(element) => Type::new_array(convert_arrow_type(element.data_type(), override_leaf)),
        DataType::Map(entry, _)
            if let DataType::Struct(pair) = entry.data_type()
                && let [key, value] = &pair[..] =>
        {
            Type::new_map(
                convert_arrow_type(key.data_type(), override_leaf),
                convert_arrow_type(value.data_type(), override_leaf),
            )
        }
        DataType::Struct(fields) => Type::new_struct(
            fields.iter().map(|field| (field.name().clone(), convert_arrow_type(field.data_type(), override_leaf))),
        ),
        DataType::Union(branches, _) => Type::Union(
            Vec::from_iter(
                iter_union_members(branches).map(|(_, member)| convert_arrow_type(member.data_type(), override_leaf)),
            )
            .leak(),
        ),
        _ => override_leaf().unwrap_or(match *data_type {
            DataType::Boolean => Type::Boolean,
            DataType::Int8 => Type::TinyInt,
            DataType::Int16 | DataType::UInt8 => Type::SmallInt,
            DataType::Int32 | DataType::UInt16 => Type::Int,
            DataType::Int64 | DataType::UInt32 => Type::BigInt,
            DataType::UInt64 => Type::Decimal(Some((20, 0))),
            DataType::Float16 | DataType::Float32 => Type::Float,
            DataType::Float64 => Type::Double,
            DataType::Decimal128(precision @ 1..=MAX_PRECISION, scale @ 0..) if scale as u8 <= precision => {
                Type::Decimal(Some((precision, scale as u8)))
            }
            DataType::Date32 => Type::Date,
            DataType::Timestamp(..) => Type::Timestamp,
            DataType::Binary | DataType::FixedSizeBinary(_) => Type::Binary,
            _ => Type::String,
        }),
    }
}

/// As in Hive, the null branch of an Avro union is not a member, and has no tag.
fn iter_union_members(branches: &UnionFields) -> impl Iterator<Item = (i8, &FieldRef)> {
    branches.iter().filter(|(_, branch)| !branch.data_type().is_null())
}

/// Converts the values of one file's Arrow arrays, according to its writer's calendar and time zone.
pub struct ValueReader {
    pub calendar: Calendar,
    /// The zone from which Hive converted INT96 timestamps to UTC.
    pub int96_zone: Option<ZoneRules>,
    /// The zone from which Hive converted Avro timestamps to UTC.
    pub instant_zone: Option<ZoneRules>,
}

#[inline(always)]
fn gather_values<'a, A: ArrowPrimitiveType, T: Element<'a>>(
    array: &dyn Array,
    rows: &[u32],
    convert: impl Fn(A::Native) -> T,
) -> Vec<T> {
    let values = &array.as_primitive::<A>().values()[..];
    match *rows {
        [first, .., last] if is_consecutive(rows) => {
            values[first as usize..=last as usize].iter().map(|&value| convert(value)).collect()
        }
        _ => rows.iter().map(|&row| convert(values[row as usize])).collect(),
    }
}

/// Returns decimals of `scale`. They are `Decimal64` if all of `unscaled` fit.
pub fn build_decimals<'a>(unscaled: Vec<i128>, scale: u8, nulls: Vec<bool>) -> Result<Vector<'a>, BadValue> {
    if unscaled.iter().all(|&number| i64::try_from(number).is_ok()) {
        return Ok(Vector::new(
            unscaled.iter().map(|&number| Decimal64 { unscaled: number as i64, scale }).collect(),
            nulls,
        ));
    }
    let to_value = |(index, number)| match Decimal::new(number, scale) {
        _ if nulls.get(index) == Some(&true) => Ok(Value::Null),
        Some(decimal) => Ok(Value::Decimal(decimal)),
        None => Err(BadValue(index, failure!("the value has more than 38 digits"))),
    };
    Ok(Vector::new(unscaled.into_iter().enumerate().map(to_value).collect::<Result<_, _>>()?, nulls))
}

fn get_item_range(offsets: &[i32], row: u32) -> Range<u32> {
    offsets[row as usize] as u32..offsets[row as usize + 1] as u32
}

impl ValueReader {
    /// Converts the `rows` of `array` to a vector. Common types have specialized loops, and other types use
    /// `read_value`.
    pub fn read_vector<'a>(
        &self,
        array: &'a dyn Array,
        ty: Type,
        rows: &[u32],
        arena: &'a Bump,
    ) -> Result<Vector<'a>, BadValue> {
        let null_buffer = array.nulls().filter(|nulls| nulls.null_count() > 0);
        let gather_nulls =
            || null_buffer.map_or_default(|nulls| rows.iter().map(|&row| nulls.is_null(row as usize)).collect());
        Ok(match (array.data_type(), ty) {
            (DataType::Int32, _) => {
                Vector::new(gather_values::<Int32Type, i64>(array, rows, i64::from), gather_nulls())
            }
            (DataType::Int64, Type::BigInt) => {
                Vector::new(gather_values::<Int64Type, i64>(array, rows, |number| number), gather_nulls())
            }
            (DataType::Float64, _) => {
                Vector::new(gather_values::<Float64Type, f64>(array, rows, |number| number), gather_nulls())
            }
            (DataType::Decimal128(..), Type::Decimal(Some((..=18, scale)))) => Vector::new(
                gather_values::<Decimal128Type, _>(array, rows, |unscaled| Decimal64 {
                    unscaled: unscaled as i64,
                    scale,
                }),
                gather_nulls(),
            ),
            (DataType::Decimal128(_, scale), Type::Decimal(_)) => {
                let unscaled = array.as_primitive::<Decimal128Type>().values();
                build_decimals(gather_slice(unscaled, rows), *scale as u8, gather_nulls())?
            }
            (DataType::Boolean, _) => {
                let booleans = array.as_boolean().values();
                Vector::new(rows.iter().map(|&row| booleans.value(row as usize)).collect(), gather_nulls())
            }
            (DataType::Int8, _) => Vector::new(gather_values::<Int8Type, i64>(array, rows, i64::from), gather_nulls()),
            (DataType::Int16, _) => {
                Vector::new(gather_values::<Int16Type, i64>(array, rows, i64::from), gather_nulls())
            }
            (DataType::Float32, _) => {
                Vector::new(gather_values::<Float32Type, _>(array, rows, Value::Float), gather_nulls())
            }
            _ if let Some((data, zone)) = self.gather_times(array, ty, rows) => {
                self.calendar.convert_times(Vector { data, nulls: gather_nulls() }, zone)?
            }
            (DataType::BinaryView, _) if let Some(texts) = array.as_binary_view_opt() => {
                Vector::new(rows.iter().map(|&row| texts.value(row as usize)).collect(), gather_nulls())
            }
            (DataType::Utf8, _) if let Some(texts) = array.as_string_opt::<i32>() => {
                Vector::new(rows.iter().map(|&row| texts.value(row as usize).as_bytes()).collect(), gather_nulls())
            }
            (DataType::List(_), Type::Array(_)) if let Some(lists) = array.as_list_opt::<i32>() => {
                let children = std::slice::from_ref(lists.values());
                self.read_nested(array, (ty, children), |row| get_item_range(lists.value_offsets(), row), rows, arena)?
            }
            (DataType::Map(..), Type::Map(_)) if let Some(maps) = array.as_map_opt() => {
                let children = maps.entries().columns();
                self.read_nested(array, (ty, children), |row| get_item_range(maps.value_offsets(), row), rows, arena)?
            }
            (DataType::Struct(_), Type::Struct(_)) if let Some(structs) = array.as_struct_opt() => {
                self.read_nested(array, (ty, structs.columns()), |row| row..row + 1, rows, arena)?
            }
            (DataType::Union(..), Type::Union(_)) => self.read_unions(array.as_union(), ty, rows, arena)?,
            _ => {
                let mut values = Vector::with_len(ty, rows.len());
                for (index, &row) in rows.iter().enumerate() {
                    values.set(
                        index,
                        self.read_value(array, row as usize, ty).map_err(|error| BadValue(index, error))?,
                        arena,
                    );
                }
                values
            }
        })
    }

    /// Reads the `rows` of `array`, which has the nested type `ty`. `get_items` returns a row's indices in `children`.
    fn read_nested<'a>(
        &self,
        array: &dyn Array,
        (ty, children): (Type, &'a [ArrayRef]),
        get_items: impl Fn(u32) -> Range<u32>,
        rows: &[u32],
        arena: &'a Bump,
    ) -> Result<Vector<'a>, BadValue> {
        let nulls =
            array.nulls().map_or_default(|nulls| Vec::from_iter(rows.iter().map(|&row| nulls.is_null(row as usize))));
        let mut items = Vec::new();
        let append_row = |(index, &row): (usize, &u32)| {
            let start = items.len();
            if nulls.get(index) != Some(&true) {
                items.extend(get_items(row));
            }
            ItemRange::new(start..items.len())
        };
        let ranges = Vec::from_iter(rows.iter().enumerate().map(append_row));
        let children =
            children.iter().zip(ty.iter_child_types()).map(|(child, ty)| self.read_vector(child, ty, &items, arena));
        let children = children
            .collect::<Result<_, _>>()
            .map_err(|BadValue(item, error)| BadValue(find_parent_row(&ranges, item), error))?;
        Ok(Vector::new_nested(ty, ranges, children, nulls))
    }

    fn read_unions<'a>(
        &self,
        unions: &'a UnionArray,
        ty: Type,
        rows: &[u32],
        arena: &'a Bump,
    ) -> Result<Vector<'a>, BadValue> {
        let (mut tags, mut nulls) = (vec![0; rows.len()], vec![true; rows.len()]);
        let mut members = Vec::new();
        for (tag, ((type_id, _), member_type)) in
            (0..).zip(iter_union_members(unions.fields()).zip(ty.iter_child_types().skip(1)))
        {
            let indices =
                Vec::from_iter((0..rows.len()).filter(|&index| unions.type_id(rows[index] as usize) == type_id));
            let offsets = Vec::from_iter(indices.iter().map(|&index| unions.value_offset(rows[index] as usize) as u32));
            let values = self
                .read_vector(unions.child(type_id), member_type, &offsets, arena)
                .map_err(|BadValue(index, error)| BadValue(indices[index], error))?;
            let mut value_indices = vec![None; rows.len()];
            for (value_index, &index) in indices.iter().enumerate() {
                // `orc_rust` decodes a NULL union as a NULL of the first member type.
                (tags[index], nulls[index]) = (tag, tag == 0 && values.is_null(value_index));
                value_indices[index] = Some(value_index);
            }
            members.push(values.gather_optional(value_indices.into_iter()));
        }
        members.insert(0, Vector::new::<i64>(tags, Vec::new()));
        Ok(Vector { nulls, ..Vector::from_fields(ty, members, rows.len()) })
    }

    /// If `array` has dates or timestamps, returns its `rows` as they are stored, and the zone that they were converted from.
    fn gather_times(
        &self,
        array: &dyn Array,
        ty: Type,
        rows: &[u32],
    ) -> Option<(VectorData<'static>, Option<&ZoneRules>)> {
        let times = match (array.data_type(), ty) {
            (DataType::Date32, _) => {
                return Some((VectorData::Date(gather_values::<Date32Type, _>(array, rows, |days| days)), None));
            }
            // In ORC, Spark stores TIMESTAMP_NTZ as a 64-bit count of microseconds.
            (DataType::Int64, Type::Timestamp) => {
                gather_values::<Int64Type, _>(array, rows, Timestamp::from_ticks::<1_000_000>)
            }
            (DataType::Decimal128(..), Type::Timestamp) => {
                gather_values::<Decimal128Type, _>(array, rows, Timestamp::from_nanos)
            }
            (DataType::Timestamp(TimeUnit::Second, _), _) => {
                gather_values::<TimestampSecondType, _>(array, rows, Timestamp::from_ticks::<1>)
            }
            (DataType::Timestamp(TimeUnit::Millisecond, _), _) => {
                gather_values::<TimestampMillisecondType, _>(array, rows, Timestamp::from_ticks::<1000>)
            }
            (DataType::Timestamp(TimeUnit::Microsecond, _), _) => {
                gather_values::<TimestampMicrosecondType, _>(array, rows, Timestamp::from_ticks::<1_000_000>)
            }
            (DataType::Timestamp(TimeUnit::Nanosecond, _), _) => {
                gather_values::<TimestampNanosecondType, _>(array, rows, Timestamp::from_ticks::<1_000_000_000>)
            }
            (DataType::FixedSizeBinary(_), Type::Timestamp) => {
                let values = array.as_fixed_size_binary().value_data().as_chunks().0;
                rows.iter().map(|&row| decode_int96(values[row as usize])).collect()
            }
            _ => return None,
        };
        let zone = match array.data_type() {
            DataType::Timestamp(_, Some(_)) => self.instant_zone.as_ref(),
            DataType::FixedSizeBinary(_) => self.int96_zone.as_ref(),
            _ => None,
        };
        Some((VectorData::Timestamp(times), zone))
    }

    pub fn read_value<'a>(&self, array: &'a dyn Array, index: usize, ty: Type) -> Result<Value<'a>> {
        fn get_native<A: ArrowPrimitiveType>(array: &dyn Array, index: usize) -> A::Native {
            array.as_primitive::<A>().value(index)
        }

        let to_decimal = |unscaled: i128, scale: i8| {
            Decimal::new(unscaled, scale as u8)
                .map(Value::Decimal)
                .ok_or_else(|| failure!("the value has more than 38 digits"))
        };
        Ok(match array.data_type() {
            _ if array.is_null(index) => Value::Null,
            DataType::Null => Value::Null,
            _ if let Some((data, zone)) = self.gather_times(array, ty, &[index as u32]) => {
                let times = self.calendar.convert_times(Vector { data, nulls: Vec::new() }, zone);
                times.map_err(|BadValue(_, error)| error)?.get(0)
            }
            DataType::Boolean => Value::Boolean(array.as_boolean().value(index)),
            DataType::Int8 => Value::Int(get_native::<Int8Type>(array, index).into()),
            DataType::Int16 => Value::Int(get_native::<Int16Type>(array, index).into()),
            DataType::Int32 => Value::Int(get_native::<Int32Type>(array, index).into()),
            DataType::Int64 => Value::Int(get_native::<Int64Type>(array, index)),
            DataType::UInt8 => Value::Int(get_native::<UInt8Type>(array, index).into()),
            DataType::UInt16 => Value::Int(get_native::<UInt16Type>(array, index).into()),
            DataType::UInt32 => Value::Int(get_native::<UInt32Type>(array, index).into()),
            DataType::UInt64 => to_decimal(get_native::<UInt64Type>(array, index).into(), 0)?,
            DataType::Float16 => Value::Float(get_native::<Float16Type>(array, index).into()),
            DataType::Float32 => Value::Float(get_native::<Float32Type>(array, index)),
            DataType::Float64 => Value::Double(get_native::<Float64Type>(array, index)),
            DataType::Decimal128(_, scale) if ty.is_number() => {
                to_decimal(get_native::<Decimal128Type>(array, index), *scale)?
            }
            DataType::Dictionary(..) if let Some(symbols) = array.as_dictionary_opt::<Int32Type>() => {
                self.read_value(symbols.values(), symbols.keys().value(index) as usize, ty)?
            }
            DataType::BinaryView => Value::Text(array.as_binary_view().value(index).into()),
            DataType::Binary => Value::Text(array.as_binary::<i32>().value(index).into()),
            DataType::Utf8 => Value::Text(array.as_string::<i32>().value(index).as_bytes().into()),
            DataType::FixedSizeBinary(_) => match (array.as_fixed_size_binary().value(index), ty) {
                (bytes, Type::String) if let Ok(uuid) = bytes.try_into() => {
                    Value::Text(format_uuid(u128::from_be_bytes(uuid)).into_bytes().into())
                }
                (bytes, _) => Value::Text(bytes.into()),
            },
            _ => {
                let text =
                    arrow_cast::display::array_value_to_string(array, index).map_err(|error| failure!("{error}"))?;
                Value::Text(text.into_bytes().into())
            }
        })
    }
}
