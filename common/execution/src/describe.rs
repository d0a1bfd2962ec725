//! The `htable` report: a table's sizes, and verification of its bucketing and sort order.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hpipe_core::error::{Result, pluralize};
use hpipe_core::failure;
use hpipe_core::key::KeyEncoder;
use hpipe_core::key::hash::RowHasher;
use hpipe_core::row::{Column, Projection, Stream};
use hpipe_core::runtime::parallel;
use hpipe_core::runtime::resources::{Resources, get_open_file_budget};
use hpipe_storage::input::{Input, SourceReader};
use hpipe_storage::table::{Manifest, describe_columns};
use serde::Serialize;

use crate::sort::validate_order;

#[derive(Serialize)]
pub struct TableReport {
    /// The table's `_table.json`, if it has one.
    #[serde(rename = "description")]
    manifest: Option<Manifest>,
    columns: Vec<Column>,
    partition_columns: Vec<Column>,
    #[serde(flatten)]
    total: SizeTotals,
    partitions: Vec<NamedSize>,
    buckets: Vec<NamedSize>,
}

#[derive(Default, Clone, Copy, Serialize)]
struct SizeTotals {
    files: u64,
    rows: u64,
    bytes: u64,
}

#[derive(Serialize)]
struct NamedSize {
    name: String,
    #[serde(flatten)]
    size: SizeTotals,
}

impl SizeTotals {
    fn add(&mut self, other: Self) {
        *self = Self { files: self.files + other.files, rows: self.rows + other.rows, bytes: self.bytes + other.bytes };
    }
}

/// Reads every file of one table. If `verify` is set, fails at the first row that is in the wrong bucket or out of
/// order.
pub fn describe_table(mut input: Input, verify: bool, resources: &Resources) -> Result<TableReport> {
    let readers = input.create_source_readers();
    let table = &input.catalog.tables[0];
    if verify && table.manifest.is_none() {
        return Err(failure!(
            "{}: there is no _table.json, so no buckets or order to verify",
            table.directory.display()
        ));
    }
    let manifest_to_verify = if verify { table.manifest.as_ref() } else { None };
    let thread_count = resources.thread_count.min(get_open_file_budget() / 2).max(1);
    let resource_shares = resources.divide_among(readers.len());
    let sizes = parallel::map(thread_count, readers, |reader| {
        let bytes = reader.source.size.unwrap_or(0);
        let row_count = AtomicU64::new(0);
        let file_resources = resource_shares.for_task();
        read_and_verify(reader.without_partition_columns(), manifest_to_verify, &file_resources)?.for_each(
            &file_resources,
            (),
            |batch, _| {
                row_count.fetch_add(batch.block.len() as u64, Relaxed);
                Ok(())
            },
        )?;
        Ok(SizeTotals { files: 1, rows: row_count.into_inner(), bytes })
    })?;
    if let Some(manifest) = manifest_to_verify.filter(|manifest| manifest.files_in_order) {
        for sources in input.catalog.sources.chunk_by(|a, b| a.partition == b.partition) {
            let mut readers = sources
                .iter()
                .map(|source| SourceReader::new(input.layout.clone(), source.clone()))
                .collect::<Vec<_>>()
                .into_iter();
            let reader_resources = resources.clone();
            let rows =
                Stream::concat_lazily(move || readers.next().map(|reader| reader.read(&reader_resources)).transpose());
            validate_order(rows, Arc::new(KeyEncoder::for_sort(input.format(), &manifest.sort_keys)), false)
                .drain(&resources.with_threads(thread_count))?;
        }
    }

    let mut partitions: BTreeMap<&Path, SizeTotals> =
        table.partitions_read.iter().map(|partition| (&*partition.path, SizeTotals::default())).collect();
    let mut total = SizeTotals::default();
    let mut buckets = BTreeMap::<String, SizeTotals>::new();
    for (source, size) in input.catalog.sources.iter().zip(sizes) {
        let path = source.path().and_then(|path| path.strip_prefix(&table.directory).ok()).unwrap_or(Path::new(""));
        total.add(size);
        partitions.entry(path.parent().unwrap_or(path)).or_default().add(size);
        let bucket = source.reducer.map(|reducer| format!("{reducer:06}"));
        if let Some(bucket) = bucket.or_else(|| source.partition.is_empty().then(|| path.display().to_string())) {
            buckets.entry(bucket).or_default().add(size);
        }
    }
    let mut columns = input.format().schema.columns.clone();
    let partition_columns = columns.split_off(input.layout.data_column_count);
    if partition_columns.is_empty() {
        partitions.clear();
    }
    Ok(TableReport {
        manifest: table.manifest.clone(),
        partitions: partitions
            .into_iter()
            .map(|(path, size)| NamedSize { name: path.display().to_string(), size })
            .collect(),
        buckets: buckets.into_iter().map(|(name, size)| NamedSize { name, size }).collect(),
        columns,
        partition_columns,
        total,
    })
}

