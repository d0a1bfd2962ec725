//! Converts between Avro schemas and columns.

use std::collections::BTreeMap;

use arrow_avro::reader::ReaderBuilder;
use arrow_schema::Fields;
use hpipe_core::error::Result;
use hpipe_core::row::{Column, Schema};
use hpipe_core::value::Type;
use hpipe_core::{failure, usage};
use serde_json::{Value, json};

use super::arrays::DEFAULT_PRECISION_AND_SCALE;
use super::avro_container::{Header, SCHEMA_KEY};
use super::row_groups::convert_library_error;
use super::values::convert_arrow_type;

/// The logical types that have a counterpart among the column types. As in Hive, any other is read as its base type.
const LOGICAL_TYPES: [&str; 8] = [
    "decimal",
    "date",
    "timestamp-millis",
    "timestamp-micros",
    "timestamp-nanos",
    "local-timestamp-millis",
    "local-timestamp-micros",
    "local-timestamp-nanos",
];

/// The schema of a record, with only the `LOGICAL_TYPES`.
#[derive(Clone, PartialEq)]
pub struct RecordSchema(Value);

impl RecordSchema {
    pub fn parse(text: &str) -> Result<Self> {
        let mut schema: Value =
            serde_json::from_str(text).map_err(|error| failure!("the Avro schema is not JSON: {error}"))?;
        if schema["type"] != "record" {
            return Err(failure!("an Avro schema that is not a record is not supported"));
        }
        remove_other_logical_types(&mut schema);
        Ok(Self(schema))
    }

    pub fn to_json(&self) -> String {
        self.0.to_string()
    }

    /// Returns the header of an uncompressed file with this schema.
    pub fn build_header(&self) -> Header {
        Header { metadata: BTreeMap::from([(SCHEMA_KEY.into(), self.to_json())]), codec: None, sync_marker: [0; _] }
    }

    pub fn to_arrow_fields(&self) -> Result<Fields> {
        let header = self.build_header().to_bytes();
        Ok(ReaderBuilder::new().build(&header[..]).map_err(convert_library_error)?.schema().fields().clone())
    }

    pub fn to_columns(&self) -> Result<Vec<Column>> {
        let fields = self.to_arrow_fields()?;
        let convert_type = |data_type| Some(convert_arrow_type(data_type, &mut || None));
        Ok(fields.iter().map(|field| Column::named(field.name(), convert_type(field.data_type()))).collect())
    }

    /// Returns this schema as one with which to read files of `writer_schema`. Returns `None` if matching the columns
    /// by name gives the same values, because no field has an alias or a default other than null.
    pub fn find_reader_schema(&self, writer_schema: &Self) -> Option<Self> {
        let mut reader_schema = self.clone();
        copy_record_names(&writer_schema.0, &mut reader_schema.0);
        (has_resolution_rule(&self.0) && reader_schema != *writer_schema).then_some(reader_schema)
    }
}

/// Hive matches records by their position in the schema, and the library by their names.
fn copy_record_names(writer: &Value, reader: &mut Value) {
    if let Some(branches) = writer.as_array() {
        return branches.iter().for_each(|branch| copy_record_names(branch, reader));
    }
    match reader {
        Value::Array(branches) => branches.iter_mut().for_each(|branch| copy_record_names(writer, branch)),
        Value::Object(members) if members.get("type") == writer.get("type") => {
            if writer["type"] == "record" {
                members.retain(|key, _| key != "namespace");
                members.extend(
                    ["name", "namespace"].iter().filter_map(|&key| Some((key.into(), writer.get(key)?.clone()))),
                );
            }
            for (key, child) in members {
                match (key.as_str(), child) {
                    ("items" | "values", child) => copy_record_names(&writer[key], child),
                    ("fields", Value::Array(fields)) => {
                        for field in fields {
                            let mut writer_fields = writer[key].as_array().into_iter().flatten();
                            if let Some(writer_field) = writer_fields.find(|other| other["name"] == field["name"])
                                && let Some(field_type) = field.get_mut("type")
                            {
                                copy_record_names(&writer_field["type"], field_type);
                            }
                        }
                    }
                    _ => {}
                }
            }
        }
        _ => {}
    }
}

