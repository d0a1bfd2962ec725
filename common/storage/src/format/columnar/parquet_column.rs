//! Encodes a flat column as Parquet pages, several times faster than the library's general writer.

use arrow_array::{Array, ArrayRef};
use arrow_schema::DataType;
use bytes::Bytes;
use hpipe_core::runtime::resources::{KB, MB};
use parquet::basic::{Compression, Encoding, Type as Physical};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::Result;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;

use super::hybrid_write::{write_hybrid, write_run};
use super::parquet_values::{ColumnValues, create_column_values};
use crate::codec::Codec;

/// A page ends with the array that reaches one of these limits.
const PAGE_ROWS: usize = 16 << 10;
const PAGE_BYTES: usize = 256 * KB;
const MAX_DICTIONARY_ENTRIES: usize = 1 << 16;
const MAX_DICTIONARY_BYTES: usize = MB;
/// Fewer values than this predict the size of the dictionary poorly.
const MIN_SAMPLE_VALUES: usize = 2048;

pub struct FlatColumnWriter {
    leaf: ColumnDescPtr,
    compression: Compression,
    values: Box<dyn ColumnValues>,
    page: PageState,
    chunk: ChunkState,
}

#[derive(Default)]
struct PageState {
    row_count: usize,
    /// 1 for a value and 0 for NULL. Empty while the page has no NULL.
    definition_levels: Vec<u16>,
    dictionary_indices: Vec<u32>,
}

#[derive(Default)]
struct ChunkState {
    data_pages: Vec<CompressedPage>,
    row_count: usize,
    null_count: usize,
    /// The number of dictionary entries that `data_pages` refer to.
    entry_count: usize,
    /// Set once the dictionary is abandoned, for the current and all later pages.
    is_plain: bool,
}

fn compress_page(bytes: Vec<u8>, compression: Compression) -> Result<Bytes> {
    let mut compressed = Vec::new();
    match compression {
        Compression::UNCOMPRESSED => compressed = bytes,
        Compression::GZIP(_) => Codec::Gzip.compress(&bytes, &mut compressed)?,
        Compression::ZSTD(level) => compressed = zstd::bulk::compress(&bytes, level.compression_level())?,
        Compression::LZ4_RAW => compressed = lz4_flex::block::compress(&bytes),
        _ => compressed = snap::raw::Encoder::new().compress_vec(&bytes)?,
    }
    compressed.shrink_to_fit();
    Ok(compressed.into())
}

impl FlatColumnWriter {
    /// Returns `None` for a `data_type` that needs the library's writer.
    pub fn try_new(data_type: &DataType, leaf: ColumnDescPtr, compression: Compression) -> Option<Self> {
        let values = create_column_values(data_type, leaf.type_length().max(0) as usize)?;
        Some(Self { leaf, compression, values, page: PageState::default(), chunk: ChunkState::default() })
    }

    pub fn write(&mut self, array: &ArrayRef) -> Result<()> {
        let Self { page, chunk, values, .. } = self;
        if array.null_count() > 0 || !page.definition_levels.is_empty() {
            page.definition_levels.resize(page.row_count, 1);
            match array.nulls() {
                Some(validity) => page.definition_levels.extend(validity.iter().map(u16::from)),
                None => page.definition_levels.resize(page.row_count + array.len(), 1),
            }
        }
        page.row_count += array.len();
        chunk.row_count += array.len();
        chunk.null_count += array.null_count();
        values.append_array(array);
        // Version 1 of the format has no dictionaries of fixed-length arrays.
        chunk.is_plain |= self.leaf.physical_type() == Physical::FIXED_LEN_BYTE_ARRAY;
        if !chunk.is_plain {
            values.intern_values(&mut page.dictionary_indices);
            chunk.is_plain = !is_dictionary_effective(values.get_dictionary_size(), chunk.row_count - chunk.null_count);
        }
        if page.row_count >= PAGE_ROWS || values.get_plain_size() >= PAGE_BYTES { self.finish_page() } else { Ok(()) }
    }

