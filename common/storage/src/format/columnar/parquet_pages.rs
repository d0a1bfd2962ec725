//! The pages of a Parquet leaf that is not repeated, in the plain or dictionary encoding. A page stays encoded, and only the values
//! that a query reads are decoded, directly into vectors.

use std::sync::Arc;

use bytes::Bytes;
use hpipe_core::error::{Error, Result};
use hpipe_core::failure;
use hpipe_core::row::Dictionary;
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::value::{Type, Vector};
use parquet::basic::Encoding;
use parquet::column::page::{Page, PageReader};
use parquet::errors::ParquetError;

use super::hybrid::{HybridValues, Validity, create_truncation_error};
use super::parquet_plain::{PlainValues, ValueLayout, split_length_prefixed};

fn convert_parquet_error(error: ParquetError) -> Error {
    failure!("{error}")
}

/// Converts plain booleans to the hybrid encoding, by prefixing the header of a run.
fn create_bit_packed_run(bits: &[u8]) -> Bytes {
    let mut run = Buffer::default();
    run.write_varint((bits.len() as u64) << 1 | 1);
    run.extend(bits);
    Bytes::copy_from_slice(&run)
}

pub struct DataPage {
    pub row_count: usize,
    /// `None` if no row is NULL.
    validity: Option<Validity>,
    /// If present, `values` is the dictionary.
    dictionary_indices: Option<HybridValues>,
    values: Arc<PlainValues>,
}

impl DataPage {
    /// Replaces `rows`, which must be ascending, with the positions of their values in `values`. Returns the null mask.
    fn map_to_positions(&self, rows: &mut [u32]) -> Result<Vec<bool>> {
        let nulls = self.validity.as_ref().map_or_default(|validity| validity.map_to_positions(rows));
        if let Some(indices) = &self.dictionary_indices {
            indices.gather_in_place(rows);
            let len = self.values.len as u32;
            if rows.iter().fold(false, |is_invalid, &index| is_invalid | (index >= len)) {
                return Err(failure!("a dictionary index is out of range"));
            }
        }
        Ok(if nulls.contains(&true) { nulls } else { Vec::new() })
    }

    /// Returns the values of `rows`, which must be ascending.
    pub fn gather(&self, mut rows: Vec<u32>) -> Result<Vector<'_>> {
        if self.values.len == 0 && self.dictionary_indices.is_none() {
            return Ok(Vector::all_null(Type::Boolean, rows.len()));
        }
        let nulls = self.map_to_positions(&mut rows)?;
        self.values.gather(&rows, nulls)
    }

    pub fn get_layout(&self) -> ValueLayout {
        self.values.layout
    }

    /// See `TypedColumns::read_dictionary_indices`. The dictionary's last entry is NULL.
    pub fn read_dictionary_indices(&self, mut rows: Vec<u32>) -> Option<(Dictionary, Vec<u32>)> {
        self.dictionary_indices.as_ref()?;
        let nulls = self.map_to_positions(&mut rows).ok()?;
        for (index, is_null) in rows.iter_mut().zip(nulls) {
            *index = if is_null { self.values.len as u32 } else { *index };
        }
        Some((self.values.dictionary, rows))
    }
}

/// Reads the data pages of one column chunk in order.
pub struct DataPageReader {
    pages: Box<dyn PageReader>,
    layout: ValueLayout,
    max_definition_level: u32,
    dictionary: Option<Arc<PlainValues>>,
}

impl DataPageReader {
    pub fn new(pages: Box<dyn PageReader>, layout: ValueLayout, max_definition_level: u32) -> Self {
        let dictionary = matches!(layout, ValueLayout::Boolean).then(|| {
            Arc::new(PlainValues::parse(layout, Bytes::from_static(&[0, 1]), 2).expect("there are two values"))
        });
        Self { pages, layout, max_definition_level, dictionary }
    }

    /// Skips the next page with no decompression if it is a data page of at most `max_rows` rows. Returns its row count.
    pub fn try_skip_page(&mut self, max_rows: usize) -> Result<Option<usize>> {
        let next_page = self.pages.peek_next_page().map_err(convert_parquet_error)?;
        let row_count = next_page.filter(|page| !page.is_dict).and_then(|page| page.num_rows.or(page.num_levels));
        let row_count = row_count.filter(|&row_count| row_count <= max_rows);
        if row_count.is_some() {
            self.pages.skip_next_page().map_err(convert_parquet_error)?;
        }
        Ok(row_count)
    }

    /// Reads the next page, which must have at most `max_rows` rows. Returns `None` if it is the dictionary.
    pub fn read_page(&mut self, max_rows: usize) -> Result<Option<DataPage>> {
        let page = self.pages.get_next_page().map_err(convert_parquet_error)?;
        let page = page.ok_or_else(|| failure!("a column has too few values"))?;
        let (buffer, row_count) = (page.buffer(), page.num_values() as usize);
        let mut rest = &buffer[..];
        let levels = match page {
            Page::DictionaryPage { .. } if self.dictionary.is_some() => {
                return Err(failure!("a column has an unexpected dictionary"));
            }
            Page::DictionaryPage { .. } => {
                self.dictionary = Some(Arc::new(PlainValues::parse(self.layout, buffer.clone(), row_count)?));
                return Ok(None);
            }
            _ if row_count > max_rows => return Err(failure!("a column has too many values")),
            Page::DataPage { .. } if self.max_definition_level == 0 => &[][..],
            Page::DataPage { def_level_encoding: Encoding::RLE, .. } => split_length_prefixed(&mut rest)?,
            Page::DataPage { def_level_encoding, .. } => {
                return Err(failure!("definition levels in the {def_level_encoding} encoding are not supported"));
            }
            Page::DataPageV2 { rep_levels_byte_len, def_levels_byte_len, .. } => {
                let levels = rest.split_off(..rep_levels_byte_len as usize + def_levels_byte_len as usize);
                &levels.ok_or_else(create_truncation_error)?[rep_levels_byte_len as usize..]
            }
        };
        let validity = match self.max_definition_level {
            0 => None,
            max_level => Validity::parse(levels, max_level, row_count)?,
        };
        let value_count = validity.as_ref().map_or(row_count, |validity| validity.value_count);
        let (dictionary_indices, values) = match (page.encoding(), &self.dictionary, rest) {
            (encoding @ (Encoding::PLAIN | Encoding::RLE), Some(booleans), _)
                if matches!(self.layout, ValueLayout::Boolean) && value_count > 0 =>
            {
                let runs = match encoding {
                    Encoding::PLAIN => create_bit_packed_run(rest),
                    _ => buffer.slice_ref(split_length_prefixed(&mut rest)?),
                };
                (Some(HybridValues::parse(runs, 1, value_count)?), booleans.clone())
            }
            (Encoding::PLAIN, ..) => {
                (None, Arc::new(PlainValues::parse(self.layout, buffer.slice_ref(rest), value_count)?))
            }
            _ if value_count == 0 => (None, Arc::new(PlainValues::parse(self.layout, Bytes::new(), 0)?)),
            (Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY, Some(dictionary), [bit_width, indices @ ..]) => {
                let indices = HybridValues::parse(buffer.slice_ref(indices), (*bit_width).into(), value_count)?;
                (Some(indices), dictionary.clone())
            }
            (encoding, ..) => return Err(failure!("a page in the {encoding} encoding does not match its column")),
        };
        Ok(Some(DataPage { row_count, validity, dictionary_indices, values }))
    }
}
