//! A script's specification, and the script bound to its input and output formats.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hpipe_core::error::{Error, Result};
use hpipe_core::row::{Dialect, Format, Schema};
use serde::{Deserialize, Serialize};

/// The output schema of a script, as declared by `--as`.
#[derive(Clone, Serialize, Deserialize)]
pub enum DeclaredSchema {
    SameAsInput,
    Columns(Schema),
}

impl DeclaredSchema {
    pub fn parse(text: &str) -> Result<Self> {
        if text.trim() == "*" { Ok(Self::SameAsInput) } else { Schema::parse(text).map(Self::Columns) }
    }
}

/// A script's command and options, before it is bound to an input format.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ScriptSpec {
    /// The dialects of the script's stdin and stdout. If `None`, both are derived from the dialect of the input rows.
    pub dialects: Option<[Dialect; 2]>,
    pub command: String,
    pub declared_schema: Option<DeclaredSchema>,
    /// Whether the script may exit without reading all of its input.
    pub allow_partial: bool,
    pub timeout: Option<Duration>,
    pub retries: u32,
    /// The directory that holds only the files of `--file`. It is prepended to `PATH`.
    pub files_directory: Option<PathBuf>,
    /// Whether `files_directory` is the working directory. Otherwise the script inherits that of this process.
    pub runs_in_files_directory: bool,
    /// The value of `--keep-failed`.
    pub failed_input_directory: Option<PathBuf>,
    /// For a script function: the number of leading input columns that are its arguments.
    pub function_argument_count: Option<usize>,
}

impl ScriptSpec {
    pub fn bind_input(&self, input: &Format) -> Arc<Script> {
        let schema = match &self.declared_schema {
            Some(DeclaredSchema::SameAsInput) => {
                let mut schema = Schema { is_exact: !input.schema.columns.is_empty(), ..input.schema.clone() }
                    .without_source_header();
                schema.reset_json();
                schema
            }
            Some(DeclaredSchema::Columns(schema)) => schema.clone(),
            None => Schema::default(),
        };
        let [stdin_dialect, stdout_dialect] =
            self.dialects.clone().unwrap_or_else(|| [input.dialect.for_scripts(), input.dialect.for_scripts()]);
        let output = Format { schema, dialect: stdout_dialect, ..input.clone() };
        let mut input_format = input.clone();
        let function_result_format = self.function_argument_count.map(|argument_count| {
            input_format.schema.columns.truncate(argument_count);
            let schema = Schema::exact([&input.schema.columns[..], &output.schema.columns].concat());
            Format { schema, dialect: Dialect::lossless(), ..input.clone() }
        });
        Arc::new(Script {
            spec: self.clone(),
            input_format,
            function_result_format,
            stdin_dialect,
            output_format: output,
            first_failure: Mutex::new(None),
        })
    }
}

/// A command, with the formats of the rows that it reads and writes.
pub struct Script {
    pub spec: ScriptSpec,
    pub input_format: Format,
    /// The dialect of the rows written to the command's stdin.
    pub stdin_dialect: Dialect,
    pub output_format: Format,
    /// For a script function: the format of the input rows with the script's result after them.
    pub function_result_format: Option<Format>,
    /// The first error that was not retried. Once it is set, the script's other processes are stopped.
    pub(super) first_failure: Mutex<Option<Error>>,
}

/// Quotes `text`, if necessary, so that the shell parses it as one word.
pub fn quote_shell_word(text: &str) -> String {
    let is_shell_safe =
        !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.,:/=@+".contains(&byte));
    if is_shell_safe { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