    fn finish_page(&mut self) -> Result<()> {
        let PageState { row_count, definition_levels, dictionary_indices } = std::mem::take(&mut self.page);
        let mut bytes = vec![0; size_of::<u32>()];
        if definition_levels.is_empty() {
            write_run(1, row_count, 1, &mut bytes);
        } else {
            write_hybrid(&definition_levels, 1, &mut bytes);
        }
        let levels_len = (bytes.len() - size_of::<u32>()) as u32;
        bytes[..size_of::<u32>()].copy_from_slice(&levels_len.to_le_bytes());
        let (entry_count, _) = self.values.get_dictionary_size();
        // A page of only NULLs is plain while the dictionary is empty, and readers allow no dictionary page after that.
        self.chunk.is_plain |= entry_count == 0;
        let encoding = if self.chunk.is_plain {
            self.values.finish_page(Some(&mut bytes));
            Encoding::PLAIN
        } else {
            let bit_width = (entry_count - 1).max(1).ilog2() as usize + 1;
            bytes.push(bit_width as u8);
            write_hybrid(&Vec::from_iter(dictionary_indices.iter().map(|&index| index as u16)), bit_width, &mut bytes);
            self.values.finish_page(None);
            self.chunk.entry_count = entry_count;
            Encoding::RLE_DICTIONARY
        };
        let uncompressed_size = bytes.len();
        let page = Page::DataPage {
            buf: compress_page(bytes, self.compression)?,
            num_values: row_count as u32,
            encoding,
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        };
        self.chunk.data_pages.push(CompressedPage::new(page, uncompressed_size));
        Ok(())
    }

    /// Returns the bytes of the column chunk and its metadata.
    pub fn finish_chunk(mut self) -> Result<(Bytes, ColumnCloseResult)> {
        if self.page.row_count > 0 {
            self.finish_page()?;
        }
        let ChunkState { data_pages, row_count, null_count, entry_count, .. } = self.chunk;
        let (dictionary, statistics) = self.values.finish_chunk(entry_count, null_count as u64);
        let mut sink = TrackedWrite::new(Vec::new());
        let mut page_writer = SerializedPageWriter::new(&mut sink);
        let mut encodings = vec![Encoding::PLAIN, Encoding::RLE];
        let (mut data_page_offset, mut uncompressed_size) = (0, 0);
        if entry_count > 0 {
            let dictionary_size = dictionary.len();
            let page = Page::DictionaryPage {
                buf: compress_page(dictionary, self.compression)?,
                num_values: entry_count as u32,
                encoding: Encoding::PLAIN,
                is_sorted: false,
            };
            let written = page_writer.write_page(CompressedPage::new(page, dictionary_size))?;
            (data_page_offset, uncompressed_size) = (written.compressed_size, written.uncompressed_size);
            encodings.push(Encoding::RLE_DICTIONARY);
        }
        for page in data_pages {
            uncompressed_size += page_writer.write_page(page)?.uncompressed_size;
        }
        let bytes = Bytes::from(sink.into_inner()?);
        let metadata = ColumnChunkMetaData::builder(self.leaf.clone())
            .set_compression(self.compression)
            .set_encodings(encodings)
            .set_total_compressed_size(bytes.len() as i64)
            .set_total_uncompressed_size(uncompressed_size as i64)
            .set_num_values(row_count as i64)
            .set_dictionary_page_offset((entry_count > 0).then_some(0))
            .set_data_page_offset(data_page_offset as i64)
            .set_statistics(statistics)
            .build()?;
        let result = ColumnCloseResult {
            bytes_written: bytes.len() as u64,
            rows_written: row_count as u64,
            metadata,
            bloom_filter: None,
            column_index: None,
            offset_index: None,
        };
        Ok((bytes, result))
    }
}

/// Whether a dictionary of `value_count` values is within the limits, and likely to stay within them.
fn is_dictionary_effective((entry_count, byte_count): (usize, usize), value_count: usize) -> bool {
    // By the birthday problem, n values drawn from g equally likely ones have about n² / 2g repeats.
    let repeat_count = value_count - entry_count;
    let has_enough_repeats =
        2 * repeat_count >= (value_count / 2).min(value_count * value_count / MAX_DICTIONARY_ENTRIES);
    entry_count <= MAX_DICTIONARY_ENTRIES
        && byte_count <= MAX_DICTIONARY_BYTES
        && (value_count < MIN_SAMPLE_VALUES || has_enough_repeats)
}
