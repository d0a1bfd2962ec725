//! Converts hpipe's types and vectors to Arrow types and arrays.

use std::sync::Arc;

use arrow_array::builder::FixedSizeBinaryBuilder;
use arrow_array::cast::AsArray;
use arrow_array::types::{
    ArrowPrimitiveType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int8Type, Int16Type, Int32Type, Int64Type,
};
use arrow_array::{
    ArrayRef, BinaryArray, BooleanArray, FixedSizeBinaryArray, Int32DictionaryArray, ListArray, MapArray, NullArray,
    PrimitiveArray, StringArray, StructArray, UnionArray, make_array,
};
use arrow_avro::schema::AVRO_ENUM_SYMBOLS_METADATA_KEY;
use arrow_buffer::{NullBuffer, OffsetBuffer};
use arrow_schema::{DataType, Field, FieldRef, TimeUnit, UnionFields};
use bumpalo::Bump;
use hpipe_core::error::{Result, quote_value};
use hpipe_core::failure;
use hpipe_core::row::BadValue;
use hpipe_core::runtime::buffer::copy_unpadded;
use hpipe_core::value::{
    Decimal64, Element, MAX_PRECISION, SessionZone, Timestamp, Type, Value, Vector, VectorData, find_parent_row,
};

use super::times::{INT96_LEN, JULIAN_DAY_OF_1970};

/// The precision and scale of a decimal that declares none, as in Spark.
pub const DEFAULT_PRECISION_AND_SCALE: (u8, u8) = (MAX_PRECISION, 18);

/// Builds a nullable Arrow field of type `ty`. `timestamp_type` is the Arrow type in which the file format stores
/// timestamps.
pub fn build_arrow_field(name: &str, ty: Type, timestamp_type: &DataType) -> FieldRef {
    let data_type = match ty {
        Type::Boolean => DataType::Boolean,
        Type::TinyInt => DataType::Int8,
        Type::SmallInt => DataType::Int16,
        Type::Int => DataType::Int32,
        Type::BigInt => DataType::Int64,
        Type::Float => DataType::Float32,
        Type::Double => DataType::Float64,
        Type::Decimal(precision_and_scale) => {
            let (precision, scale) = precision_and_scale.unwrap_or(DEFAULT_PRECISION_AND_SCALE);
            DataType::Decimal128(precision, scale as i8)
        }
        Type::Date => DataType::Date32,
        Type::Timestamp => timestamp_type.clone(),
        Type::String | Type::Varchar(_) | Type::Char(_) | Type::YearMonthInterval | Type::DayTimeInterval => {
            DataType::Utf8
        }
        Type::Binary => DataType::Binary,
        Type::Array(&element) => DataType::List(build_arrow_field("element", element, timestamp_type)),
        Type::Map(&[key, value]) => {
            let key = Field::clone(&build_arrow_field("key", key, timestamp_type)).with_nullable(false);
            let entry_type =
                DataType::Struct([Arc::new(key), build_arrow_field("value", value, timestamp_type)].into());
            DataType::Map(Arc::new(Field::new("key_value", entry_type, false)), false)
        }
        // Arrow's own unions have no null mask, which ORC's have.
        Type::Union(_) => DataType::Struct(
            ty.iter_child_types()
                .enumerate()
                .map(|(index, ty)| build_arrow_field(&index.to_string(), ty, timestamp_type))
                .collect(),
        ),
        Type::Struct(fields) => {
            DataType::Struct(fields.iter().map(|&(name, ty)| build_arrow_field(name, ty, timestamp_type)).collect())
        }
    };
    Arc::new(Field::new(name, data_type, true))
}

type ArrayResult = Result<ArrayRef, BadValue>;

#[derive(Clone, Copy)]
pub struct ArrayContext<'a> {
    pub arena: &'a Bump,
    /// If set, timestamps are converted from this zone to UTC, except in a field of local timestamps.
    pub zone: Option<&'a SessionZone>,
}

fn convert_to_utc<'a>(values: &Vector<'a>, zone: &SessionZone, arena: &'a Bump) -> Result<Vector<'a>, BadValue> {
    let mut instants = values.clone();
    for (index, &time) in values.elements::<Timestamp>().iter().enumerate().filter(|(index, _)| !values.is_null(*index))
    {
        let instant = zone.rules.to_utc(time);
        if zone.rules.to_local(instant) != time {
            let text = quote_value(&values.get(index).into_text().unwrap_or_default());
            return Err(BadValue(
                index,
                failure!("{text} does not exist in the time zone {}, and the file stores instants", zone.name),
            ));
        }
        instants.set(index, Value::Timestamp(instant), arena);
    }
    Ok(instants)
}

