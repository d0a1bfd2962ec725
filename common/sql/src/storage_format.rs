//! Applies `ROW FORMAT`, `STORED AS` and properties to a table's manifest.

use std::collections::BTreeMap;

use hpipe_core::error::{Error, Result, ResultExt, pluralize};
use hpipe_core::key::Key;
use hpipe_core::key::hash::HashScheme;
use hpipe_core::row::{Column, Dialect, NullMarkers, Style};
use hpipe_core::usage;
use hpipe_core::value::Type;
use hpipe_storage::codec::Codec;
use hpipe_storage::format::{OpenCsv, RegexSerde, SerdeOptions, StorageFormat, TimestampFormats, parse_avro_columns};
use hpipe_storage::store;
use hpipe_storage::table::{BucketSpec, Manifest};

use crate::grammar::{Clustering, FileFormat, unsupported_error};
use crate::hive_classes::{HiveStorage, InputFormat, Serde};
use crate::location::parse_url;
use crate::properties::{Scope, validate_property};

pub const SKIP_HEADER_PROPERTY: &str = "skip.header.line.count";
const BINARY_AS_BASE64_PROPERTY: &str = "hive.serialization.decode.binary.as.base64";
const AVRO_LITERAL_PROPERTY: &str = "avro.schema.literal";
const AVRO_URL_PROPERTY: &str = "avro.schema.url";
/// SerDe properties that are read again later, and so are stored with the table's properties.
const STORED_SERDE_PROPERTIES: [&str; 12] = [
    AVRO_LITERAL_PROPERTY,
    AVRO_URL_PROPERTY,
    "skip.footer.line.count",
    "serialization.encoding",
    "timestamp.formats",
    SKIP_HEADER_PROPERTY,
    BINARY_AS_BASE64_PROPERTY,
    "parquet.compression",
    "orc.compress",
    "parquet.column.index.access",
    "orc.force.positional.evolution",
    "bucketing_version",
];

/// Builds a manifest with `format` and no columns. `default_storage` applies if `format` names no storage format.
pub fn build_file_manifest(format: &FileFormat, default_storage: StorageFormat) -> Result<Manifest> {
    let storage = format.resolve_storage()?.unwrap_or(default_storage);
    let dialect = if storage.is_text() {
        Dialect { delimiter: format.default_delimiter, ..Dialect::default() }
    } else {
        Dialect::lossless()
    };
    let mut manifest =
        Manifest { format: storage, compression: storage.default_codec(), ..Manifest::new(dialect, Vec::new()) };
    match format.serde.filter(|_| storage.is_text()) {
        Some(Serde::OpenCsv) => manifest.serde.open_csv = Some(OpenCsv::default()),
        Some(Serde::Regex) => manifest.serde.regex = Some(RegexSerde::default()),
        Some(Serde::MultiDelimit) => manifest.serde.multi_delimiter = Some(String::new()),
        _ => {}
    }
    manifest.serde.is_sequence_file = format.input_format == Some(InputFormat::SequenceFile);
    manifest.serde.requires_lzo = format.input_format == Some(InputFormat::Lzo);
    apply_serde_properties(&mut manifest, &format.properties)?;
    Ok(manifest)
}

/// SET FILEFORMAT and SET SERDE. Each retains what the other sets, as far as the two are compatible.
pub fn change_file_format(manifest: Manifest, mut format: FileFormat) -> Result<Manifest> {
    let old_storage = HiveStorage::from_manifest(&manifest);
    if !manifest.format.is_binary() && !format.resolve_storage()?.is_some_and(StorageFormat::is_binary) {
        let serde = format.serde.unwrap_or(Serde::from_class(old_storage.serde_class)?);
        format.set_serde(serde);
        format.input_format = format.input_format.or(Some(InputFormat::from_name(old_storage.input_class)?));
        format.properties = old_storage.serde_properties.into_iter().chain(format.properties).collect();
    }
    let new = build_file_manifest(&format, manifest.format)?;
    let properties = manifest.properties.clone().into_iter().chain(new.properties).collect();
    let serde = SerdeOptions { is_binary_base64: manifest.serde.is_binary_base64, ..new.serde };
    let mut manifest = Manifest {
        format: new.format,
        dialect: new.dialect,
        separators: new.separators,
        compression: new.compression,
        serde,
        ..manifest
    };
    apply_table_properties(&mut manifest, &properties)?;
    Ok(manifest)
}

pub fn apply_table_properties(manifest: &mut Manifest, properties: &BTreeMap<String, String>) -> Result<()> {
    manifest.properties.extend(properties.clone());
    apply_serde_properties(manifest, properties)
}

