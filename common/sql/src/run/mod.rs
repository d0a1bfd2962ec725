//! Runs a script's statements, one after another.

mod alter;

mod common_subplans;
mod create;
mod drop;
mod insert;
mod load;
mod partitions;
mod scripts;
mod show;

use std::path::{Path, PathBuf};
use std::rc::Rc;

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::runtime::cleanup::{self, Guard};
use hpipe_core::runtime::resources::Resources;
use hpipe_core::usage;
use hpipe_engine::{Spark, analyze_locally, run_locally};
use hpipe_planner::{Scan, Statement};
use hpipe_storage::input::{Location, ReadOptions};
use hpipe_storage::output::{OutputFormat, Sink, StagedOutput, WriteOptions};
use hpipe_storage::store::{self, hadoop_config};

pub use self::scripts::Script;
use super::catalog::{Catalog, CatalogEntry, Committer, DirectoryCatalog, DryRunCatalog, ScratchDirectory};
use super::grammar::{Command, Query, TableName};
use super::location::parse_hadoop_path;
use super::resolve::Resolver;
use super::settings::Settings;
use super::user_functions::UserFunctions;
use super::warehouse::Warehouse;

const DEFAULT_WAREHOUSE: &str = "warehouse";

#[derive(Default)]
pub struct SessionOptions {
    /// `--warehouse`, which overrides `hive.metastore.warehouse.dir`.
    pub warehouse: Option<PathBuf>,
    /// The output options for query results.
    pub write_options: WriteOptions,
    /// `None` if statements run locally.
    pub spark: Option<Spark>,
    /// The value of `--keep-failed`.
    pub failed_input_directory: Option<PathBuf>,
    pub is_dry_run: bool,
    /// Whether each statement is printed before it runs.
    pub echoes_statements: bool,
    /// Whether a path with no scheme is in `fs.defaultFS` even without a metastore.
    pub uses_default_file_system: bool,
}

pub struct Session<'a> {
    settings: Settings,
    warehouse: Warehouse,
    write_options: WriteOptions,
    spark: Option<Spark>,
    failed_input_directory: Option<PathBuf>,
    is_dry_run: bool,
    echoes_statements: bool,
    uses_default_file_system: bool,
    resources: &'a Resources,
    scratch: Rc<ScratchDirectory>,
    committer: Rc<Committer>,
    /// The files that ADD FILE has registered.
    added_files: Vec<PathBuf>,
    /// The directories of those that have been downloaded.
    download_guards: Vec<Guard>,
    /// The staged file of `-o`, which is published only after the whole script has succeeded.
    staged_result: Option<StagedOutput>,
    source_depth: usize,
    functions: UserFunctions,
    /// Whether EXIT or QUIT has run, after which all statements are skipped.
    pub(crate) has_exited: bool,
}

/// Parses a path of a statement. If `uses_default_file_system`, one with no scheme is in `fs.defaultFS`.
fn parse_path(text: &str, settings: &Settings, uses_default_file_system: bool) -> Result<PathBuf> {
    let file_system = match settings.get("fs.defaultFS") {
        _ if !uses_default_file_system => None,
        None => hadoop_config::find_default_file_system()?,
        configured => configured,
    };
    parse_hadoop_path(text, file_system.as_deref())
}

#[cfg(feature = "metastore")]
fn open_metastore(urls: &str, options: ReadOptions, committer: Rc<Committer>) -> Result<Box<dyn Catalog>> {
    Ok(Box::new(super::catalog::Metastore::new(urls, options, committer)?))
}

#[cfg(not(feature = "metastore"))]
fn open_metastore(_: &str, _: ReadOptions, _: Rc<Committer>) -> Result<Box<dyn Catalog>> {
    Err(usage!("this build has no metastore client; install hpipe with the feature `metastore`"))
}

