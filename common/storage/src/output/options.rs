//! The output options.

use std::path::PathBuf;

use hpipe_core::error::Result;
use hpipe_core::row::{Dialect, NullMarkers, Representation, Schema, Style};
use hpipe_core::usage;

use crate::codec::Codec;
use crate::format::StorageFormat;
use crate::input::get_data_extension;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
pub enum OutputFormat {
    Tsv,
    Csv,
    Typed,
    Pretty,
    #[value(alias = "ndjson")]
    Jsonl,
    Parquet,
    Orc,
    Avro,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
pub enum FloatFormat {
    Hive,
    Plain,
}

/// The value of `--compress`. `None` requests uncompressed output.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Compression(pub Option<Codec>);

impl clap::ValueEnum for Compression {
    fn value_variants<'a>() -> &'a [Self] {
        use Codec::{Bzip2, Deflate, Gzip, Lz4, Lzo, Snappy, Xz, Zstd};
        &[
            Self(Some(Gzip)),
            Self(Some(Zstd)),
            Self(Some(Bzip2)),
            Self(Some(Xz)),
            Self(Some(Lz4)),
            Self(Some(Lzo)),
            Self(Some(Deflate)),
            Self(Some(Snappy)),
            Self(None),
        ]
    }

    fn to_possible_value(&self) -> Option<clap::builder::PossibleValue> {
        self.0.map_or(Some("none".into()), |codec| codec.to_possible_value())
    }
}

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct WriteOptions {
    pub path: Option<PathBuf>,
    pub format: Option<OutputFormat>,
    pub compression: Option<Compression>,
    pub has_header: bool,
    /// `--no-header-out`, which overrides `has_header` for the header line only.
    pub omits_header: bool,
    /// The value of `--delimiter-out`.
    pub delimiter: Option<u8>,
    pub float_format: Option<FloatFormat>,
    pub is_escaped: bool,
    pub is_unquoted: bool,
    /// The values of `--null`, which also apply to the output unless `--null-out` is set.
    pub input_nulls: Vec<String>,
    /// The value of `--null-out`.
    pub null_marker: Option<String>,
    /// Whether unescaped text on standard output may have a value that contains a separator or looks like NULL, as that
    /// of Hive's command line does.
    pub allows_ambiguous_values: bool,
}

impl WriteOptions {
    /// Returns the storage format requested by `--to` or by the file extension. A JSON lines extension alone does not
    /// convert a single plain text column, because its lines may already be JSON.
    pub fn resolve_storage(&self, schema: &Schema) -> Option<StorageFormat> {
        let is_from_json = schema.columns.iter().any(|column| matches!(column.representation, Representation::Json(_)));
        let has_columns = schema.columns.len() > 1 || self.has_header || is_from_json;
        self.get_requested_storage()
            .filter(|&storage| storage != StorageFormat::Jsonl || self.format.is_some() || has_columns)
    }

    fn get_requested_storage(&self) -> Option<StorageFormat> {
        match self.format {
            Some(OutputFormat::Jsonl) => Some(StorageFormat::Jsonl),
            Some(OutputFormat::Parquet) => Some(StorageFormat::Parquet),
            Some(OutputFormat::Orc) => Some(StorageFormat::Orc),
            Some(OutputFormat::Avro) => Some(StorageFormat::Avro),
            Some(_) => Some(StorageFormat::Text),
            None if ["csv", "tsv", "tab"].contains(&&*self.get_extension()) => Some(StorageFormat::Text),
            None => Some(StorageFormat::from_extension(&self.get_extension())).filter(|storage| !storage.is_text()),
        }
    }

    pub fn is_binary(&self) -> bool {
        self.get_requested_storage().is_some_and(|storage| storage.is_binary())
    }

    /// Whether the format requires columns, and so cannot represent a blank line.
    pub fn requires_columns(&self) -> bool {
        self.is_binary() || self.format == Some(OutputFormat::Jsonl)
    }

    /// Selects typed text, so that column names and types propagate to the output, unless another format is requested.
    pub fn propagate_types(&mut self) {
        if self.get_requested_storage().is_none() && !self.omits_header && self.delimiter.is_none() {
            self.format = Some(OutputFormat::Typed);
        }
    }

    /// Returns the dialect in which the last operator should produce rows, to avoid a later conversion.
    pub fn resolve_operator_dialect(&self, input_dialect: &Dialect) -> Result<Dialect> {
        let is_text = self.format != Some(OutputFormat::Pretty)
            && !(self.allows_ambiguous_values && self.path.is_none())
            && self.get_requested_storage().is_none_or(|storage| storage.is_text());
        if is_text { self.resolve_text_dialect(input_dialect) } else { Ok(Dialect::lossless()) }
    }

    /// Returns the dialect of text output, which defaults to `input_dialect`.
    pub fn resolve_text_dialect(&self, input_dialect: &Dialect) -> Result<Dialect> {
        let mut dialect = self.override_dialect(input_dialect)?;
        if self.null_marker.is_none() && !self.input_nulls.is_empty() {
            dialect.nulls = NullMarkers::new(self.input_nulls.clone());
        }
        dialect.validate()
    }

