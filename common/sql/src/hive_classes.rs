//! The Java classes by which Hive names a table's SerDe and file format.

use std::collections::BTreeMap;

use hpipe_core::error::Result;
use hpipe_core::row::Style;
use hpipe_core::value::nested::Separators;
use hpipe_storage::format::StorageFormat;
use hpipe_storage::table::Manifest;

use crate::grammar::unsupported_error;

#[derive(Clone, Copy, PartialEq)]
pub enum Serde {
    LazySimple,
    OpenCsv,
    Regex,
    MultiDelimit,
    Json,
    Binary(StorageFormat),
}

#[derive(Clone, Copy, PartialEq)]
pub enum InputFormat {
    Text,
    Lzo,
    SequenceFile,
    Binary(StorageFormat),
}

const SERDE_CLASSES: [(Serde, &str); 8] = [
    (Serde::LazySimple, "org.apache.hadoop.hive.serde2.lazy.LazySimpleSerDe"),
    (Serde::OpenCsv, "org.apache.hadoop.hive.serde2.OpenCSVSerde"),
    (Serde::Regex, "org.apache.hadoop.hive.serde2.RegexSerDe"),
    (Serde::MultiDelimit, "org.apache.hadoop.hive.serde2.MultiDelimitSerDe"),
    (Serde::Json, "org.apache.hadoop.hive.serde2.JsonSerDe"),
    (Serde::Binary(StorageFormat::Parquet), "org.apache.hadoop.hive.ql.io.parquet.serde.ParquetHiveSerDe"),
    (Serde::Binary(StorageFormat::Orc), "org.apache.hadoop.hive.ql.io.orc.OrcSerde"),
    (Serde::Binary(StorageFormat::Avro), "org.apache.hadoop.hive.serde2.avro.AvroSerDe"),
];

const TEXT_OUTPUT_CLASS: &str = "org.apache.hadoop.hive.ql.io.HiveIgnoreKeyTextOutputFormat";

/// Each format with its input class and its output class.
const FORMAT_CLASSES: [(InputFormat, &str, &str); 6] = [
    (InputFormat::Text, "org.apache.hadoop.mapred.TextInputFormat", TEXT_OUTPUT_CLASS),
    (InputFormat::Lzo, "com.hadoop.mapred.DeprecatedLzoTextInputFormat", TEXT_OUTPUT_CLASS),
    (
        InputFormat::SequenceFile,
        "org.apache.hadoop.mapred.SequenceFileInputFormat",
        "org.apache.hadoop.hive.ql.io.HiveSequenceFileOutputFormat",
    ),
    (
        InputFormat::Binary(StorageFormat::Parquet),
        "org.apache.hadoop.hive.ql.io.parquet.MapredParquetInputFormat",
        "org.apache.hadoop.hive.ql.io.parquet.MapredParquetOutputFormat",
    ),
    (
        InputFormat::Binary(StorageFormat::Orc),
        "org.apache.hadoop.hive.ql.io.orc.OrcInputFormat",
        "org.apache.hadoop.hive.ql.io.orc.OrcOutputFormat",
    ),
    (
        InputFormat::Binary(StorageFormat::Avro),
        "org.apache.hadoop.hive.ql.io.avro.AvroContainerInputFormat",
        "org.apache.hadoop.hive.ql.io.avro.AvroContainerOutputFormat",
    ),
];

/// Classes are matched without their packages, which differ between releases and vendors.
fn get_simple_name(class: &str) -> &str {
    class.rsplit('.').next().unwrap_or(class)
}

impl Serde {
    pub fn from_class(class: &str) -> Result<Self> {
        let is_match = |(_, known): &&(Self, &str)| get_simple_name(known) == get_simple_name(class);
        let (serde, _) =
            SERDE_CLASSES.iter().find(is_match).ok_or_else(|| unsupported_error(format_args!("the SerDe {class}")))?;
        Ok(*serde)
    }

    pub fn get_storage(self) -> StorageFormat {
        match self {
            Self::Json => StorageFormat::Jsonl,
            Self::Binary(storage) => storage,
            _ => StorageFormat::Text,
        }
    }
}

