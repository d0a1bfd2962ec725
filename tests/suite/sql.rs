//! Runs the sqllogictest files in `tests/sql` through hql, under each configuration.

use sqllogictest::{DB, DBOutput, DefaultColumnType, Runner};

use crate::sandbox::{Sandbox, get_project_path};

/// Thresholds with which a few rows start threads, span blocks and bypass partial aggregation.
pub const SMALL_THRESHOLDS: &str = "serial_input_bytes=0,block_rows=3,aggregation_probe_rows=2,join_rows_per_thread=2,direct_index=0,partitioned_aggregation=0";
/// Changes the order of rows that a query leaves open.
pub const AGGREGATED_WINDOWS: &str = "min_aggregated_window_rows=0,serial_input_bytes=0,block_rows=3";
pub const UNOPTIMIZED: &str = "optimizer=0,runtime_filters=0,dictionaries=0,partitioned_aggregation=0";

struct Hql {
    sandbox: Sandbox,
    command: String,
}

impl DB for Hql {
    type Error = std::io::Error;
    type ColumnType = DefaultColumnType;

    fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>, Self::Error> {
        self.sandbox.write_file("statement", sql);
        let output = self.sandbox.run(&self.command);
        if output.status != 0 {
            return Err(std::io::Error::other(output.stderr));
        }
        let format_field = |field: &str| if field.is_empty() { "(empty)".into() } else { field.to_owned() };
        let text = String::from_utf8(output.stdout).unwrap();
        let rows = text.lines().map(|line| line.split('\t').map(format_field).collect()).collect();
        Ok(DBOutput::Rows { types: Vec::new(), rows })
    }
}

/// The files create their tables `STORED AS ${format}`.
fn run_files(format: &str, options: &str, tuning: &str) {
    let command = format!("HPIPE_TUNING={tuning} hql {options} --null-out NULL --hivevar format={format} -f statement");
    let paths = std::fs::read_dir(get_project_path("tests/sql")).unwrap().map(|entry| entry.unwrap().path());
    let paths = Vec::from_iter(paths.filter(|path| path.extension().is_some_and(|extension| extension == "slt")));
    assert!(!paths.is_empty());
    for path in paths {
        let mut runner = Runner::new(|| async { Ok(Hql { sandbox: Sandbox::new(), command: command.clone() }) });
        if let Err(error) = runner.run_file(path) {
            panic!("{error}");
        }
    }
}

#[test]
fn queries_pass_on_text() {
    run_files("TEXTFILE", "", "");
}

#[test]
fn queries_pass_on_parquet() {
    run_files("PARQUET", "", "");
}

#[test]
fn queries_pass_on_orc_with_one_thread() {
    run_files("ORC", "-j 1", "");
}

#[test]
fn queries_pass_with_small_thresholds() {
    run_files("PARQUET", "-j 8", SMALL_THRESHOLDS);
}

#[test]
fn queries_pass_with_aggregated_windows() {
    run_files("TEXTFILE", "-j 8", AGGREGATED_WINDOWS);
}

#[test]
fn queries_pass_when_spilling() {
    run_files("PARQUET", "-j 8 -S 200", "min_aggregated_window_rows=0");
}

#[test]
fn queries_pass_unoptimized() {
    run_files("PARQUET", "", UNOPTIMIZED);
}