fn has_resolution_rule(schema: &Value) -> bool {
    match schema {
        Value::Object(members) => {
            !schema["default"].is_null() || members.contains_key("aliases") || members.values().any(has_resolution_rule)
        }
        Value::Array(items) => items.iter().any(has_resolution_rule),
        _ => false,
    }
}

fn remove_other_logical_types(schema: &mut Value) {
    match schema {
        Value::Object(members) => {
            members.retain(|key, value| key != "logicalType" || LOGICAL_TYPES.iter().any(|name| value == name));
            members.values_mut().for_each(remove_other_logical_types);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_other_logical_types),
        _ => {}
    }
}

/// Returns the columns that the Avro schema `text` declares.
pub fn parse_avro_columns(text: &str) -> Result<Vec<Column>> {
    RecordSchema::parse(text)?.to_columns()
}

/// Returns the JSON of the schema that Hive derives from the columns of `schema`.
pub fn generate_schema(schema: &Schema) -> Result<String> {
    let columns = schema.columns.iter().enumerate();
    let fields = columns.map(|(index, column)| (schema.name(index).to_string(), column.stored_type()));
    Ok(generate_record(fields.collect(), &mut 0)?.to_string())
}

/// `record_count` numbers the records, whose names must be distinct.
fn generate_record(fields: Vec<(String, Type)>, record_count: &mut usize) -> Result<Value> {
    let mut generated_fields = Vec::new();
    for (name, ty) in fields {
        let is_name_byte = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
        if !name.bytes().all(is_name_byte) || name.bytes().next().is_none_or(|byte| byte.is_ascii_digit()) {
            return Err(usage!(
                "{name:?} cannot name an Avro field; use ASCII letters, digits and _, and no digit first"
            ));
        }
        generated_fields.push(json!({"name": name, "type": generate_type(ty, record_count)?, "default": null}));
    }
    *record_count += 1;
    Ok(json!({"type": "record", "name": format!("record_{}", *record_count - 1), "fields": generated_fields}))
}

fn generate_type(ty: Type, record_count: &mut usize) -> Result<Value> {
    let non_null_type = match ty {
        Type::Boolean => json!("boolean"),
        Type::TinyInt | Type::SmallInt | Type::Int => json!("int"),
        Type::BigInt => json!("long"),
        Type::Float => json!("float"),
        Type::Double => json!("double"),
        Type::Decimal(precision_and_scale) => {
            let (precision, scale) = precision_and_scale.unwrap_or(DEFAULT_PRECISION_AND_SCALE);
            json!({"type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale})
        }
        Type::Date => json!({"type": "int", "logicalType": "date"}),
        Type::Timestamp => json!({"type": "long", "logicalType": "timestamp-millis"}),
        Type::Varchar(length) => json!({"type": "string", "logicalType": "varchar", "maxLength": length}),
        Type::Char(length) => json!({"type": "string", "logicalType": "char", "maxLength": length}),
        Type::String | Type::YearMonthInterval | Type::DayTimeInterval => json!("string"),
        Type::Binary => json!("bytes"),
        Type::Array(&element) => json!({"type": "array", "items": generate_type(element, record_count)?}),
        Type::Map(&[key, value]) if key.is_text() => {
            json!({"type": "map", "values": generate_type(value, record_count)?})
        }
        Type::Map(_) => {
            return Err(usage!("Avro cannot store {}, as its maps have string keys", ty.format_with_article()));
        }
        Type::Union(members) if members.len() < 2 || members.iter().any(|member| member.is_union()) => {
            return Err(usage!(
                "Avro cannot store {}: a union needs several types, and none may be a union",
                ty.format_with_article()
            ));
        }
        Type::Union(members) => {
            let branches = members.iter().map(|&member| Ok(generate_type(member, record_count)?[1].take()));
            return std::iter::once(Ok(json!("null"))).chain(branches).collect();
        }
        Type::Struct(fields) => {
            generate_record(fields.iter().map(|&(name, ty)| (name.into(), ty)).collect(), record_count)?
        }
    };
    Ok(json!(["null", non_null_type]))
}