impl InputFormat {
    /// `name` is a class, or a keyword of STORED AS.
    pub fn from_name(name: &str) -> Result<Self> {
        let name = get_simple_name(name);
        Ok(match &*name.to_lowercase() {
            "textfile" | "jsonfile" => Self::Text,
            "lzotextinputformat" => Self::Lzo,
            "sequencefile" => Self::SequenceFile,
            "parquet" | "parquetfile" | "deprecatedparquetinputformat" => Self::Binary(StorageFormat::Parquet),
            "orc" | "orcfile" => Self::Binary(StorageFormat::Orc),
            "avro" | "avrofile" => Self::Binary(StorageFormat::Avro),
            _ => match FORMAT_CLASSES.iter().find(|(_, class, _)| get_simple_name(class).eq_ignore_ascii_case(name)) {
                Some((format, ..)) => *format,
                None => return Err(unsupported_error(format_args!("the format {}", name.to_uppercase()))),
            },
        })
    }
}

/// How Hive describes the files of a table.
#[derive(PartialEq)]
pub struct HiveStorage {
    pub serde_class: &'static str,
    pub input_class: &'static str,
    pub output_class: &'static str,
    pub serde_properties: BTreeMap<String, String>,
}

impl HiveStorage {
    pub fn from_manifest(manifest: &Manifest) -> Self {
        let options = &manifest.serde;
        let serde = match manifest.format {
            StorageFormat::Jsonl => Serde::Json,
            StorageFormat::Text if options.open_csv.is_some() || manifest.dialect.style == Style::Csv => Serde::OpenCsv,
            StorageFormat::Text if options.regex.is_some() => Serde::Regex,
            StorageFormat::Text if options.multi_delimiter.is_some() => Serde::MultiDelimit,
            StorageFormat::Text => Serde::LazySimple,
            storage => Serde::Binary(storage),
        };
        let format = match serde {
            Serde::Binary(storage) => InputFormat::Binary(storage),
            _ if options.is_sequence_file => InputFormat::SequenceFile,
            _ if options.requires_lzo => InputFormat::Lzo,
            _ => InputFormat::Text,
        };
        let (_, serde_class) =
            SERDE_CLASSES.into_iter().find(|(other, _)| *other == serde).expect("each SerDe has a class");
        let (_, input_class, output_class) =
            FORMAT_CLASSES.into_iter().find(|(other, ..)| *other == format).expect("each format has classes");
        Self { serde_class, input_class, output_class, serde_properties: list_serde_properties(serde, manifest) }
    }
}

/// Omits the properties that have their default values, and those that `manifest.properties` has.
fn list_serde_properties(serde: Serde, manifest: &Manifest) -> BTreeMap<String, String> {
    let Manifest { dialect, separators, serde: options, .. } = manifest;
    // LazySimpleSerDe interprets a decimal integer as a byte's value.
    let format_byte = |byte: u8| match byte {
        b'0'..=b'9' | 0 | 0x80.. => (byte as i8).to_string(),
        _ => char::from(byte).into(),
    };
    let mut properties = BTreeMap::new();
    let mut add_property = |name: &str, value: String| _ = properties.insert(name.to_owned(), value);
    match serde {
        Serde::LazySimple | Serde::MultiDelimit => {
            add_property("field.delim", options.multi_delimiter.clone().unwrap_or(format_byte(dialect.delimiter)));
            // Hive 2 knows only the misspelled name.
            for (name, index) in [("collection.delim", 0), ("colelction.delim", 0), ("mapkey.delim", 1)] {
                if separators.0[index] != Separators::default().0[index] {
                    add_property(name, format_byte(separators.0[index]));
                }
            }
            if dialect.null_marker() != br"\N" {
                add_property("serialization.null.format", String::from_utf8_lossy(dialect.null_marker()).into());
            }
            if dialect.style == Style::Escaped {
                add_property("escape.delim", r"\".into());
                add_property("serialization.escape.crlf", "true".into());
            }
        }
        Serde::OpenCsv => {
            add_property("separatorChar", char::from(dialect.delimiter).into());
            let csv = options.open_csv.unwrap_or_default();
            add_property("quoteChar", char::from(csv.quote).into());
            if csv.escape != b'\\' {
                add_property("escapeChar", char::from(csv.escape).into());
            }
        }
        Serde::Regex => {
            let regex = options.regex.clone().unwrap_or_default();
            add_property("input.regex", regex.pattern);
            if regex.ignores_case {
                add_property("input.regex.case.insensitive", "true".into());
            }
            if let Some(output_format) = regex.output_format {
                add_property("output.format.string", output_format);
            }
        }
        Serde::Json => {
            for (column, key) in &options.json_keys {
                add_property(&format!("mapping.{column}"), key.clone());
            }
        }
        Serde::Binary(_) => {}
    }
    properties
}
