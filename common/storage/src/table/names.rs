//! Hive's naming conventions for partition directories and data files.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use bstr::ByteSlice;
use hpipe_core::error::{Result, quote_value};
use hpipe_core::failure;
use hpipe_core::value::{self, Type, Value};

use crate::codec::Codec;
use crate::format::StorageFormat;

pub const MANIFEST: &str = "_table.json";
pub const SUCCESS: &str = "_SUCCESS";
pub const JOURNAL: &str = "_commit.json";
/// The directory of a table's commit records in an object store.
pub const COMMIT_LOG: &str = "_commits";
/// The name of a staging directory contains this string, and starts with it if the directory is inside the table.
pub(super) const STAGING_MARKER: &str = ".hpipe-";
/// In an object store, an empty object with this prefix represents a partition that has no data files.
pub(super) const PARTITION_MARKER_PREFIX: &str = "_partition_";
/// Hadoop marks a directory in an object store with an empty object such as `day=1_$folder$`.
pub(super) const HADOOP_DIRECTORY_SUFFIX: &str = "_$folder$";
/// Hadoop's LZO indexer writes the block offsets of each file beside it.
pub(super) const LZO_INDEX_SUFFIX: &str = ".lzo.index";
/// Hive on Tez writes each branch of a UNION ALL to such a subdirectory.
pub(super) const UNION_DIRECTORY_PREFIX: &[u8] = b"HIVE_UNION_SUBDIR_";
/// Marks a directory whose files are committed, but not yet registered in a metastore.
pub const UNREGISTERED_MARKER_PREFIX: &str = "_unregistered_";
pub const DEFAULT_PARTITION: &[u8] = b"__HIVE_DEFAULT_PARTITION__";

const MAX_NAME_BYTES: usize = 255;

fn push_escaped(text: &[u8], out: &mut Vec<u8>) {
    for &byte in text {
        if byte.is_ascii_control() || b"\"#%'*/:=?\\[]^{".contains(&byte) {
            out.extend(format!("%{byte:02X}").as_bytes());
        } else {
            out.push(byte);
        }
    }
}

fn unescape_path_name(mut text: &[u8]) -> Vec<u8> {
    let mut unescaped = Vec::new();
    while let Some(&byte) = text.split_off_first() {
        let get_hex_digit = |index: usize| char::from(*text.get(index)?).to_digit(16);
        if byte == b'%'
            && let Some(high) = get_hex_digit(0)
            && let Some(low) = get_hex_digit(1)
        {
            unescaped.push((high * 16 + low) as u8);
            text = &text[2..];
        } else {
            unescaped.push(byte);
        }
    }
    unescaped
}

/// Formats the directory name `column=value`. For any `value`, the name has no slash and is not `..`.
pub fn format_partition_directory(column: &str, value: &[u8]) -> Result<OsString> {
    let value = if value.is_empty() { DEFAULT_PARTITION } else { value };
    let mut name = Vec::new();
    push_escaped(column.as_bytes(), &mut name);
    name.push(b'=');
    push_escaped(&value[..value.len().min(MAX_NAME_BYTES)], &mut name);
    if name.len() > MAX_NAME_BYTES {
        return Err(failure!(
            "partition {column}: the value {} is too long; a directory name may have at most {MAX_NAME_BYTES} bytes",
            quote_value(value)
        ));
    }
    Ok(OsStr::from_bytes(&name).into())
}

/// Formats a partition value in the canonical form of `ty`. A value that does not parse is unchanged.
pub fn normalize_partition_value(ty: Option<Type>, text: &[u8]) -> Cow<'_, [u8]> {
    ty.and_then(|ty| value::parse(ty, text)).and_then(Value::into_text).unwrap_or(text.into())
}

/// Parses a partition directory name into its column and value. The value is `None` for the default partition.
pub fn parse_partition_directory(name: &OsStr) -> Option<(String, Option<Vec<u8>>)> {
    let (column, value) = name.as_bytes().split_once_str("=").filter(|(column, _)| !column.is_empty())?;
    Some((
        unescape_path_name(column).to_str_lossy().into(),
        (value != DEFAULT_PARTITION).then(|| unescape_path_name(value)),
    ))
}

/// Whether Spark skips an entry with this `name`: a marker, or a file that Hadoop is still uploading. `_p=1` and
/// `p=a._COPYING_` are partitions, so they are not hidden.
pub fn is_hidden(name: &OsStr) -> bool {
    let name = name.as_bytes();
    name.starts_with(b".") || (!name.contains(&b'=') && (name.starts_with(b"_") || name.ends_with(b"._COPYING_")))
}