pub fn apply_serde_properties(manifest: &mut Manifest, properties: &BTreeMap<String, String>) -> Result<()> {
    // Iterate in reverse name order, so that `field.delim` overrides `serialization.format`.
    for (name, value) in properties.iter().rev() {
        validate_property(name, value, Scope::Property)?;
        if STORED_SERDE_PROPERTIES.contains(&name.as_str()) {
            manifest.properties.insert(name.clone(), value.clone());
        }
        match manifest.format {
            format if !format.is_binary() && apply_line_property(&mut manifest.serde, name, value)? => {}
            StorageFormat::Text => apply_text_property(manifest, name, value)?,
            StorageFormat::Jsonl if let Some(column) = name.strip_prefix("mapping.") => {
                manifest.serde.json_keys.insert(column.to_lowercase(), value.clone());
            }
            _ => {}
        }
    }
    if let Some(scheme) = find_bucketing_scheme(manifest)
        && let Some(buckets) = &mut manifest.buckets
    {
        buckets.hash = scheme;
    }
    if properties.contains_key(BINARY_AS_BASE64_PROPERTY) {
        manifest.serde.is_binary_base64 = false;
        choose_binary_encoding(manifest, &[]);
    }
    manifest.dialect = manifest.dialect.clone().validate()?;
    count_header_lines(manifest).map(drop)
}

/// Applies a property of the formats in which a row is a line. Returns `false` if `name` is not one.
fn apply_line_property(serde: &mut SerdeOptions, name: &str, value: &str) -> Result<bool> {
    match (name, &mut serde.regex, &mut serde.multi_delimiter) {
        ("serialization.encoding", ..) => serde.set_encoding(value)?,
        ("skip.footer.line.count", ..) => {
            let count = value.parse().map_err(|_| usage!("{name} is {value:?}, which is not a count"))?;
            serde.footer_line_count = std::num::NonZeroUsize::new(count);
        }
        ("timestamp.formats", ..) => {
            TimestampFormats::parse(value)?;
            serde.timestamp_formats = Some(value.to_owned()).filter(|list| !list.is_empty());
        }
        ("input.regex", Some(regex), _) => regex.pattern = value.into(),
        ("input.regex.case.insensitive", Some(regex), _) => regex.ignores_case = value.eq_ignore_ascii_case("true"),
        ("output.format.string", Some(regex), _) => regex.output_format = Some(value.into()),
        ("field.delim", _, Some(delimiter)) => *delimiter = value.into(),
        _ => return Ok(false),
    }
    Ok(true)
}

/// Rejects a SerDe whose properties do not describe the columns of `manifest`.
pub fn validate_serde(manifest: &Manifest) -> Result<()> {
    if manifest.serde.multi_delimiter.as_ref().is_some_and(String::is_empty) {
        return Err(usage!("MultiDelimitSerDe needs the property field.delim"));
    }
    if manifest.serde.multi_delimiter.is_some() && manifest.dialect.style == Style::Escaped {
        return Err(unsupported_error("escape.delim with MultiDelimitSerDe"));
    }
    match (
        manifest.serde.regex.as_ref().map(|regex| regex.compile().map_err(Error::into_usage)).transpose()?,
        manifest.columns.len(),
    ) {
        (Some(pattern), column_count) if pattern.count_groups() != column_count => Err(usage!(
            "input.regex has {}, and the table has {}",
            pluralize(pattern.count_groups(), "group"),
            pluralize(column_count, "column")
        )),
        _ => Ok(()),
    }
}

/// Takes the columns of an Avro table from its explicit schema, if it has one, and returns whether they have changed. If
/// `allows_missing_file`, they are unchanged if there is no file at the schema's URL.
pub fn apply_avro_schema(manifest: &mut Manifest, allows_missing_file: bool) -> Result<bool> {
    let find_property = |name: &str| {
        manifest.properties.get(name).filter(|value| *value != "none" && manifest.format == StorageFormat::Avro)
    };
    let schema = match (find_property(AVRO_LITERAL_PROPERTY), find_property(AVRO_URL_PROPERTY)) {
        (Some(literal), _) => literal.clone(),
        (None, Some(url)) => match store::read(&parse_url(url)?)? {
            Some(bytes) => std::io::read_to_string(&bytes[..]).context(url)?,
            None if allows_missing_file => return Ok(false),
            None => return Err(usage!("{AVRO_URL_PROPERTY}: there is no file {url}")),
        },
        (None, None) => {
            manifest.serde.avro_schema = None;
            return Ok(false);
        }
    };
    let mut columns = parse_avro_columns(&schema).map_err(Error::into_usage)?;
    for name in columns.iter_mut().filter_map(|column| column.name.as_mut()) {
        *name = name.to_lowercase();
    }
    let has_changed = manifest.columns != columns || manifest.serde.avro_schema.as_deref() != Some(&schema);
    (manifest.columns, manifest.serde.avro_schema) = (columns, Some(schema.into()));
    Ok(has_changed)
}

