//! hql: run Hive scripts.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use clap::Parser;
use hpipe_cli::{Example, OutputArgs, OutputTarget, ReadArgs, ResourceArgs, Tool, location_parser};
use hpipe_core::error::{Result, ResultExt};
use hpipe_core::key::hash::HashScheme;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::usage;
use hpipe_sql::{Script, Session, SessionOptions, Settings};
use hpipe_storage::output::{OutputFormat, StagedOutput};

/// Run Hive scripts, with no JVM
///
/// Runs each -f and then each -e, or else standard input, and stops at the first failure. On a terminal it is a shell.
/// Tables are directories in the warehouse, which the other tools share, or those of a metastore. The input options
/// describe the files of --table.
#[derive(Parser)]
pub struct Hql {
    /// Run these statements
    #[arg(short = 'e', long = "execute", value_name = "SQL", allow_hyphen_values = true)]
    inline_scripts: Vec<String>,

    /// Run this script
    #[arg(short, long = "file", value_name = "FILE")]
    files: Vec<PathBuf>,

    /// Accepted only to report that a script needs -f.
    #[arg(hide = true)]
    unexpected_argument: Option<String>,

    /// Run this script before all others, such as one that defines macros
    #[arg(short, long = "init", value_name = "FILE", hide_short_help = true)]
    init_files: Vec<PathBuf>,

    /// The directory that holds the tables [default: warehouse]
    #[arg(long, value_name = "DIR", value_parser = location_parser())]
    warehouse: Option<PathBuf>,

    /// Use the tables of this Hive Metastore, such as thrift://host:9083
    #[arg(long, value_name = "URL")]
    metastore: Option<String>,

    /// Resolve every statement, but run none and write nothing
    #[arg(long, hide_short_help = true)]
    dry_run: bool,

    /// Register a file, a table directory or - as a table
    #[arg(long = "table", value_name = "NAME=PATH")]
    tables: Vec<String>,

    /// Start in this database
    #[arg(long, value_name = "NAME", hide_short_help = true)]
    database: Option<String>,
    /// Set ${hivevar:NAME}
    #[arg(long, alias = "define", value_name = "NAME=VALUE")]
    hivevar: Vec<String>,

    /// Set one of Hive's settings
    #[arg(long, value_name = "NAME=VALUE")]
    hiveconf: Vec<String>,

    /// The hash function that assigns rows to buckets and reducers [default: hive]
    #[arg(long, value_name = "SCHEME", hide_short_help = true)]
    hash: Option<HashScheme>,

    /// Save the input of a TRANSFORM script that fails in DIR, with a command that replays it
    #[arg(long, value_name = "DIR", value_parser = hpipe_cli::local_path_parser(), hide_short_help = true)]
    keep_failed: Option<PathBuf>,

    #[command(flatten)]
    engine: hpipe_cli::EngineArgs,
    #[command(flatten)]
    read: ReadArgs,

    #[command(flatten)]
    output: OutputArgs,

    #[command(flatten)]
    resources: ResourceArgs,
}

impl Tool for Hql {
    const EXAMPLES: &[Example] = &[
        Example { description: "One day of a nightly job", command: "hql -f nightly.hql --hivevar day=2024-01-31" },
        Example {
            description: "A query on a file",
            command: "hql -H --table t=clicks.csv -e 'SELECT user, count(*) FROM t GROUP BY user'",
        },
    ];

    fn get_resource_args(&self) -> &ResourceArgs {
        &self.resources
    }

    fn get_attempt_directory(&self) -> Option<&Path> {
        self.engine.task.as_deref()
    }

    fn get_output_target(&self) -> OutputTarget<'_> {
        self.output.get_output_target()
    }

    fn run(&self, resources: &Resources) -> Result<StagedOutput> {
        if let Some(argument) = &self.unexpected_argument {
            return Err(usage!("unexpected argument {argument:?}").hint("give a script with -f, or statements with -e"));
        }
        hpipe_core::runtime::cleanup::configure_next_publication(false, None)?;

        let mut settings = Settings::new(self.hash, self.read.lenient, self.read.strict);
        for assignment in &self.hiveconf {
            settings.assign(assignment)?;
        }
        if let Some(zone) = &self.resources.time_zone {
            settings.assign(&format!("hive.local.time.zone={zone}"))?;
        }
        if let Some(urls) = &self.metastore {
            settings.assign(&format!("hive.metastore.uris={urls}"))?;
        }
        for assignment in &self.hivevar {
            settings.assign(&format!("hivevar:{assignment}"))?;
        }
        let spark = self.engine.create_spark_engine(&self.resources, None)?;
        let reads_script_from_stdin = self.files.is_empty() && self.inline_scripts.is_empty();
        let is_interactive = reads_script_from_stdin && std::io::stdin().is_terminal();
        if is_interactive && self.resources.rejects.is_some() {
            return Err(usage!("--rejects needs a script; add -e or -f"));
        }
        let mut write_options = self.output.to_write_options(&self.read);
        write_options.allows_ambiguous_values = self.read.lenient;
        if is_interactive && write_options.path.is_none() && std::io::stdout().is_terminal() {
            write_options.format.get_or_insert(OutputFormat::Pretty);
        }
        let options = SessionOptions {
            warehouse: self.warehouse.clone(),
            write_options,
            spark,
            failed_input_directory: self.keep_failed.clone(),
            is_dry_run: self.dry_run,
            ..SessionOptions::default()
        };
        let mut session = Session::new(settings, options, resources)?;
        for table in &self.tables {
            let (name, path) = table.split_once('=').ok_or_else(|| usage!("--table takes NAME=PATH, not {table}"))?;
            if path == "-" && reads_script_from_stdin {
                return Err(usage!("standard input cannot be both a table and the script; add -e or -f"));
            }
            session.add_table(name, Path::new(path), self.read.to_read_options()?)?;
        }
        run_session(session, self.database.as_deref(), [&self.init_files, &self.files], &self.inline_scripts)
    }
}

/// Runs the files of `-i` and `-f` and then `inline_scripts`, or else standard input after the files of `-i`.
pub fn run_session(
    mut session: Session,
    database: Option<&str>,
    [init_files, files]: [&[PathBuf]; 2],
    inline_scripts: &[String],
) -> Result<StagedOutput> {
    if let Some(database) = database {
        session.use_database(database.to_lowercase())?;
    }
    let mut scripts = init_files.iter().chain(files).map(|path| Script::read(path)).collect::<Result<Vec<_>>>()?;
    scripts.extend(inline_scripts.iter().map(|text| Script { name: "-e".into(), text: text.clone() }));
    let reads_stdin = files.is_empty() && inline_scripts.is_empty();
    let is_interactive = reads_stdin && std::io::stdin().is_terminal();
    if reads_stdin && !is_interactive {
        scripts
            .push(Script { name: "stdin".into(), text: std::io::read_to_string(std::io::stdin()).context("stdin")? });
    }
    session.run_scripts(&scripts, !is_interactive)?;
    if is_interactive {
        hpipe_cli::stop_progress();
        hpipe_sql::run_shell(&mut session)?;
    }
    session.finish()
}
