//! Variables, and the settings of Hive that change a result or its files.

use std::collections::BTreeMap;

use hpipe_core::error::Result;
use hpipe_core::key::hash::HashScheme;
use hpipe_core::syntax::{LexerMode, Token, tokenize};
use hpipe_core::usage;
use hpipe_core::value::{self, SessionZone, Timestamp, Type};
use hpipe_execution::shuffle::{MAX_REDUCERS, estimate_reducer_count_with_limits};
use hpipe_storage::codec::Codec;
use hpipe_storage::format::StorageFormat;
use hpipe_storage::input::ReadOptions;
use hpipe_storage::output::Compression;
use hpipe_storage::table::Manifest;

use crate::properties::{Scope, validate_property};
use crate::storage_format::parse_columnar_codec;

#[derive(Clone)]
pub struct Settings {
    /// The variables and settings, keyed by qualified name, such as `hivevar:day`.
    values: BTreeMap<String, String>,
    /// The settings to which RESET returns.
    defaults: BTreeMap<String, String>,
    /// `--hash`: the hash function that assigns rows to buckets and reducers.
    pub hash_scheme: Option<HashScheme>,
    pub lenient: bool,
    pub strict: bool,
    pub statement_start_time: Timestamp,
    /// Whether the current statement mentions `INPUT__FILE__NAME`. Only then do its tables get that column.
    pub statement_reads_file_name: bool,
}

fn qualify_name(name: &str) -> String {
    if name.contains(':') { name.into() } else { format!("hiveconf:{name}") }
}

/// Returns the offset and the name of each `${name}`. As in Hive, a name has no space or `$`.
fn find_variables(text: &str) -> impl Iterator<Item = (usize, &str)> {
    text.match_indices("${").filter_map(|(offset, _)| {
        let remaining = &text[offset + 2..];
        let len = remaining.find(['}', '$', ' '])?;
        (len > 0 && remaining[len..].starts_with('}')).then_some((offset, &remaining[..len]))
    })
}

impl Settings {
    pub fn new(scheme: Option<HashScheme>, lenient: bool, strict: bool) -> Self {
        Self {
            values: BTreeMap::new(),
            defaults: BTreeMap::new(),
            hash_scheme: scheme,
            lenient,
            strict,
            statement_start_time: Timestamp::now(),
            statement_reads_file_name: false,
        }
    }

    /// Sets a variable or a setting from `assignment`, which has the form `name=value`.
    pub fn assign(&mut self, assignment: &str) -> Result<()> {
        let (name, value) =
            assignment.split_once('=').ok_or_else(|| usage!("expected NAME=VALUE, not {assignment}"))?;
        let name = name.trim().replace("mapred.reduce.tasks", "mapreduce.job.reduces");
        let name = qualify_name(&name);
        if let Some(setting) = name.strip_prefix("hiveconf:") {
            validate_property(setting, value.trim(), Scope::Setting)?;
        }
        self.values.insert(name, value.trim().into());
        self.find_time_zone()?;
        self.find_fixed_time().map(drop)
    }

    pub fn reset(&mut self) {
        self.values.retain(|name, _| !name.starts_with("hiveconf:"));
        self.values.extend(self.defaults.clone());
    }

    /// Makes RESET return to the current settings.
    pub fn keep_as_defaults(&mut self) {
        self.defaults = self.values.clone();
        self.defaults.retain(|name, _| name.starts_with("hiveconf:"));
    }

    pub fn get(&self, name: &str) -> Option<String> {
        match name.strip_prefix("env:") {
            Some(variable) => std::env::var(variable).ok(),
            None => self.values.get(&qualify_name(name)).cloned(),
        }
    }

    pub fn value_equals(&self, name: &str, expected: &str) -> bool {
        self.get(name).is_some_and(|actual| actual.eq_ignore_ascii_case(expected))
    }

    /// Returns `None` if `name` is unset or not positive. Hive uses -1 for an unset value.
    pub fn get_positive_integer(&self, name: &str) -> Result<Option<u64>> {
        let parse =
            |text: String| text.parse::<i64>().map_err(|_| usage!("{name} is {text:?}, which is not an integer"));
        Ok(self.get(name).map(parse).transpose()?.filter(|&number| number > 0).map(i64::unsigned_abs))
    }

