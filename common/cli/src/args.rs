//! The options that all tools have. `-h` summarizes them in two lines, and `--help` lists them.

use std::path::{Path, PathBuf};

use clap::Args;
use clap::builder::{NonEmptyStringValueParser, PathBufValueParser, RangedU64ValueParser, TypedValueParser};
use hpipe_core::error::Result;
use hpipe_core::row::Schema;
use hpipe_core::runtime::resources::parse_size;
use hpipe_core::usage;
use hpipe_planner::{Plan, Scan, Statement};
use hpipe_storage::input::{InputFormat, Location, PipeTrust, ReadOptions};
use hpipe_storage::output::{Compression, FloatFormat, OutputFormat, WriteOptions};
use hpipe_storage::store;

#[derive(Args, Clone)]
pub struct SharedArgs {
    /// Files, FIFOs, table directories or -; none means standard input
    #[arg(value_name = "INPUT", value_parser = location_parser(), hide_short_help = true)]
    pub inputs: Vec<PathBuf>,

    /// Read a command's output, and fail if it fails
    #[arg(long, value_name = "COMMAND", help_heading = "Input", hide_short_help = true)]
    pub from: Vec<String>,

    /// Accept a pipe's rows even if its writer failed or its exit status is unknown
    #[arg(long, help_heading = "Input", hide_short_help = true)]
    pub trust_pipe: bool,

    /// Print the plan, and run nothing
    #[arg(long, help_heading = "Output", hide_short_help = true)]
    pub explain: bool,

    /// Run the plan, write no rows, and print each operator's rows, CPU time, memory and spill
    #[arg(long, help_heading = "Output", hide_short_help = true, conflicts_with = "explain")]
    pub explain_analyze: bool,

    #[command(flatten)]
    pub read: ReadArgs,

    #[command(flatten)]
    pub output: OutputArgs,

    #[command(flatten)]
    pub resources: ResourceArgs,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Input")]
pub struct ReadArgs {
    /// Each file starts with column names, and so does the output
    #[arg(short = 'H', long, hide_short_help = true)]
    pub header: bool,

    /// Column names and types: day,id:int, a column list from Hive DDL, or @FILE; auto infers the types
    #[arg(long, value_name = "SPEC", hide_short_help = true)]
    pub columns: Option<String>,

    /// Any one byte, such as , or '\001', or blanks; a comma or semicolon means CSV [default: tab]
    #[arg(short, long, value_name = "BYTE", value_parser = parse_delimiter, hide_short_help = true)]
    pub delimiter: Option<Delimiter>,

    /// The input's NULL marker; may be repeated [default: \N, and in CSV an unquoted empty field]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, hide_short_help = true)]
    pub null: Vec<String>,

    /// Values use backslash escapes, as in PostgreSQL and ClickHouse dumps
    #[arg(long, hide_short_help = true)]
    pub escaped: bool,

    /// Values may be in double quotes, as in CSV, whatever the delimiter
    #[arg(long, hide_short_help = true)]
    pub quote: bool,

    /// Quotes are data, as in Hive's comma tables
    #[arg(long, conflicts_with = "quote", hide_short_help = true)]
    pub no_quote: bool,

    /// Drop each file's first N lines, such as a title above the header
    #[arg(long, value_name = "N", default_value_t = 0, hide_default_value = true, hide_short_help = true)]
    pub skip_lines: u64,