/// Builds an array of `field`'s type from `values` of type `ty`. Nested values must be a `NestedVector`.
pub fn build_array(values: &Vector, ty: Type, field: &Field, context: ArrayContext) -> ArrayResult {
    let data_type = field.data_type();
    if let Some(zone) =
        context.zone.filter(|_| ty == Type::Timestamp && !matches!(data_type, DataType::Timestamp(_, None)))
    {
        return build_array(
            &convert_to_utc(values, zone, context.arena)?,
            ty,
            field,
            ArrayContext { zone: None, ..context },
        );
    }
    let create_error = |index: usize, reason: &str| {
        BadValue(index, failure!("{} {reason}", quote_value(&values.get(index).into_text().unwrap_or_default())))
    };
    let out_of_range_error = |index| create_error(index, &format!("is out of range for {}", ty.format_with_article()));
    match *data_type {
        DataType::Boolean => {
            Ok(Arc::new(BooleanArray::new(values.elements::<bool>()[..].into(), build_validity(values))))
        }
        DataType::Int8 => build_primitive_array::<Int8Type, i64>(
            values,
            data_type,
            |&number| number.try_into().ok(),
            out_of_range_error,
        ),
        DataType::Int16 => build_primitive_array::<Int16Type, i64>(
            values,
            data_type,
            |&number| number.try_into().ok(),
            out_of_range_error,
        ),
        DataType::Int32 => build_primitive_array::<Int32Type, i64>(
            values,
            data_type,
            |&number| number.try_into().ok(),
            out_of_range_error,
        ),
        DataType::Int64 => {
            build_primitive_array::<Int64Type, i64>(values, data_type, |&number| Some(number), out_of_range_error)
        }
        DataType::Float32 => build_primitive_array::<Float32Type, f64>(
            values,
            data_type,
            |&number| Some(number as f32),
            out_of_range_error,
        ),
        DataType::Float64 => {
            build_primitive_array::<Float64Type, f64>(values, data_type, |&number| Some(number), out_of_range_error)
        }
        DataType::Date32 => {
            build_primitive_array::<Date32Type, i32>(values, data_type, |&days| Some(days), out_of_range_error)
        }
        DataType::Decimal128(precision, scale)
            if matches!(values.data, VectorData::Decimal64(_))
                && values.has_type(Type::Decimal(Some((precision, scale as u8)))) =>
        {
            build_primitive_array::<Decimal128Type, Decimal64>(
                values,
                data_type,
                |number| Some(number.unscaled.into()),
                out_of_range_error,
            )
        }
        DataType::Decimal128(precision, scale) => {
            let to_unscaled = |value: &Value| {
                let number = value.as_decimal()?;
                let scaled = number.with_scale(scale as u8)?;
                (scaled.fits_precision(precision) && scaled.compare(number).is_eq()).then_some(scaled.unscaled())
            };
            let reason =
                format!("does not fit decimal({precision},{scale}); cast it to a decimal that holds it, or to double");
            build_primitive_array::<Decimal128Type, Value>(values, data_type, to_unscaled, |index| {
                create_error(index, &reason)
            })
        }
        DataType::Timestamp(unit, _) => {
            let (unit_nanos, unit_name) = match unit {
                TimeUnit::Second => (1_000_000_000, "seconds"),
                TimeUnit::Millisecond => (1_000_000, "milliseconds"),
                TimeUnit::Microsecond => (1_000, "microseconds"),
                TimeUnit::Nanosecond => (1, "nanoseconds"),
            };
            let to_count = |time: &Timestamp| {
                i64::try_from(time.to_nanos() / unit_nanos).ok().filter(|_| time.to_nanos() % unit_nanos == 0)
            };
            let reason = format!("cannot be stored as a count of {unit_name}; round it, or cast it to a string");
            let counts = build_primitive_array::<Int64Type, Timestamp>(values, &DataType::Int64, to_count, |index| {
                create_error(index, &reason)
            })?;
            Ok(make_array(
                counts.to_data().into_builder().data_type(data_type.clone()).build().expect("a timestamp has 64 bits"),
            ))
        }
        DataType::Dictionary(..) => {
            let symbols = field.metadata().get(AVRO_ENUM_SYMBOLS_METADATA_KEY);
            let symbols: Vec<String> = symbols.and_then(|list| serde_json::from_str(list).ok()).unwrap_or_default();
            let find_index =
                |text: &&[u8]| symbols.iter().position(|symbol| symbol.as_bytes() == *text).map(|index| index as i32);
            let indices = build_primitive_array::<Int32Type, &[u8]>(values, &DataType::Int32, find_index, |index| {
                create_error(index, "is not a symbol of the Avro enum")
            })?;
            Ok(Arc::new(Int32DictionaryArray::new(
                indices.as_primitive().clone(),
                Arc::new(StringArray::from(symbols)),
            )))
        }
        DataType::Null => match (0..values.len()).find(|&index| !values.is_null(index)) {
            Some(index) => Err(create_error(index, "cannot be stored in an Avro field of type null")),
            None => Ok(Arc::new(NullArray::new(values.len()))),
        },
        DataType::Union(ref branches, _) => build_avro_union(values, ty, branches, context),
        DataType::FixedSizeBinary(len) if ty != Type::Timestamp => {
            let mut builder = FixedSizeBinaryBuilder::new(len);
            for (index, bytes) in values.elements::<&[u8]>().iter().enumerate() {
                if values.is_null(index) {
                    builder.append_null();
                } else {
                    builder
                        .append_value(bytes)
                        .map_err(|_| create_error(index, &format!("does not have {len} bytes")))?;
                }
            }
            Ok(Arc::new(builder.finish()))
        }
        DataType::FixedSizeBinary(_) => {
            let mut bytes = Vec::with_capacity(values.len() * INT96_LEN as usize);
            for time in &*values.elements::<Timestamp>() {
                bytes.extend((time.second_of_day() * 1_000_000_000 + i64::from(time.nanos)).to_le_bytes());
                bytes.extend((time.epoch_days() + JULIAN_DAY_OF_1970).to_le_bytes());
            }
            Ok(Arc::new(FixedSizeBinaryArray::new(INT96_LEN, bytes.into(), build_validity(values))))
        }
        DataType::Utf8 | DataType::Binary => {
            let texts = values.elements::<&[u8]>();
            let get_len = |index: usize| if values.is_null(index) { 0 } else { texts[index].len() };
            let offsets = OffsetBuffer::<i32>::from_lengths((0..texts.len()).map(get_len));
            let mut bytes = vec![0; offsets[texts.len()] as usize];
            for (index, (text, &start)) in texts.iter().zip(&offsets[..]).enumerate() {
                copy_unpadded(&mut bytes[start as usize..], &text[..get_len(index)]);
            }
            let array = BinaryArray::new(offsets, bytes.into(), build_validity(values));
            if *data_type == DataType::Binary {
                return Ok(Arc::new(array));
            }
            StringArray::try_from_binary(array).map(|array| Arc::new(array) as ArrayRef).map_err(|_| {
                let index = texts.iter().position(|text| std::str::from_utf8(text).is_err()).unwrap_or(0);
                create_error(
                    index,
                    "is not UTF-8, as a string column requires; add --encoding, or give the column the type binary",
                )
            })
        }
        _ => build_nested_array(values, ty, data_type, context),
    }
}