impl<'a> Session<'a> {
    pub fn new(settings: Settings, options: SessionOptions, resources: &'a Resources) -> Result<Self> {
        let SessionOptions { write_options, mut spark, failed_input_directory, is_dry_run, echoes_statements, .. } =
            options;
        let metastore_urls = settings.get("hive.metastore.uris").filter(|urls| !urls.is_empty());
        let uses_default_file_system = options.uses_default_file_system || metastore_urls.is_some();
        let warehouse_directory =
            match (options.warehouse, settings.get("hive.metastore.warehouse.dir").filter(|path| !path.is_empty())) {
                (Some(_), _) if metastore_urls.is_some() => {
                    return Err(usage!("--warehouse does not apply with a metastore, which has each table's location"));
                }
                (Some(directory), _) => directory,
                (None, Some(path)) if metastore_urls.is_none() => {
                    parse_path(&path, &settings, uses_default_file_system)?
                }
                _ => DEFAULT_WAREHOUSE.into(),
            };
        // On Spark, executors read temporary tables, so the scratch directory must be on shared storage.
        let (scratch_parent, is_scratch_private) = match &mut spark {
            Some(spark) => {
                let default_directory = match &metastore_urls {
                    Some(_) => parse_path("/tmp", &settings, true)?,
                    None => warehouse_directory.clone(),
                };
                spark.options.default_scratch_directory = Some(default_directory.clone());
                spark
                    .options
                    .scratch_directory
                    .clone()
                    .map_or((default_directory, true), |directory| (directory, false))
            }
            None => (resources.spill_directory.to_path_buf(), true),
        };
        let read_options = ReadOptions {
            lenient: settings.lenient,
            spill_directory: Some(resources.spill_directory.to_path_buf()),
            ..ReadOptions::default().for_sql()
        };
        let committer = Rc::<Committer>::default();
        let scratch = Rc::new(ScratchDirectory::new(warehouse_directory.clone(), scratch_parent, is_scratch_private));
        let catalog = match &metastore_urls {
            Some(urls) => open_metastore(urls, read_options.clone(), committer.clone())?,
            None => {
                Box::new(DirectoryCatalog::for_warehouse(warehouse_directory, read_options.clone(), committer.clone()))
            }
        };
        let warehouse = if is_dry_run {
            Warehouse::new(
                Box::new(DryRunCatalog::new(Some(catalog), read_options.clone())),
                Box::new(DryRunCatalog::new(None, read_options)),
            )
        } else {
            Warehouse::new(
                catalog,
                Box::new(DirectoryCatalog::for_temporary_tables(scratch.clone(), read_options, committer.clone())),
            )
        };
        Ok(Self {
            settings,
            warehouse,
            write_options,
            spark,
            failed_input_directory,
            is_dry_run,
            echoes_statements,
            uses_default_file_system,
            resources,
            scratch,
            committer,
            added_files: Vec::new(),
            download_guards: Vec::new(),
            staged_result: None,
            source_depth: 0,
            functions: UserFunctions::default(),
            has_exited: false,
        })
    }

    fn parse_path(&self, text: &str) -> Result<PathBuf> {
        parse_path(text, &self.settings, self.uses_default_file_system)
    }

    /// Registers the file or table directory `path` as the table `name`. A stream is copied to a scratch file, since a
    /// script may read it more than once.
    pub fn add_table(&mut self, name: &str, path: &Path, options: ReadOptions) -> Result<()> {
        let is_stdin = path.as_os_str() == "-";
        let mut options = ReadOptions { strict: false, ..options };
        let mut path = store::parse_location(path.into())?;
        let is_stream = |path: &Path| {
            path.metadata().map(|metadata| !metadata.is_file() && !metadata.is_dir()).context(path.display())
        };
        if is_stdin || (!store::is_remote(&path) && is_stream(&path)?) {
            let copied_stream_name = Some(if is_stdin { "stdin".into() } else { path.display().to_string() });
            let spool_path = self.scratch.allocate_file()?;
            let scan = Scan::new(vec![if is_stdin { Location::Stdin } else { Location::Path(path) }], options.clone());
            let write_options = WriteOptions {
                path: Some(spool_path.clone()),
                format: Some(OutputFormat::Typed),
                ..WriteOptions::default()
            };
            run_locally(Statement::new(scan.into(), write_options), self.resources)?.publish()?;
            path = spool_path;
            options = ReadOptions { lenient: options.lenient, copied_stream_name, ..ReadOptions::default() };
        }
        match self.warehouse.command_line_tables.insert(name.to_lowercase(), (path, options.for_sql())) {
            Some(_) => {
                Err(usage!("--table names {name} twice; to read several files as one table, pass their directory"))
            }
            None => Ok(()),
        }
    }

    pub fn use_database(&mut self, name: String) -> Result<()> {
        self.warehouse.get_database(&name)?;
        self.warehouse.current_database = name;
        Ok(())
    }

    /// Returns the tables of the current database, and the columns of those whose names are among `words`.
    pub fn list_names(&self, words: &[&str]) -> Result<Vec<String>> {
        let database = &self.warehouse.current_database;
        let mut names = self.warehouse.list_tables(database)?;
        for name in names.clone().into_iter().filter(|name| words.contains(&name.as_str())) {
            match self.warehouse.get_entry(&TableName { database: None, name, offset: None }, database)?.entry {
                CatalogEntry::Table(table) => {
                    names.extend(table.list_columns()?.into_iter().filter_map(|column| column.name))
                }
                CatalogEntry::View(view) => names.extend(view.columns),
            }
        }
        Ok(names)
    }

    pub fn finish(self) -> Result<StagedOutput> {
        cleanup::configure_next_publication(true, None)?;
        Ok(self.staged_result.unwrap_or(StagedOutput::Empty))
    }