fn read_and_verify(reader: SourceReader, manifest: Option<&Manifest>, resources: &Resources) -> Result<Stream> {
    let format = reader.layout.format.clone();
    let reducer = reader.source.reducer;
    let file_name = reader.source.name();
    let mut rows = reader.read(resources)?;
    let Some(manifest) = manifest else { return Ok(rows) };
    if let Some(buckets) = &manifest.buckets {
        let mut projection = Projection::new(&format);
        let bucket_count = manifest.reducer_count;
        let expected_bucket = reducer.filter(|&expected_bucket| expected_bucket < bucket_count).ok_or_else(|| {
            failure!(
                "{file_name}: the file name does not match any of the table's {}",
                pluralize(bucket_count, "bucket")
            )
        })?;
        let hasher = RowHasher::new(buckets.hash, &buckets.keys, &mut projection);
        rows = rows.map(move |batch| {
            projection.for_each_row(&mut batch.block, &mut batch.spans, |row| {
                match hasher.compute_bucket(row, bucket_count)? {
                    bucket if bucket == expected_bucket => Ok(()),
                    bucket => Err(failure!("this row belongs in bucket {bucket}, not {expected_bucket}").into_fatal()),
                }
            });
        });
    }
    if !manifest.sort_keys.is_empty() && !manifest.files_in_order {
        rows = validate_order(rows, Arc::new(KeyEncoder::for_sort(&format, &manifest.sort_keys)), false);
    }
    Ok(rows)
}

impl TableReport {
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("a TableReport is serializable as JSON") + "\n"
    }

    pub fn to_text(&self) -> String {
        let manifest = self.manifest.as_ref();
        let sorted_by = manifest.map(|manifest| manifest.describe_keys(&manifest.sort_keys)).unwrap_or_default();
        let SizeTotals { files, rows, bytes } = self.total;
        let properties = [
            ("columns", describe_columns(&self.columns)),
            ("partitioned by", describe_columns(&self.partition_columns)),
            ("buckets", manifest.and_then(Manifest::describe_buckets).unwrap_or_default()),
            (
                if manifest.is_some_and(|manifest| manifest.files_in_order) { "ordered by" } else { "sorted by" },
                sorted_by,
            ),
            match manifest {
                Some(manifest) if !manifest.format.is_text() => ("format", manifest.format.to_string()),
                _ => (
                    "dialect",
                    manifest.map_or("not recorded (no _table.json)".into(), |manifest| manifest.dialect.describe()),
                ),
            },
            (
                "compression",
                manifest
                    .and_then(|manifest| manifest.compression)
                    .map(|codec| codec.extension().into())
                    .unwrap_or_default(),
            ),
            ("size", [pluralize(files, "file"), pluralize(rows, "row"), pluralize(bytes, "byte")].join(", ")),
        ];
        let mut text = String::new();
        for (name, value) in properties.iter().filter(|(_, value)| !value.is_empty()) {
            let _ = writeln!(text, "{name:<16}{value}");
        }
        write_size_table("partition", &self.partitions, &mut text);
        if self.partitions.is_empty() || self.buckets.len() > 1 {
            write_size_table(
                if manifest.is_some_and(|manifest| manifest.buckets.is_some()) { "bucket" } else { "file" },
                &self.buckets,
                &mut text,
            );
        }
        text
    }
}

fn write_size_table(title: &str, entries: &[NamedSize], text: &mut String) {
    const MAX_BAR_WIDTH: u64 = 30;
    let Some(max_rows) = entries.iter().map(|entry| entry.size.rows).max() else { return };
    let name_width = entries.iter().map(|entry| entry.name.chars().count()).fold(title.len(), usize::max);
    let _ = writeln!(text, "\n{title:<name_width$}  {:>5}  {:>10}  {:>12}", "files", "rows", "bytes");
    for NamedSize { name, size } in entries {
        let bar = "#".repeat((size.rows * MAX_BAR_WIDTH).div_ceil(max_rows.max(1)) as usize);
        let line = format!("{name:<name_width$}  {:>5}  {:>10}  {:>12}  {bar}", size.files, size.rows, size.bytes);
        let _ = writeln!(text, "{}", line.trim_end());
    }
    let total_rows: u64 = entries.iter().map(|entry| entry.size.rows).sum();
    let entry_count = entries.len() as u64;
    if entry_count > 1 && total_rows > 0 {
        let _ = writeln!(
            text,
            "skew: the largest has {:.1} times the mean",
            (max_rows * entry_count) as f64 / total_rows as f64
        );
    }
}
