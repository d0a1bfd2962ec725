//! Thrift values without a schema. A struct that is read, changed and written back retains the fields of newer servers.

use std::collections::BTreeMap;

use thrift::protocol::{
    TFieldIdentifier, TInputProtocol, TListIdentifier, TMapIdentifier, TOutputProtocol, TStructIdentifier, TType,
};
use thrift::{ProtocolErrorKind, new_protocol_error};

const MAX_DEPTH: usize = 32;

#[derive(Clone, PartialEq)]
pub enum Value {
    Bool(bool),
    Byte(i8),
    Short(i16),
    Int(i32),
    Long(i64),
    Double(f64),
    Bytes(Vec<u8>),
    Struct(Struct),
    /// A list or a set, which have the same encoding: that type, the element type, and the elements.
    Collection(TType, TType, Vec<Value>),
    Map([TType; 2], Vec<[Value; 2]>),
}

/// The fields of a struct, by id. A getter returns an empty value for a field that is missing.
#[derive(Clone, Default, PartialEq)]
pub struct Struct(pub BTreeMap<i16, Value>);

static EMPTY_STRUCT: Struct = Struct(BTreeMap::new());

impl Value {
    fn get_type(&self) -> TType {
        match self {
            Self::Bool(_) => TType::Bool,
            Self::Byte(_) => TType::I08,
            Self::Short(_) => TType::I16,
            Self::Int(_) => TType::I32,
            Self::Long(_) => TType::I64,
            Self::Double(_) => TType::Double,
            Self::Bytes(_) => TType::String,
            Self::Struct(_) => TType::Struct,
            Self::Collection(ty, ..) => *ty,
            Self::Map(..) => TType::Map,
        }
    }

    pub fn read(input: &mut impl TInputProtocol, ty: TType, depth: usize) -> thrift::Result<Self> {
        Ok(match ty {
            _ if depth > MAX_DEPTH => {
                return Err(new_protocol_error(ProtocolErrorKind::DepthLimit, "nested too deeply"));
            }
            TType::Bool => Self::Bool(input.read_bool()?),
            TType::I08 => Self::Byte(input.read_i8()?),
            TType::I16 => Self::Short(input.read_i16()?),
            TType::I32 => Self::Int(input.read_i32()?),
            TType::I64 => Self::Long(input.read_i64()?),
            TType::Double => Self::Double(input.read_double()?),
            TType::String => Self::Bytes(input.read_bytes()?),
            TType::Struct => {
                let mut fields = BTreeMap::new();
                while let TFieldIdentifier { field_type, id: Some(id), .. } = input.read_field_begin()?
                    && field_type != TType::Stop
                {
                    fields.insert(id, Self::read(input, field_type, depth + 1)?);
                }
                Self::Struct(Struct(fields))
            }
            TType::List | TType::Set => {
                let TListIdentifier { element_type, size } = input.read_list_begin()?;
                let elements = (0..size).map(|_| Self::read(input, element_type, depth + 1));
                Self::Collection(ty, element_type, elements.collect::<thrift::Result<_>>()?)
            }
            TType::Map => {
                let TMapIdentifier { key_type, value_type, size } = input.read_map_begin()?;
                let types = [key_type, value_type].map(|ty| ty.unwrap_or(TType::String));
                let read_entry =
                    |_| Ok([Self::read(input, types[0], depth + 1)?, Self::read(input, types[1], depth + 1)?]);
                Self::Map(types, (0..size).map(read_entry).collect::<thrift::Result<_>>()?)
            }
            _ => return Err(new_protocol_error(ProtocolErrorKind::InvalidData, format!("unexpected type {ty}"))),
        })
    }