    fn run_command(&mut self, command: Command) -> Result<()> {
        hpipe_core::value::SessionZone::set(self.settings.find_time_zone()?)?;
        match command {
            Command::Query(query) => self.plan_query(&query).and_then(|statement| self.print_result(statement)),
            Command::Insert(inserts) => self.run_inserts(&inserts),
            Command::Explain { command, is_analyze } => self.explain_command(*command, is_analyze),
            Command::Load { path, is_local, target } => self.load_data(&path, is_local, &target),
            Command::CreateTable(table) => self.create_table(&table),
            Command::CreateView(view) => self.create_view(*view),
            Command::CreateDatabase { name, comment, location, properties, on_conflict } => {
                self.create_database(&name, (comment, location), properties, on_conflict)
            }
            Command::AlterDatabase { name, location, properties } => {
                self.warehouse.get_database(&name)?;
                let location = location.map(|location| self.parse_path(&location)).transpose()?;
                self.warehouse.persistent.alter_database(&name, &|database| {
                    database.location = location.clone().or(database.location.take());
                    database.properties.extend(properties.clone());
                })
            }
            Command::CreateMacro { name, parameters, body } => self.functions.create_macro(name, parameters, &body),
            Command::CreateFunction { name, class } => {
                self.functions.create_java_function(name, class);
                Ok(())
            }
            Command::CreateScriptFunction { name, return_type, command } => {
                self.functions.create_script_function(name, return_type, command);
                Ok(())
            }
            Command::DropFunction { name, is_macro, has_if_exists } => {
                let is_allowed = self.functions.remove(&name, is_macro) || self.ignores_missing(has_if_exists);
                if is_allowed { Ok(()) } else { Err(usage!("no function is called {name}")) }
            }
            Command::Drop { name, is_view, has_if_exists } => self.drop_entry(&name, is_view, has_if_exists),
            Command::DropDatabase { name, has_if_exists, cascades } => {
                self.drop_database(&name, has_if_exists, cascades)
            }
            Command::Use(name) => self.use_database(name),
            Command::Truncate(name, values) => self.truncate_table(&name, &values),
            Command::Alter(name, action) => self.alter_table(&name, action),
            Command::Show(command) => self.run_show(command),
            Command::CheckTableExists(name) => {
                self.warehouse.get_entry(&name, &self.warehouse.current_database).map(drop)
            }
        }
    }

    fn execute_statement(&self, statement: Statement) -> Result<StagedOutput> {
        /// Smaller than TRANSFORM's default split size, so that a table of a few gigabytes keeps many cores busy.
        const MAX_SPLIT_BYTES: usize = 64 << 20;
        match &self.spark {
            Some(spark) => spark.run(statement, self.settings.get_split_size()?.min(MAX_SPLIT_BYTES), self.resources),
            None => run_locally(statement, self.resources),
        }
    }

    fn create_resolver(&self) -> Resolver<'_> {
        Resolver::new(&self.warehouse, &self.settings, &self.functions)
    }

    fn build_statement(&self, plan: hpipe_planner::Plan, write_options: WriteOptions) -> Statement {
        let mut statement = Statement::new(plan, write_options);
        statement.script_files =
            if statement.plan.collect_scripts().is_empty() { Vec::new() } else { self.added_files.clone() };
        for script in statement.plan.collect_scripts() {
            script.failed_input_directory.clone_from(&self.failed_input_directory);
        }
        statement
    }

    fn plan_query(&self, query: &Query) -> Result<Statement> {
        let mut resolver = self.create_resolver();
        let relation = resolver.resolve_for_printing(query)?;
        let has_header = self.write_options.has_header || self.settings.value_equals("hive.cli.print.header", "true");
        Ok(self.build_statement(
            resolver.build_plan(relation, !self.write_options.is_binary())?,
            WriteOptions { has_header, ..self.write_options.clone() },
        ))
    }

    /// Resolves `statement` against its inputs and its target, without running it.
    fn validate_statement(&self, statement: Statement) -> Result<()> {
        statement.open(None)?.bind().map(drop)
    }

    fn print_result(&mut self, statement: Statement) -> Result<()> {
        if self.is_dry_run {
            return self.validate_statement(statement);
        }
        if self.staged_result.is_some() {
            return Err(usage!("-o accepts the result of only one query, but the script has more"));
        }
        let staged_output = self.execute_statement(statement)?;
        if self.write_options.path.is_none() {
            return staged_output.publish();
        }
        self.staged_result = Some(staged_output);
        self.committer.has_unpublished_output.set(true);
        Ok(())
    }

    fn explain_command(&mut self, command: Command, is_analyze: bool) -> Result<()> {
        let statements = match command {
            Command::Query(query) => vec![self.plan_query(&query)?],
            Command::Insert(inserts) => {
                self.plan_inserts(&inserts)?.into_iter().map(|(statement, _)| statement).collect()
            }
            Command::CreateTable(ref table) if let Some(query) = &table.query => vec![self.plan_query(query)?],
            _ => return Err(usage!("EXPLAIN requires a query, an INSERT or a CREATE TABLE AS")),
        };
        let stdout = Sink::open(None, std::iter::empty())?;
        for statement in statements {
            let description = match (is_analyze && !self.is_dry_run, &self.spark) {
                (false, _) => statement.open(None)?.bind()?.explain(),
                (true, None) => analyze_locally(statement, self.resources)?,
                (true, Some(_)) => return Err(usage!("EXPLAIN ANALYZE needs the local engine")),
            };
            stdout.as_destination(None).write(description.to_string().as_bytes())?;
        }
        Ok(())
    }
}