    /// Returns `base` with the overrides of the output options only; `--null` does not apply. Rows that are added to an
    /// existing table use this dialect.
    pub fn override_dialect(&self, base: &Dialect) -> Result<Dialect> {
        let unquoted_style =
            if self.is_escaped || base.style == Style::Escaped { Style::Escaped } else { Style::Plain };
        let (delimiter, style) = match (self.format, &*self.get_extension()) {
            // Sorting a semicolon-delimited CSV file in place must preserve its delimiter.
            (None, "csv") if base.style == Style::Csv => (base.delimiter, base.style),
            (Some(OutputFormat::Csv), _) | (None, "csv") => {
                (b',', if self.is_unquoted { unquoted_style } else { Style::Csv })
            }
            (Some(OutputFormat::Tsv), _) | (None, "tsv" | "tab") => (b'\t', unquoted_style),
            _ => (base.delimiter, base.style),
        };
        let (delimiter, style) = match self.delimiter {
            None => (delimiter, style),
            Some(byte) if self.format == Some(OutputFormat::Csv) || self.get_extension() == "csv" => (byte, style),
            // These are the styles in which `-d` reads the output.
            Some(byte @ (b',' | b';')) if !self.is_unquoted => (byte, Style::Csv),
            Some(byte) => (byte, unquoted_style),
        };
        let nulls = match &self.null_marker {
            Some(null) => NullMarkers::from_explicit(null),
            None if (delimiter, style) == (base.delimiter, base.style) => base.nulls.clone(),
            None => NullMarkers::default_for(delimiter, style),
        };
        Dialect { delimiter, style, nulls }.validate()
    }

    fn get_extension(&self) -> String {
        self.path.as_deref().map(get_data_extension).unwrap_or_default()
    }

    /// Returns the codec requested by `--compress` or by the file extension, or else `default`.
    pub fn resolve_codec(&self, storage: StorageFormat, default: Option<Codec>) -> Result<Option<Codec>> {
        let codec = match (self.compression, self.path.as_deref().and_then(Codec::from_extension)) {
            (_, Some(extension_codec)) if storage.is_binary() => {
                return Err(usage!(
                    "{storage} is compressed internally, so the file name cannot end in .{}; use --compress",
                    extension_codec.extension()
                ));
            }
            (Some(Compression(explicit)), Some(extension_codec)) if explicit != Some(extension_codec) => {
                let explicit = explicit.map_or("none", Codec::extension);
                return Err(usage!(
                    "--compress {explicit} conflicts with the extension .{} of -o",
                    extension_codec.extension()
                ));
            }
            (explicit, extension_codec) => explicit.map_or(extension_codec.or(default), |Compression(codec)| codec),
        };
        storage.validate_codec(codec)?;
        Ok(codec)
    }

    /// Rejects columns, options and file extensions that are incompatible with `storage`.
    pub fn validate(&self, storage: StorageFormat, schema: &Schema) -> Result<()> {
        let has_delimiter = storage.is_text() && self.format != Some(OutputFormat::Pretty);
        match storage {
            _ if self.delimiter.is_some() && !has_delimiter => {
                Err(usage!("--delimiter-out applies only to delimited text"))
            }
            _ if self.omits_header && self.format == Some(OutputFormat::Typed) => {
                Err(usage!("--no-header-out does not apply, because typed text starts with its columns"))
            }
            _ if self.float_format.is_some() && storage.is_binary() => {
                Err(usage!("--float-format does not apply, because {storage} stores numbers in binary"))
            }
            StorageFormat::Text => self.validate_extension(schema),
            _ if self.null_marker.is_some() => {
                Err(usage!("--null-out does not apply, because {storage} has a native NULL"))
            }
            _ => storage.validate_columns(schema),
        }
    }

    /// Rejects text output to a path whose extension implies another format. A single column is allowed for
    /// `STRUCTURED_EXTENSIONS`, because it may already contain that format.
    fn validate_extension(&self, schema: &Schema) -> Result<()> {
        const BINARY_EXTENSIONS: [&str; 13] =
            ["arrow", "feather", "xlsx", "xls", "ods", "sqlite", "duckdb", "lzma", "br", "zip", "7z", "tar", "tgz"];
        const STRUCTURED_EXTENSIONS: [&str; 3] = ["json", "xml", "html"];
        let extension = self.get_extension();
        let is_tabular = schema.columns.len() > 1 || self.has_header;
        let is_unsupported =
            BINARY_EXTENSIONS.contains(&&*extension) || (is_tabular && STRUCTURED_EXTENSIONS.contains(&&*extension));
        match &self.path {
            Some(path) if is_unsupported && self.format.is_none() => Err(usage!(
                "{}: hpipe cannot write the format .{extension}; use --to tsv or --to jsonl to override the extension",
                path.display()
            )),
            _ => Ok(()),
        }
    }
}