    /// Replaces each `${name}` that has a value, recursively, stopping once the result exceeds `max_len` bytes.
    pub fn substitute_variables(&self, text: &str, max_len: usize) -> String {
        /// Hive's `hive.variable.substitute.depth`.
        const MAX_DEPTH: usize = 40;
        let mut text = text.to_owned();
        if self.value_equals("hive.variable.substitute", "false") {
            return text;
        }
        for _ in 0..MAX_DEPTH {
            let mut substituted = String::new();
            let mut copied_len = 0;
            for (offset, name) in find_variables(&text) {
                if let Some(value) = self.get(&format!("hivevar:{name}")).or_else(|| self.get(name))
                    && substituted.len() <= max_len
                {
                    substituted += &text[copied_len..offset];
                    substituted += &value;
                    copied_len = offset + name.len() + "${}".len();
                }
            }
            if copied_len == 0 {
                break;
            }
            text = substituted + &text[copied_len..];
        }
        text
    }

    /// Fails if `text` still contains a `${name}` after substitution. Hive would keep it as literal text, for example
    /// in a partition called `${day}`. Comments are exempt, as is the command after USING, whose variables belong to
    /// the user's script.
    pub fn reject_unset_variables(&self, text: &str) -> Result<()> {
        let mut variables = find_variables(text).peekable();
        if self.lenient || self.value_equals("hive.variable.substitute", "false") || variables.peek().is_none() {
            return Ok(());
        }
        let mut is_using_command = false;
        for (range, token) in tokenize(text, LexerMode::Script) {
            is_using_command &= matches!(token, Token::Quoted('\'' | '"', _));
            while let Some((offset, name)) = variables.next_if(|(offset, _)| *offset < range.end) {
                if range.contains(&offset) && !is_using_command {
                    let hint = match name.split_once(':') {
                        Some(("env", variable)) => format!("export {variable}"),
                        Some(("hiveconf", setting)) => format!("add --hiveconf {setting}=VALUE"),
                        _ => format!("add --hivevar {}=VALUE", name.trim_prefix("hivevar:")),
                    };
                    let name = name.trim_prefix("hivevar:");
                    return Err(usage!("the variable {name} has no value; {hint}").with_statement_offset(Some(offset)));
                }
            }
            is_using_command |= matches!(token, Token::Word(word) if word.eq_ignore_ascii_case("using"));
        }
        Ok(())
    }

    /// Whether the strict-mode check `setting_name` is enabled: by `--strict`, by `hive.mapred.mode=strict`, or, if
    /// `hive.mapred.mode` is unset, by the setting itself.
    pub fn is_check_enabled(&self, setting_name: &str) -> bool {
        self.strict
            || self.value_equals("hive.mapred.mode", "strict")
            || (self.get("hive.mapred.mode").is_none() && self.value_equals(setting_name, "true"))
    }

    /// Whether an integer in GROUP BY or ORDER BY is a column's position. `clause_setting` names the setting that
    /// controls this for the clause.
    pub fn has_position_aliases(&self, clause_setting: &str) -> bool {
        self.value_equals("hive.groupby.orderby.position.alias", "true") || !self.value_equals(clause_setting, "false")
    }

    /// The name of the session's time zone. `None` is UTC.
    pub fn find_time_zone(&self) -> Result<Option<String>> {
        let Some(name) = self.get("hive.local.time.zone") else { return Ok(None) };
        SessionZone::resolve_name(&name).map_err(|error| error.context("hive.local.time.zone").into_usage())
    }

    /// The value of `hive.test.currenttimestamp`, which overrides the current time. It is in the session's time zone.
    pub fn find_fixed_time(&self) -> Result<Option<Timestamp>> {
        let Some(text) = self.get("hive.test.currenttimestamp").filter(|text| !text.is_empty()) else {
            return Ok(None);
        };
        let time = value::parse(Type::Timestamp, text.as_bytes()).and_then(|time| time.as_timestamp());
        time.map(Some).ok_or_else(|| usage!("hive.test.currenttimestamp is {text:?}, which is not a timestamp"))
    }