    pub fn write(&self, output: &mut impl TOutputProtocol) -> thrift::Result<()> {
        match self {
            Self::Bool(value) => output.write_bool(*value),
            Self::Byte(value) => output.write_i8(*value),
            Self::Short(value) => output.write_i16(*value),
            Self::Int(value) => output.write_i32(*value),
            Self::Long(value) => output.write_i64(*value),
            Self::Double(value) => output.write_double(*value),
            Self::Bytes(bytes) => output.write_bytes(bytes),
            Self::Struct(Struct(fields)) => {
                output.write_struct_begin(&TStructIdentifier::new(""))?;
                for (&id, value) in fields {
                    output.write_field_begin(&TFieldIdentifier::new("", value.get_type(), id))?;
                    value.write(output)?;
                }
                output.write_field_stop()?;
                output.write_struct_end()
            }
            Self::Collection(_, element_type, elements) => {
                output.write_list_begin(&TListIdentifier::new(*element_type, elements.len() as i32))?;
                elements.iter().try_for_each(|element| element.write(output))
            }
            Self::Map([key_type, value_type], entries) => {
                output.write_map_begin(&TMapIdentifier::new(*key_type, *value_type, entries.len() as i32))?;
                entries.as_flattened().iter().try_for_each(|value| value.write(output))
            }
        }
    }

    pub fn to_text(&self) -> String {
        if let Self::Bytes(bytes) = self { String::from_utf8_lossy(bytes).into() } else { String::new() }
    }

    pub fn as_struct(&self) -> &Struct {
        if let Self::Struct(fields) = self { fields } else { &EMPTY_STRUCT }
    }

    pub fn as_list(&self) -> &[Self] {
        if let Self::Collection(_, _, elements) = self { elements } else { &[] }
    }

    pub fn to_texts(&self) -> Vec<String> {
        self.as_list().iter().map(Self::to_text).collect()
    }
}

impl Struct {
    #[must_use]
    pub fn with(mut self, id: i16, value: impl Into<Value>) -> Self {
        self.set(id, value);
        self
    }

    pub fn set(&mut self, id: i16, value: impl Into<Value>) {
        self.0.insert(id, value.into());
    }

    pub fn get_text(&self, id: i16) -> String {
        self.0.get(&id).map_or_default(Value::to_text)
    }

    pub fn get_int(&self, id: i16) -> i32 {
        if let Some(&Value::Int(number)) = self.0.get(&id) { number } else { 0 }
    }

    pub fn get_struct(&self, id: i16) -> &Self {
        self.0.get(&id).map_or(&EMPTY_STRUCT, Value::as_struct)
    }

    pub fn get_list(&self, id: i16) -> &[Value] {
        self.0.get(&id).map_or(&[], Value::as_list)
    }

    pub fn get_map(&self, id: i16) -> BTreeMap<String, String> {
        let Some(Value::Map(_, entries)) = self.0.get(&id) else { return BTreeMap::new() };
        entries.iter().map(|[key, value]| (key.to_text(), value.to_text())).collect()
    }
}

impl From<bool> for Value {
    fn from(value: bool) -> Self {
        Self::Bool(value)
    }
}

impl From<i32> for Value {
    fn from(value: i32) -> Self {
        Self::Int(value)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Bytes(text.into())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Bytes(text.into())
    }
}

impl From<Struct> for Value {
    fn from(fields: Struct) -> Self {
        Self::Struct(fields)
    }
}

impl From<Vec<String>> for Value {
    fn from(texts: Vec<String>) -> Self {
        Self::Collection(TType::List, TType::String, texts.into_iter().map(Self::from).collect())
    }
}

impl From<Vec<Struct>> for Value {
    fn from(structs: Vec<Struct>) -> Self {
        Self::Collection(TType::List, TType::Struct, structs.into_iter().map(Self::from).collect())
    }
}

impl From<BTreeMap<String, String>> for Value {
    fn from(map: BTreeMap<String, String>) -> Self {
        Self::Map([TType::String; 2], map.into_iter().map(|(key, value)| [key.into(), value.into()]).collect())
    }
}