    /// Lines that start with this are not rows; leading ones stay at the top of the output
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new(), hide_short_help = true)]
    pub comment: Option<String>,

    /// How text files with no byte-order mark are encoded, such as windows-1252 [default: no decoding]
    #[arg(long, value_name = "NAME", value_parser = parse_encoding, hide_short_help = true)]
    pub encoding: Option<String>,

    /// Numbers are written like 10,5 and 1.234,5
    #[arg(long, hide_short_help = true)]
    pub decimal_comma: bool,

    /// In a semicolon-delimited file, read 1.200 as 1.2, not as 1200
    #[arg(long, conflicts_with = "decimal_comma", hide_short_help = true)]
    pub decimal_point: bool,

    /// Read the columns of all files, with NULL where one lacks some
    #[arg(long, hide_short_help = true)]
    pub union: bool,

    /// The input's format; Parquet and ORC are detected [default: text, but jsonl with -H and a JSON Lines extension]
    #[arg(long, value_name = "FORMAT", hide_short_help = true)]
    pub format: Option<InputFormat>,

    /// Hive's rules: a missing or unparsable value is NULL, and extra fields are dropped
    #[arg(long, hide_short_help = true)]
    pub lenient: bool,

    /// Hive's strict mode: no ORDER BY without a limit, no partitioned read without a filter
    #[arg(long, hide_short_help = true)]
    pub strict: bool,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// Write to PATH atomically; it may be one of the inputs
    #[arg(short, long = "output", value_name = "PATH", value_parser = location_parser(), hide_short_help = true)]
    pub output: Option<PathBuf>,

    /// Write a header without reading one
    #[arg(long, hide_short_help = true)]
    pub header_out: bool,

    /// Write no header, even with -H
    #[arg(long, conflicts_with = "header_out", hide_short_help = true)]
    pub no_header_out: bool,

    /// The output's delimiter; a comma or semicolon means CSV [default: the input's]
    #[arg(long, value_name = "BYTE", value_parser = parse_output_delimiter, hide_short_help = true)]
    pub delimiter_out: Option<u8>,

    /// How floating-point numbers are written in text; plain has no exponent [default: hive]
    #[arg(long, value_name = "FORMAT", hide_short_help = true)]
    pub float_format: Option<FloatFormat>,

    /// The output's format [default: from the extension of -o, else the input's dialect]
    #[arg(long, value_name = "FORMAT", hide_short_help = true)]
    pub to: Option<OutputFormat>,

    /// The output's NULL marker [default: the first --null, else the dialect's marker]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, hide_short_help = true)]
    pub null_out: Option<String>,

    /// Compress the output [default: from the extension of -o]
    #[arg(long, value_name = "CODEC", hide_short_help = true)]
    pub compress: Option<Compression>,
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Resources")]
pub struct ResourceArgs {
    /// The number of threads, and of concurrent script processes [default: all cores]
    #[arg(short = 'j', long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..), hide_short_help = true)]
    pub threads: Option<usize>,

    /// The memory limit, such as 64M or 2G [default: a quarter of what the process may use]
    #[arg(short = 'S', long, value_name = "SIZE", value_parser = parse_size, hide_short_help = true)]
    pub memory: Option<usize>,

    /// The directory for spill files [default: TMPDIR]
    #[arg(short = 'T', long = "temp-dir", value_name = "DIR", value_parser = local_path_parser(), hide_short_help = true)]
    pub spill_directory: Option<PathBuf>,

    /// Write rows, bytes, spills, tasks and counters to FILE as JSON, also on failure
    #[arg(long, value_name = "FILE", value_parser = local_path_parser(), hide_short_help = true)]
    pub stats: Option<PathBuf>,

    /// Write the rows that cannot be read to FILE as JSON lines, and continue without them
    #[arg(long, value_name = "FILE", value_parser = local_path_parser(), conflicts_with = "lenient", help_heading = "Input", hide_short_help = true)]
    pub rejects: Option<PathBuf>,

    /// Fail if more than N rows are rejected [default: 1000]
    #[arg(long, value_name = "N", requires = "rejects", help_heading = "Input", hide_short_help = true)]
    pub max_rejects: Option<usize>,

    /// The time zone of timestamps, such as Europe/Paris or LOCAL [default: UTC]
    #[arg(long, value_name = "ZONE", help_heading = "Input", hide_short_help = true)]
    pub time_zone: Option<String>,
}

/// Returns a parser for local paths. It rejects URLs such as `s3://lake/t`, which would otherwise name a directory
/// `s3:`.
pub fn local_path_parser() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(store::require_local_path)
}

fn parse_encoding(label: &str) -> Result<String, &'static str> {
    match encoding_rs::Encoding::for_label_no_replacement(label.as_bytes()) {
        Some(_) => Ok(label.into()),
        None => Err("expected a name such as windows-1252 or shift_jis"),
    }
}

/// Returns a parser for local paths and S3 URLs.
pub fn location_parser() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(store::parse_location)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Delimiter {
    Byte(u8),
    /// Runs of spaces and tabs.
    Blanks,
}

pub fn parse_delimiter(text: &str) -> Result<Delimiter, String> {
    let parse_digits = |digits: &str, radix| u8::from_str_radix(digits, radix).ok();
    match text.as_bytes() {
        b"blanks" => return Ok(Delimiter::Blanks),
        [byte] => Some(*byte),
        br"\t" | b"tab" => Some(b'\t'),
        [b'\\', b'x' | b'u', ..] => parse_digits(&text[2..], 16),
        [b'\\', ..] => parse_digits(&text[1..], 8),
        _ => None,
    }
    .map(Delimiter::Byte)
    .ok_or_else(|| r"expected one byte, such as , or '\t' or '\001', or blanks".into())
}

fn parse_output_delimiter(text: &str) -> Result<u8, &'static str> {
    match parse_delimiter(text) {
        Ok(Delimiter::Byte(byte)) => Ok(byte),
        _ => Err(r"expected one byte, such as , or '\t' or '\001'"),
    }
}

