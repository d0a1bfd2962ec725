//! A compact binary encoding of values, for records that may be spilled.

use super::{Decimal, Timestamp, Value};
use crate::runtime::buffer::{Buffer, read_length_prefixed, read_varint};

impl<'a> Value<'a> {
    pub fn write_binary(&self, out: &mut Buffer) {
        let (tag, first_word, second_word) = match *self {
            Self::Null => (0, 0, 0),
            Self::Text(_) => (1, 0, 0),
            Self::Int(value) => (2, value as u64, 0),
            Self::Float(value) => (3, value.to_bits().into(), 0),
            Self::Double(value) => (4, value.to_bits(), 0),
            Self::Boolean(value) => (5, value.into(), 0),
            Self::Date(days) => (6, days as u64, 0),
            Self::Timestamp(value) => (7, value.seconds as u64, value.nanos.into()),
            Self::Decimal(value) => (8 + value.scale(), value.unscaled() as u64, (value.unscaled() >> 64) as u64),
        };
        out.push(tag);
        if let Self::Text(text) = self {
            return out.write_length_prefixed(text);
        }
        out.write_varints([first_word, second_word]);
    }

    /// Decodes a value that `write_binary` wrote from the start of `bytes`, and advances `bytes` past it.
    pub fn read_binary(bytes: &mut &'a [u8]) -> Self {
        let tag = read_varint(bytes);
        if tag == 1 {
            return Self::Text(read_length_prefixed(bytes).into());
        }
        let (first_word, second_word) = (read_varint(bytes), read_varint(bytes));
        match tag {
            0 => Self::Null,
            2 => Self::Int(first_word as i64),
            3 => Self::Float(f32::from_bits(first_word as u32)),
            4 => Self::Double(f64::from_bits(first_word)),
            5 => Self::Boolean(first_word != 0),
            6 => Self::Date(first_word as i32),
            7 => Self::Timestamp(Timestamp { seconds: first_word as i64, nanos: second_word as u32 }),
            _ => Self::Decimal(
                Decimal::new(i128::from(second_word) << 64 | i128::from(first_word), tag as u8 - 8)
                    .expect("an encoded decimal has a valid precision and scale"),
            ),
        }
    }
}

impl PartialEq for Value<'_> {
    /// Structural equality of type and value, as for comparing literals. SQL comparison is `compare`.
    fn eq(&self, other: &Self) -> bool {
        self.to_binary() == other.to_binary()
    }
}

impl std::hash::Hash for Value<'_> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.to_binary().hash(state);
    }
}

impl Value<'_> {
    fn to_binary(&self) -> Vec<u8> {
        let mut bytes = Buffer::default();
        self.write_binary(&mut bytes);
        bytes.to_vec()
    }
}

impl serde::Serialize for Value<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_binary().serialize(serializer)
    }
}

impl<'de> serde::Deserialize<'de> for Value<'static> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::deserialize(deserializer).map(|bytes: Vec<u8>| Value::read_binary(&mut &bytes[..]).to_static())
    }
}