fn build_validity(values: &Vector) -> Option<NullBuffer> {
    (!values.nulls.is_empty()).then(|| values.nulls.iter().map(|is_null| !is_null).collect())
}

#[inline(always)]
fn build_primitive_array<'a, A: ArrowPrimitiveType, T: Element<'a>>(
    values: &Vector<'a>,
    data_type: &DataType,
    convert: impl Fn(&T) -> Option<A::Native>,
    create_error: impl Fn(usize) -> BadValue,
) -> ArrayResult {
    let elements = values.elements::<T>();
    let mut first_invalid_index = None;
    let to_native = |(index, element)| {
        convert(element).unwrap_or_else(|| {
            first_invalid_index = first_invalid_index.or((!values.is_null(index)).then_some(index));
            A::Native::default()
        })
    };
    let array = PrimitiveArray::<A>::new(elements.iter().enumerate().map(to_native).collect(), build_validity(values));
    match first_invalid_index {
        Some(index) => Err(create_error(index)),
        None => Ok(Arc::new(array.with_data_type(data_type.clone()))),
    }
}

/// Fails if `array` has a NULL that `field` does not allow, at an index for which `is_present` is true.
pub fn validate_nulls(array: ArrayRef, field: &Field, is_present: impl Fn(usize) -> bool) -> ArrayResult {
    let may_be_invalid = !field.is_nullable() && array.null_count() > 0;
    match (0..if may_be_invalid { array.len() } else { 0 }).find(|&index| array.is_null(index) && is_present(index)) {
        Some(index) => Err(BadValue(index, failure!("the Avro schema does not allow NULL in {}", field.name()))),
        None => Ok(array),
    }
}

