//! DESCRIBE and SHOW PARTITIONS: `htable prices --partitions`

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::Parser;
use hpipe_cli::{Example, OutputTarget, ReadArgs, ResourceArgs, Tool};
use hpipe_core::error::Result;
use hpipe_core::failure;
use hpipe_core::runtime::resources::Resources;
use hpipe_execution::describe::describe_table;
use hpipe_execution::profile::profile_input;
use hpipe_storage::input::{Catalog, ColumnUse, Input, Location, PruningSpec, ReadOptions};
use hpipe_storage::output::{Output, OutputFormat, StagedOutput, WriteOptions};
use hpipe_storage::table;

/// Describe a table: its columns, partitions, buckets and skew
///
/// Shows a table's layout, and the files, rows and bytes of each partition and bucket, with bars
/// that show skew. -H, -d and the other input options describe a table that has no _table.json.
#[derive(Parser)]
pub struct Htable {
    /// The table's directory; with --profile, also a file or -
    #[arg(value_name = "INPUT", value_parser = hpipe_cli::location_parser(), required_unless_present_any = ["man", "completions"])]
    input: Option<PathBuf>,

    /// Print each column's type, NULLs, distinct count, range and most frequent values
    #[arg(long, conflicts_with_all = ["partitions", "verify", "recover"])]
    profile: bool,

    /// Print only the partitions, one per line, as a=1/b=2
    #[arg(long, conflicts_with_all = ["json", "verify"])]
    partitions: bool,

    /// Print the description as JSON
    #[arg(long)]
    json: bool,

    /// Check that every row is in its bucket and in order
    #[arg(long)]
    verify: bool,

    /// First complete the commit of a writer that crashed
    #[arg(long)]
    recover: bool,

    #[command(flatten)]
    read: ReadArgs,

    #[command(flatten)]
    resources: ResourceArgs,
}

impl Tool for Htable {
    const EXAMPLES: &[Example] = &[
        Example { description: "List the partitions", command: "htable prices --partitions" },
        Example { description: "See whether one bucket has most of the rows", command: "htable clicks" },
        Example { description: "Summarize an unknown file", command: "htable --profile -H orders.csv" },
    ];

    fn get_resource_args(&self) -> &ResourceArgs {
        &self.resources
    }

    fn get_output_target(&self) -> OutputTarget<'_> {
        OutputTarget::Stdout
    }

    fn run(&self, resources: &Resources) -> Result<StagedOutput> {
        let directory = self.input.clone().unwrap_or_default();
        let options = ReadOptions { strict: false, ..self.read.to_read_options()? };
        if self.profile {
            let location = if directory.as_os_str() == "-" { Location::Stdin } else { Location::Path(directory) };
            return self.print_profile(Catalog::list(&[location], &options, PruningSpec::default())?, resources);
        }
        if !hpipe_storage::store::is_directory(&directory)? {
            return Err(failure!("{}: not a table directory", directory.display()).hint("--profile describes a file"));
        }
        if self.recover {
            table::recover(&directory)?;
            table::remove_abandoned_uploads(&directory)?;
        }
        let catalog = Catalog::list(&[Location::Path(directory)], &options, PruningSpec::default())?;
        if self.partitions {
            let paths = catalog.tables[0].partitions_read.iter().map(|partition| partition.path.as_os_str().as_bytes());
            let lines: Vec<_> = paths.filter(|path| !path.is_empty()).flat_map(|path| [path, b"\n"]).collect();
            hpipe_cli::write_stdout(&lines.concat())?;
            return Ok(StagedOutput::Empty);
        }
        let description = describe_table(open_input(catalog)?, self.verify, resources)?;
        hpipe_cli::write_stdout(if self.json { description.to_json() } else { description.to_text() }.as_bytes())?;
        Ok(StagedOutput::Empty)
    }
}

impl Htable {
    fn print_profile(&self, catalog: Catalog, resources: &Resources) -> Result<StagedOutput> {
        let profile = profile_input(open_input(catalog)?, resources)?;
        if !self.json {
            let relation = profile.to_relation()?;
            let options = WriteOptions { format: Some(OutputFormat::Pretty), ..WriteOptions::default() };
            let output =
                Output::open(&options, (&relation.format, &relation.format.dialect), std::iter::empty(), resources)?;
            output.write(relation, resources)?.publish()?;
        }
        hpipe_cli::write_stdout(if self.json { profile.to_json() } else { profile.format_footer() }.as_bytes())?;
        Ok(StagedOutput::Empty)
    }
}

fn open_input(catalog: Catalog) -> Result<Input> {
    let input = Input::open(catalog, ColumnUse { references_any_column: true, column_names: Vec::new() })?;
    input.record_expected_bytes();
    Input::validate_text_options(&[&input])?;
    Ok(input)
}