/// Whether an entry belongs to the commit protocol, and not to the table.
pub(super) fn is_commit_metadata(name: &OsStr) -> bool {
    name.as_bytes().starts_with(STAGING_MARKER.as_bytes()) || name == JOURNAL || name == COMMIT_LOG
}

/// Returns `NAME` for Hadoop's checksum file `.NAME.crc`. A stale checksum would make a replaced file appear corrupt.
pub(super) fn parse_checksum_name(name: &OsStr) -> Option<&OsStr> {
    Some(name.to_str()?.strip_circumfix('.', ".crc")?.as_ref())
}

/// The parsed name of a data file, such as `000003_0_copy_2.gz`.
pub struct ReducerFile {
    pub reducer_index: u32,
    pub attempt_number: u32,
    /// Whether the name also ends with the reducer index, as in `000003_0_00003`. Spark reads the bucket id from that
    /// suffix.
    pub has_spark_suffix: bool,
    /// The number in the `_copy_N` suffix, or 0 if there is none.
    pub copy_number: u32,
    pub storage: StorageFormat,
    pub codec: Option<Codec>,
}

impl ReducerFile {
    pub fn parse(name: &OsStr) -> Option<Self> {
        let codec = Codec::from_extension(name.as_ref());
        let stem = if codec.is_some() { name.to_str()?.rsplit_once('.')?.0 } else { name.to_str()? };
        let storage = stem
            .rsplit_once('.')
            .map_or(StorageFormat::Text, |(_, extension)| StorageFormat::from_extension(extension));
        let stem =
            storage.extension().map_or(Some(stem), |extension| stem.strip_suffix(extension)?.strip_suffix('.'))?;
        let (reducer_prefix, _) = stem.split_once('_')?;
        let without_spark_suffix =
            stem.strip_suffix(&format_spark_suffix(reducer_prefix.parse().ok()?)).filter(|stem| stem.contains('_'));
        let stem = without_spark_suffix.unwrap_or(stem);
        let (stem, copy_digits) = stem.split_once("_copy_").unwrap_or((stem, "0"));
        let (reducer, attempt) = stem.split_once('_')?;
        // Hive pads the reducer index to six digits, so a name such as `2024_01` is not a reducer file.
        if reducer.len() < 6 {
            return None;
        }
        let parse_digits = |digits: &str| if digits.starts_with('+') { None } else { digits.parse::<u32>().ok() };
        Some(Self {
            reducer_index: parse_digits(reducer)?,
            attempt_number: parse_digits(attempt)?,
            has_spark_suffix: without_spark_suffix.is_some(),
            copy_number: parse_digits(copy_digits)?,
            storage,
            codec,
        })
    }

    pub fn format_name(&self) -> String {
        let copy_suffix = if self.copy_number > 0 { format!("_copy_{}", self.copy_number) } else { String::new() };
        let codec_extension = if self.storage.is_binary() { None } else { self.codec.map(Codec::extension) };
        let extension: String = self
            .storage
            .extension()
            .into_iter()
            .chain(codec_extension)
            .map(|extension| format!(".{extension}"))
            .collect();
        let spark_suffix = if self.has_spark_suffix { format_spark_suffix(self.reducer_index) } else { String::new() };
        format!("{:06}_{}{copy_suffix}{spark_suffix}{extension}", self.reducer_index, self.attempt_number)
    }
}

fn format_spark_suffix(bucket: u32) -> String {
    format!("_{bucket:05}")
}

/// Whether `name` is that of a file that Hive, Spark, Hadoop or hpipe writes in a table.
pub fn is_table_file(name: &OsStr) -> bool {
    let text = name.to_string_lossy();
    let text = text.strip_prefix('.').and_then(|rest| rest.strip_suffix(".crc")).unwrap_or(&text);
    // Spark writes `00003_0_part-...` into Hive's bucketed tables.
    text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '_').starts_with("part-")
        || ReducerFile::parse(text.as_ref()).is_some()
        || text.starts_with(PARTITION_MARKER_PREFIX)
        || text.starts_with(UNREGISTERED_MARKER_PREFIX)
        || text.ends_with(LZO_INDEX_SUFFIX)
        || (text.contains('=') && text.ends_with(HADOOP_DIRECTORY_SUFFIX))
        || [MANIFEST, SUCCESS, "_metadata", "_common_metadata"].contains(&text)
}