/// Builds a dense union. Its `branches` are the members of `ty`, and possibly one for NULL.
fn build_avro_union(values: &Vector, ty: Type, branches: &UnionFields, context: ArrayContext) -> ArrayResult {
    let (mut type_ids, mut offsets) = (vec![-1; values.len()], vec![0; values.len()]);
    let mut members = ty.iter_child_types().enumerate().skip(1);
    let mut children = Vec::new();
    for (type_id, branch) in branches.iter() {
        let member = if branch.data_type().is_null() { None } else { members.next() };
        let tag = member.map(|(child_index, _)| child_index - 1);
        let rows = Vec::from_iter((0..values.len() as u32).filter(|&row| values.get_union_tag(row as usize) == tag));
        for (offset, &row) in (0..).zip(&rows) {
            (type_ids[row as usize], offsets[row as usize]) = (type_id, offset);
        }
        let Some((child_index, member_type)) = member else {
            children.push(Arc::new(NullArray::new(rows.len())) as ArrayRef);
            continue;
        };
        let array = build_array(&values.gather(&rows).get_field(child_index), member_type, branch, context)
            .and_then(|array| validate_nulls(array, branch, |_| true));
        children.push(array.map_err(|BadValue(index, error)| BadValue(rows[index] as usize, error))?);
    }
    if let Some(row) = type_ids.iter().position(|&type_id| type_id < 0) {
        return Err(BadValue(row, failure!("the Avro union does not allow NULL")));
    }
    let array = UnionArray::try_new(branches.clone(), type_ids.into(), Some(offsets.into()), children);
    Ok(Arc::new(array.expect("each row has a branch and an offset in it")))
}

fn build_nested_array(values: &Vector, ty: Type, data_type: &DataType, context: ArrayContext) -> ArrayResult {
    let validity = build_validity(values);
    if let DataType::Struct(fields) = data_type {
        let build_field = |(index, (field, ty)): (usize, (&FieldRef, Type))| {
            let array = build_array(&values.get_field(index), ty, field, context)?;
            validate_nulls(array, field, |row| !values.is_null(row))
        };
        let arrays = fields.iter().zip(ty.iter_child_types()).enumerate().map(build_field).collect::<Result<_, _>>()?;
        return Ok(Arc::new(StructArray::new(fields.clone(), arrays, validity)));
    }
    let (items, ranges) = values.list_items();
    let offsets = OffsetBuffer::from_lengths(ranges.iter().map(|range| range.indices().len()));
    let build_child = |index: usize, ty: Type, field: &Field| {
        let child = values.as_nested().children[index].gather(&items);
        let is_map_key = index == 0 && matches!(data_type, DataType::Map(..));
        let array = match child.nulls.iter().position(|&is_null| is_null && is_map_key) {
            Some(item) => Err(BadValue(item, failure!("a map's key cannot be NULL"))),
            None => build_array(&child, ty, field, context).and_then(|array| validate_nulls(array, field, |_| true)),
        };
        array.map_err(|BadValue(item, error)| BadValue(find_parent_row(&ranges, item), error))
    };
    match (ty, data_type) {
        (Type::Array(&element), DataType::List(field)) => {
            Ok(Arc::new(ListArray::new(field.clone(), offsets, build_child(0, element, field)?, validity)))
        }
        (Type::Map(&[key, value]), DataType::Map(entry, _)) if let DataType::Struct(fields) = entry.data_type() => {
            let children = vec![build_child(0, key, &fields[0])?, build_child(1, value, &fields[1])?];
            let entries = StructArray::new(fields.clone(), children, None);
            Ok(Arc::new(MapArray::new(entry.clone(), offsets, entries, validity, false)))
        }
        _ => Err(BadValue(0, failure!("{} cannot be stored as {data_type}", ty.format_with_article()))),
    }
}