impl ReadArgs {
    pub fn to_read_options(&self) -> Result<ReadOptions> {
        let splits_on_whitespace = self.delimiter == Some(Delimiter::Blanks);
        if splits_on_whitespace && (self.quote || self.escaped) {
            return Err(usage!("-d blanks splits as awk does, and cannot be combined with --quote or --escaped"));
        }
        let infers_types = self.columns.as_deref() == Some("auto");
        Ok(ReadOptions {
            infers_types,
            reads_file_name: false,
            has_header: self.header,
            skip_lines: self.skip_lines,
            columns: self
                .columns
                .as_deref()
                .filter(|_| !infers_types)
                .map(Schema::parse)
                .transpose()
                .map_err(|error| error.context(hpipe_core::error::Flag::Columns))?,
            delimiter: self.delimiter.map(|delimiter| if let Delimiter::Byte(byte) = delimiter { byte } else { b'\t' }),
            splits_on_whitespace,
            format: self.format,
            comment: self.comment.clone(),
            encoding: self.encoding.clone(),
            decimal_separator: self.decimal_comma.then_some(b',').or(self.decimal_point.then_some(b'.')),
            is_union: self.union,
            reads_subdirectories: false,
            matches_columns_by_position: false,
            spill_directory: None,
            copied_stream_name: None,
            nulls: self.null.clone(),
            is_escaped: self.escaped,
            is_quoted: (self.quote || self.no_quote || splits_on_whitespace).then_some(self.quote),
            lenient: self.lenient,
            strict: self.strict,
            is_reformattable: false,
            message_style: hpipe_core::error::MessageStyle::CommandLine,
            definition: None,
            partition_catalog: None,
            pipe_trust: PipeTrust::Checked,
        })
    }
}

impl OutputArgs {
    pub fn get_output_target(&self) -> OutputTarget<'_> {
        self.output.as_deref().filter(|path| path.as_os_str() != "-").map_or(OutputTarget::Stdout, OutputTarget::Path)
    }

    pub fn to_write_options(&self, read_args: &ReadArgs) -> WriteOptions {
        WriteOptions {
            path: self.output.clone().filter(|path| path.as_os_str() != "-"),
            format: self.to,
            compression: self.compress,
            has_header: read_args.header || self.header_out,
            omits_header: self.no_header_out,
            delimiter: self.delimiter_out,
            float_format: self.float_format,
            is_escaped: read_args.escaped,
            is_unquoted: read_args.no_quote,
            input_nulls: read_args.null.clone(),
            null_marker: self.null_out.clone(),
            allows_ambiguous_values: false,
        }
    }
}

impl SharedArgs {
    /// Returns the input paths followed by the `--from` commands, or standard input if there are neither.
    pub fn list_locations(&self) -> Vec<Location> {
        let to_location =
            |path: &PathBuf| if path.as_os_str() == "-" { Location::Stdin } else { Location::Path(path.clone()) };
        let locations: Vec<_> =
            self.inputs.iter().map(to_location).chain(self.from.iter().cloned().map(Location::Command)).collect();
        if locations.is_empty() { vec![Location::Stdin] } else { locations }
    }

    pub fn build_scan(&self, locations: Vec<Location>, read_args: &ReadArgs, trust: PipeTrust) -> Result<Scan> {
        Ok(Scan::new(
            locations,
            ReadOptions {
                pipe_trust: if self.trust_pipe { PipeTrust::Unchecked } else { trust },
                spill_directory: self.resources.spill_directory.clone(),
                ..read_args.to_read_options()?
            },
        ))
    }

    pub fn build_scan_plan(&self) -> Result<Plan> {
        self.build_scan(self.list_locations(), &self.read, PipeTrust::Checked).map(Plan::from)
    }

    pub fn build_statement(&self, plan: Plan) -> Statement {
        Statement::new(plan, self.to_write_options())
    }

    pub fn get_output_target(&self) -> OutputTarget<'_> {
        if self.explain || self.explain_analyze { OutputTarget::Stdout } else { self.output.get_output_target() }
    }

    pub fn has_output_header(&self) -> bool {
        (self.read.header || self.output.header_out) && !self.output.no_header_out
    }

    pub fn to_write_options(&self) -> WriteOptions {
        self.output.to_write_options(&self.read)
    }

    /// Under `--strict`, rejects a global sort that has no `limit`.
    pub fn validate_order_by_limit(&self, limit: Option<u64>) -> Result<()> {
        if self.read.strict && limit.is_none() {
            Err(usage!("--strict needs --limit on a sort of all rows"))
        } else {
            Ok(())
        }
    }
}

/// The destination of a tool's output.
pub enum OutputTarget<'a> {
    Stdout,
    Path(&'a Path),
    None,
}
