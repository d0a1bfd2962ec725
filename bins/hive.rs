//! hive: hql with the command line and the defaults of Hive.

use std::path::PathBuf;

use clap::Parser;
use hpipe_cli::{Example, OutputTarget, ResourceArgs, Tool};
use hpipe_core::error::Result;
use hpipe_core::runtime::resources::Resources;
use hpipe_sql::{Session, SessionOptions, Settings};
use hpipe_storage::output::{StagedOutput, WriteOptions};
use hpipe_storage::store::hadoop_config::{find_config_directory, read_site_file};

/// Run Hive scripts, with the options of Hive's command line
///
/// Reads hive-site.xml from HIVE_CONF_DIR or HIVE_HOME/conf, uses the machine's time zone, and prints NULL as Hive does.
/// hql has the other options.
#[derive(Parser)]
pub struct Hive {
    /// Run these statements
    #[arg(short = 'e', value_name = "SQL", allow_hyphen_values = true)]
    inline_scripts: Vec<String>,

    /// Run this script
    #[arg(short, value_name = "FILE")]
    files: Vec<PathBuf>,

    /// Run this script before all others
    #[arg(short, value_name = "FILE")]
    init_files: Vec<PathBuf>,

    /// Start in this database
    #[arg(long, value_name = "NAME")]
    database: Option<String>,

    /// Set ${hivevar:NAME}
    #[arg(short = 'd', long, visible_alias = "define", value_name = "NAME=VALUE")]
    hivevar: Vec<String>,

    /// Set one of Hive's settings
    #[arg(long, value_name = "NAME=VALUE")]
    hiveconf: Vec<String>,

    /// Show no progress
    #[arg(short = 'S', long)]
    silent: bool,

    /// Print each statement before it runs
    #[arg(short, long)]
    verbose: bool,

    #[arg(skip)]
    resources: ResourceArgs,
}

impl Tool for Hive {
    const EXAMPLES: &[Example] =
        &[Example { description: "One day of a nightly job", command: "hive -S -d day=2024-01-31 -f nightly.hql" }];

    fn get_resource_args(&self) -> &ResourceArgs {
        &self.resources
    }

    fn get_output_target(&self) -> OutputTarget<'_> {
        OutputTarget::Stdout
    }

    fn run(&self, resources: &Resources) -> Result<StagedOutput> {
        hpipe_core::runtime::cleanup::configure_next_publication(false, None)?;
        if self.silent {
            hpipe_cli::stop_progress();
        }
        let mut settings = Settings::new(None, false, false);
        settings.assign("hive.local.time.zone=LOCAL")?;
        if let Some(directory) = find_config_directory("HIVE_CONF_DIR", "HIVE_HOME", "conf") {
            let path = directory.join("hive-site.xml");
            let is_overridden =
                |name: &str| self.hiveconf.iter().any(|assignment| assignment.split('=').next() == Some(name));
            for (name, value) in read_site_file(&path)?.into_iter().filter(|(name, _)| !is_overridden(name)) {
                settings.assign(&format!("{name}={value}")).map_err(|error| error.context(path.display()))?;
            }
        }
        for assignment in self.hiveconf.iter().cloned().chain(self.hivevar.iter().map(|text| format!("hivevar:{text}")))
        {
            settings.assign(&assignment)?;
        }
        settings.keep_as_defaults();
        let options = SessionOptions {
            write_options: WriteOptions {
                null_marker: Some("NULL".into()),
                allows_ambiguous_values: true,
                ..WriteOptions::default()
            },
            echoes_statements: self.verbose,
            uses_default_file_system: true,
            ..SessionOptions::default()
        };
        let session = Session::new(settings, options, resources)?;
        crate::hql::run_session(
            session,
            self.database.as_deref(),
            [&self.init_files, &self.files],
            &self.inline_scripts,
        )
    }
}