    /// The format of a new table without `STORED AS`.
    pub fn get_default_storage_format(&self, is_external: bool) -> StorageFormat {
        let managed_format = self
            .get("hive.default.fileformat.managed")
            .filter(|name| !is_external && !name.eq_ignore_ascii_case("none"));
        let name = managed_format.or_else(|| self.get("hive.default.fileformat")).unwrap_or_default();
        StorageFormat::from_extension(&name.to_ascii_lowercase())
    }

    /// Returns `options` with the settings that affect a scan. A property in `manifest` overrides the setting.
    pub fn apply_to_scan(&self, options: ReadOptions, manifest: Option<&Manifest>) -> ReadOptions {
        let is_enabled = |name: &str| match manifest.and_then(|manifest| manifest.properties.get(name)) {
            Some(value) => value.eq_ignore_ascii_case("true"),
            None => self.value_equals(name, "true"),
        };
        ReadOptions {
            strict: self.is_check_enabled("hive.strict.checks.no.partition.filter"),
            reads_subdirectories: options.reads_subdirectories
                || is_enabled("mapred.input.dir.recursive")
                || is_enabled("mapreduce.input.fileinputformat.input.dir.recursive"),
            matches_columns_by_position: manifest.and_then(Manifest::get_positional_property).is_some_and(is_enabled),
            ..options
        }
    }

    /// The codec for a write to the table of `manifest`. `None` keeps the codec of the table's previous write.
    pub fn choose_compression(&self, manifest: &Manifest) -> Result<Option<Compression>> {
        let property_names: &[&str] = match manifest.format {
            StorageFormat::Parquet => &["parquet.compression"],
            StorageFormat::Avro => &["avro.output.codec"],
            StorageFormat::Orc => &["orc.compress", "hive.exec.orc.default.compress"],
            StorageFormat::Text | StorageFormat::Jsonl => {
                let codec = self.get_text_codec()?;
                // hpipe writes no LZO in a SequenceFile, where the codec changes only the size.
                let codec = if manifest.serde.is_sequence_file && codec == Some(Codec::Lzo) {
                    Some(Codec::Snappy)
                } else {
                    codec
                };
                return Ok(codec.map(|codec| Compression(Some(codec))));
            }
        };
        let codec = manifest
            .properties
            .get(property_names[0])
            .cloned()
            .or_else(|| property_names.iter().find_map(|name| self.get(name)));
        codec.map(|codec| parse_columnar_codec(&codec).map(Compression)).transpose()
    }

    pub fn choose_reducer_count(&self, input_bytes: u64) -> Result<u32> {
        let bytes_per_reducer = self.get_positive_integer("hive.exec.reducers.bytes.per.reducer")?;
        let estimate = estimate_reducer_count_with_limits(
            input_bytes,
            bytes_per_reducer,
            self.get_positive_integer("hive.exec.reducers.max")?,
        );
        Ok(self
            .get_positive_integer("mapreduce.job.reduces")?
            .map_or(estimate, |count| count.min(MAX_REDUCERS.into()) as u32))
    }

    /// The number of input bytes that one TRANSFORM process reads.
    pub fn get_split_size(&self) -> Result<usize> {
        let configured_size = self
            .get_positive_integer("mapreduce.input.fileinputformat.split.maxsize")?
            .or(self.get_positive_integer("mapred.max.split.size")?);
        Ok(configured_size.unwrap_or(256_000_000) as usize)
    }

    /// The codec for text output files. `None` means uncompressed.
    fn get_text_codec(&self) -> Result<Option<Codec>> {
        if !self.value_equals("hive.exec.compress.output", "true") {
            return Ok(None);
        }
        let class = self
            .get("mapreduce.output.fileoutputformat.compress.codec")
            .or(self.get("mapred.output.compression.codec"));
        let class = class.as_deref().unwrap_or("DefaultCodec");
        let codec = Codec::from_hadoop_class(class).filter(|&codec| codec != Codec::Lz4);
        codec
            .map(Some)
            .ok_or_else(|| usage!("the codec {} is not supported", class.rsplit('.').next().unwrap_or(class)))
    }
}
