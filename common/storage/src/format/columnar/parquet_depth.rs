//! Measures the depth of a Parquet schema in the raw footer. The `parquet` crate builds the schema recursively, so an
//! unbounded depth could overflow the stack.

use hpipe_core::error::Result;

use super::row_groups::{ChunkSource, MAX_SCHEMA_DEPTH, convert_library_error, schema_depth_error};

/// Type codes of Thrift's compact protocol.
const BYTE: u8 = 3;
const I16: u8 = 4;
const DOUBLE: u8 = 7;
const BINARY: u8 = 8;
const LIST: u8 = 9;
const SET: u8 = 10;
const STRUCT: u8 = 12;
/// The Thrift field ids of `FileMetaData.schema` and `SchemaElement.num_children`.
const SCHEMA_FIELD_ID: i64 = 2;
const CHILD_COUNT_FIELD_ID: i64 = 5;
const MAX_THRIFT_DEPTH: usize = 16;

/// A minimal parser of Thrift's compact protocol. Each method returns `None` for bytes that it cannot parse; the
/// `parquet` crate reports the error when it decodes the footer.
struct ThriftReader<'a>(&'a [u8]);

impl ThriftReader<'_> {
    fn read_varint(&mut self) -> Option<u64> {
        let len = self.0.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
        Some(self.0.split_off(..len)?.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7F)))
    }

    fn read_integer(&mut self) -> Option<i64> {
        self.read_varint().map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    /// Returns the element type code and the element count.
    fn read_list_header(&mut self) -> Option<(u8, u64)> {
        let header = *self.0.split_off_first()?;
        Some((header & 0xF, if header >> 4 == 0xF { self.read_varint()? } else { u64::from(header >> 4) }))
    }

    /// Calls `visit` with the id and the type of each field. `visit` must consume the field's value.
    fn read_struct(&mut self, visit: &mut dyn FnMut(&mut Self, i64, u8) -> Option<()>) -> Option<()> {
        let mut id = 0i64;
        while let header @ 1.. = *self.0.split_off_first()? {
            id = if header >> 4 == 0 { self.read_integer()? } else { id.checked_add((header >> 4).into())? };
            visit(self, id, header & 0xF)?;
        }
        Some(())
    }

    fn skip_value(&mut self, ty: u8, depth: usize) -> Option<()> {
        let len = match ty {
            _ if depth > MAX_THRIFT_DEPTH => return None,
            // A boolean field has its value in its header.
            ..BYTE => 0,
            BYTE => 1,
            I16..DOUBLE => return self.read_varint().map(drop),
            DOUBLE => 8,
            BINARY => self.read_varint()? as usize,
            LIST | SET => {
                let (element_type, count) = self.read_list_header()?;
                return (0..count).try_for_each(|_| self.skip_value(element_type.max(BYTE), depth + 1));
            }
            STRUCT => return self.read_struct(&mut |reader, _, ty| reader.skip_value(ty, depth + 1)),
            _ => return None,
        };
        self.0.split_off(..len).map(drop)
    }

    /// Raises `max_depth` to the schema's nesting depth. The schema is a list of elements in preorder, each with its
    /// number of children.
    fn measure_schema_depth(&mut self, max_depth: &mut usize) -> Option<()> {
        let mut remaining_children: Vec<i64> = Vec::new();
        for _ in 0..self.read_list_header()?.1 {
            let mut child_count = 0;
            self.read_struct(&mut |reader, id, ty| match id {
                CHILD_COUNT_FIELD_ID => reader.read_integer().map(|count| child_count = count),
                _ => reader.skip_value(ty, 0),
            })?;
            if let Some(sibling_count) = remaining_children.last_mut() {
                *sibling_count -= 1;
            }
            remaining_children.push(child_count);
            *max_depth = (*max_depth).max(remaining_children.len() - 1);
            while remaining_children.pop_if(|count| *count <= 0).is_some() {}
        }
        Some(())
    }
}

/// Returns the raw footer, or `None` if the file does not end with a valid footer length and the magic number `PAR1`.
/// Fails if the schema is deeper than `MAX_SCHEMA_DEPTH`.
pub fn read_validated_footer(chunk_source: &ChunkSource) -> Result<Option<bytes::Bytes>> {
    let Some(footer_end) = chunk_source.0.size().checked_sub(8) else { return Ok(None) };
    let trailer = chunk_source.read_bytes(footer_end, 8).map_err(convert_library_error)?;
    let Some((&footer_len, b"PAR1")) = trailer.split_first_chunk() else { return Ok(None) };
    let footer_len = u64::from(u32::from_le_bytes(footer_len));
    let Some(footer_start) = footer_end.checked_sub(footer_len) else { return Ok(None) };
    let footer = chunk_source.read_bytes(footer_start, footer_len).map_err(convert_library_error)?;
    let mut max_depth = 0;
    ThriftReader(&footer).read_struct(&mut |reader, id, ty| match id {
        // Return `None` to stop parsing, because no field after the schema is needed.
        SCHEMA_FIELD_ID => reader.measure_schema_depth(&mut max_depth).and(None),
        _ => reader.skip_value(ty, 0),
    });
    if max_depth > MAX_SCHEMA_DEPTH { Err(schema_depth_error()) } else { Ok(Some(footer)) }
}
