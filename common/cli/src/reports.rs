//! What a run reports besides its output: the files of `--stats` and `--rejects`, and the counts on stderr.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use hpipe_core::error::{Error, Result, ResultExt, pluralize};
use hpipe_core::row::rejects::{self, RejectedRow};
use hpipe_core::runtime::stats::{STATS, print_diagnostic};
use hpipe_core::runtime::{cleanup, lock};
use hpipe_core::usage;
use hpipe_storage::output::{Sink, StagedOutput};
use hpipe_storage::store::{FileIdentity, find_metadata, is_remote};

use crate::ResourceArgs;

const DEFAULT_MAX_REJECTS: usize = 1000;

pub struct Reports<'a> {
    stats_file: Option<Sink>,
    rejects_file: Option<(Sink, &'a Path)>,
}

impl<'a> Reports<'a> {
    /// Opens the files before the run, so that an invalid path fails early.
    pub fn open(args: &'a ResourceArgs) -> Result<Self> {
        let open_file = |path: &Path| Sink::open(Some(path), std::iter::empty());
        if args.stats.is_some() {
            STATS.enable_details();
        }
        if args.rejects.is_some() {
            rejects::enable(args.max_rejects.unwrap_or(DEFAULT_MAX_REJECTS));
        }
        Ok(Self {
            stats_file: args.stats.as_deref().map(open_file).transpose()?,
            rejects_file: args.rejects.as_deref().map(|path| open_file(path).map(|file| (file, path))).transpose()?,
        })
    }

    /// Publishes the reports, and the output if the run has succeeded.
    pub fn publish_with(mut self, result: Result<StagedOutput>) -> Result<()> {
        let stats_result = self.write_stats(result.as_ref().err());
        let result = match result {
            // The rejected rows come first, so that an output never exists without them.
            Ok(output) => stats_result.clone().and_then(|()| self.publish_rejects()).and_then(|()| output.publish()),
            // The tables that a failed script has already committed lack the rejected rows too.
            Err(error) if cleanup::has_commit_report() => self.publish_rejects().and(Err(error)),
            Err(error) => Err(error),
        };
        if let Some(Err(error)) = self.stats_file.map(|file| stats_result.and_then(|()| file.publish()))
            && result.is_ok()
        {
            print_diagnostic(format_args!("warning: the result is published, but its statistics are not: {error}"));
        }
        result.inspect(|()| print_counters())
    }

    fn write_stats(&self, error: Option<&Error>) -> Result<()> {
        let Some(file) = &self.stats_file else { return Ok(()) };
        STATS.finish(error);
        file.as_destination(None).write((serde_json::to_string_pretty(&*STATS).context("--stats")? + "\n").as_bytes())
    }

    fn publish_rejects(&mut self) -> Result<()> {
        let Some((file, path)) = self.rejects_file.take() else { return Ok(()) };
        validate_not_an_input(path)?;
        let rows = rejects::list_rows();
        file.as_destination(None).write(rows.iter().map(format_rejected_row).collect::<String>().as_bytes())?;
        file.publish()?;
        if !rows.is_empty() {
            print_diagnostic(format_args!("rejected {}; see {}", pluralize(rows.len(), "row"), path.display()));
        }
        Ok(())
    }
}

fn validate_not_an_input(rejects_path: &Path) -> Result<()> {
    let Some(existing) = find_metadata(rejects_path)?.filter(|metadata| metadata.is_file()) else { return Ok(()) };
    for name in rejects::list_files().iter().filter(|name| !name.starts_with("--from ") && !is_remote(name.as_ref())) {
        let input = find_metadata(if name == "stdin" { "/dev/stdin" } else { name }.as_ref())?;
        if input.is_some_and(|input| FileIdentity::from(&input) == FileIdentity::from(&existing)) {
            return Err(usage!("--rejects {} would replace an input", rejects_path.display()));
        }
    }
    Ok(())
}

/// JSON cannot represent bytes that are not UTF-8, so such a row is also given in Base64.
fn format_rejected_row(RejectedRow { file_name, line_number, error, raw_row }: &RejectedRow) -> String {
    let [file, error, row] = [file_name, error, &*String::from_utf8_lossy(raw_row)].map(serde_json::Value::from);
    let base64_member = match std::str::from_utf8(raw_row) {
        Ok(_) => String::new(),
        Err(_) => format!(r#","row_base64":"{}""#, BASE64_STANDARD.encode(raw_row)),
    };
    format!(r#"{{"file":{file},"line":{line_number},"error":{error},"row":{row}{base64_member}}}"#) + "\n"
}

fn print_counters() {
    for (group, counters) in &*lock(&STATS.counters) {
        for (name, amount) in counters {
            print_diagnostic(format_args!("counter {group},{name}: {amount}"));
        }
    }
    let lenient_counts = [
        (STATS.lenient_values.get(), "missing or unparsable value"),
        (STATS.lenient_rows.get(), "short or long row"),
        (STATS.lenient_outputs.get(), "ambiguous output value"),
    ];
    let descriptions: Vec<_> = lenient_counts
        .into_iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, noun)| pluralize(count, noun))
        .collect();
    if !descriptions.is_empty() {
        print_diagnostic(format_args!("--lenient accepted {}", descriptions.join(" and ")));
    }
}