/// `default_scheme` applies unless the table has a `bucketing_version`.
pub fn apply_clustering(
    manifest: &mut Manifest,
    clustering: &Clustering,
    default_scheme: Option<HashScheme>,
) -> Result<()> {
    let schema = manifest.schema();
    let bind_key = |name: &String, descending: bool| {
        let column_index = schema.resolve_name(&schema.build_name_index(), name)?;
        let ascending = Key::ascending(column_index, schema.columns[column_index].ty.map(Type::to_physical));
        Ok(Key { descending, nulls_first: !descending, ..ascending })
    };
    let keys = clustering.columns.iter().map(|name| bind_key(name, false)).collect::<Result<Vec<_>>>()?;
    let hash = find_bucketing_scheme(manifest).or(default_scheme).unwrap_or_default();
    manifest.sort_keys =
        clustering.sort_keys.iter().map(|(name, descending)| bind_key(name, *descending)).collect::<Result<_>>()?;
    manifest.buckets = (!keys.is_empty()).then_some(BucketSpec { hash, keys });
    manifest.reducer_count = clustering.bucket_count;
    manifest.files_in_order = false;
    Ok(())
}

/// Applies one property to a text table. As in Hive, OpenCSVSerde and LazySimpleSerDe ignore each other's properties.
fn apply_text_property(manifest: &mut Manifest, name: &str, value: &str) -> Result<()> {
    let parse_character = || match value.as_bytes() {
        &[byte] => Ok(byte),
        _ => Err(unsupported_error(format_args!("{value:?}, which is not one byte, as {name}"))),
    };
    // LazySimpleSerDe interprets a decimal integer as the byte's value.
    let parse_byte = || value.parse::<i8>().map_or_else(|_| parse_character(), |number| Ok(number as u8));
    match (&mut manifest.serde.open_csv, name) {
        (Some(_), "separatorChar") => {
            manifest.dialect.delimiter = if value == "\\t" { b'\t' } else { parse_character()? };
        }
        (Some(csv), "quoteChar") => csv.quote = parse_character()?,
        (Some(csv), "escapeChar") => csv.set_escape(parse_character()?),
        (None, "separatorChar") if manifest.dialect.style == Style::Csv => {
            manifest.dialect.delimiter = parse_character()?
        }
        (None, "quoteChar" | "escapeChar") if manifest.dialect.style == Style::Csv && value != "\"" => {
            return Err(unsupported_error(format_args!("{name} = {value:?} on a table in standard CSV")));
        }
        (None, "field.delim" | "serialization.format") => manifest.dialect.delimiter = parse_byte()?,
        (None, "collection.delim" | "colelction.delim") => manifest.separators.0[0] = parse_byte()?,
        (None, "mapkey.delim") => manifest.separators.0[1] = parse_byte()?,
        (None, "serialization.null.format") => manifest.dialect.nulls = NullMarkers::from_explicit(value),
        (None, "escape.delim") => manifest.dialect.style = Style::Escaped,
        _ => {}
    }
    Ok(())
}

/// Applies the SerDe's type rules to `manifest`: OpenCSVSerde makes every column a STRING, and BINARY needs an
/// encoding. `old_columns` are the columns with which existing files may have been written.
pub fn adapt_columns_to_serde(manifest: &mut Manifest, old_columns: &[Column]) {
    if manifest.serde.open_csv.is_some() {
        for column in &mut manifest.columns {
            column.ty = Some(Type::String);
        }
    }
    choose_binary_encoding(manifest, old_columns);
}

/// Chooses base64 or raw bytes for a text table's BINARY values. If `old_columns` already contain BINARY, the encoding
/// is unchanged, so that existing files stay readable.
fn choose_binary_encoding(manifest: &mut Manifest, old_columns: &[Column]) {
    let has_binary = |columns: &[Column]| {
        columns.iter().any(|column| column.ty.is_some_and(|ty| ty.contains(|ty| ty == Type::Binary)))
    };
    if manifest.format.is_text() && has_binary(&manifest.columns) && !has_binary(old_columns) {
        manifest.serde.is_binary_base64 = !manifest.has_property(BINARY_AS_BASE64_PROPERTY, "false");
    }
}

pub fn count_header_lines(manifest: &Manifest) -> Result<u64> {
    match manifest.properties.get(SKIP_HEADER_PROPERTY) {
        Some(count) if !manifest.format.is_binary() => {
            count.parse().map_err(|_| usage!("{SKIP_HEADER_PROPERTY} is {count:?}, which is not a count"))
        }
        _ => Ok(0),
    }
}

fn find_bucketing_scheme(manifest: &Manifest) -> Option<HashScheme> {
    let version = manifest.properties.get("bucketing_version")?;
    Some(if version == "1" { HashScheme::HiveV1 } else { HashScheme::Hive })
}

/// Parses a value of `parquet.compression`, `orc.compress` or `avro.output.codec`. `None` means no compression.
pub fn parse_columnar_codec(name: &str) -> Result<Option<Codec>> {
    Ok(Some(match &*name.to_ascii_lowercase() {
        "none" | "null" | "uncompressed" => return Ok(None),
        "snappy" => Codec::Snappy,
        "gzip" => Codec::Gzip,
        "bzip2" => Codec::Bzip2,
        "xz" => Codec::Xz,
        "zlib" | "deflate" => Codec::Deflate,
        "zstd" | "zstandard" => Codec::Zstd,
        "lz4" => Codec::Lz4,
        _ => return Err(unsupported_error(format_args!("the codec {name}"))),
    }))
}
