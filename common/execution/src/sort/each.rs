//! `hsort --each`: sorts each file of a table independently.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::key::Key;
use hpipe_core::row::{Format, Relation};
use hpipe_core::runtime::parallel;
use hpipe_core::runtime::resources::{Resources, get_open_file_budget};
use hpipe_core::usage;
use hpipe_storage::codec::Codec;
use hpipe_storage::input::{Input, SourceReader};
use hpipe_storage::output::{Destination, Encoding, StagedOutput, build_empty_header};
use hpipe_storage::store::canonicalize_path;
use hpipe_storage::table::names::{ReducerFile, SUCCESS};
use hpipe_storage::table::{Change, Manifest, Mode, Staging, validate_writable};

use super::order_by::order_by_reusing_memory;
use super::{RecycledRun, RowLimit};

/// Sorts each file in place, or into `output_directory` if it is set. File names, dialects and compression are
/// preserved.
pub fn sort_each_file(
    mut input: Input,
    keys: &[Key],
    row_limit: Option<RowLimit>,
    output_directory: Option<&Path>,
    resources: &Resources,
) -> Result<StagedOutput> {
    let layout = input.layout.clone();
    let readers = input.create_source_readers();
    let [table] = &input.catalog.tables[..] else { return Err(usage!("--each takes one table directory")) };
    if readers.iter().any(|reader| reader.source.identity.is_none())
        || (!layout.storage.is_text() && table.manifest.is_none())
    {
        return Err(usage!("--each takes one table directory, of text files unless hpipe wrote it"));
    }
    if table.partitions_read.iter().any(|partition| partition.location.is_some()) {
        return Err(usage!("--each cannot rewrite a partition that has its own location"));
    }
    if layout.discards_content || layout.typed_line.is_some() {
        return Err(usage!(
            "--each would discard file content that is not read as rows, such as the lines of --skip-lines"
        ));
    }
    if keys.iter().any(|key| key.column_index == Key::WHOLE_LINE) {
        return Err(usage!("--each records its order in the table, so -r needs keys"));
    }
    let is_in_place = match output_directory {
        Some(output_directory) => {
            hpipe_storage::store::exists(output_directory)?
                && canonicalize_path(output_directory)? == canonicalize_path(&table.directory)?
        }
        None => true,
    };
    let target_directory = output_directory.unwrap_or(&table.directory);
    if !is_in_place {
        validate_writable(target_directory, Mode::Create)?;
    }
    let staging = Staging::begin(target_directory)?;
    for partition in &table.partitions_read {
        let directory = staging.get_staged_root().join(&partition.path);
        fs::create_dir_all(&directory).and_then(|()| File::create(directory.join(SUCCESS))).context(&staging.name)?;
    }
    // Partition columns are constant within a file, so they are dropped from the keys.
    let keys_in_file: Vec<Key> =
        keys.iter().copied().filter(|key| !layout.is_partition_column(key.column_index)).collect();
    if keys_in_file.is_empty() && !keys.is_empty() {
        return Err(usage!("--each needs a key that is not a partition column"));
    }
    let to_relative_path = |path: &Path| path.strip_prefix(&table.directory).unwrap_or(path).to_owned();
    let has_buckets = table.manifest.as_ref().is_some_and(|manifest| manifest.buckets.is_some());
    let files = table.partitions_read.iter().flat_map(|partition| &partition.files);
    let unstamped_files =
        files.filter(|file| has_buckets && !file.is_stamped).map(|file| to_relative_path(&file.path)).collect();
    let can_create_manifest = !layout.has_header()
        && input.catalog.sources.iter().all(|source| source.dialect == layout.format.dialect)
        && layout.format.dialect.nulls == layout.format.dialect.nulls.to_output_only();
    let concurrency = resources.compression_thread_count().min(get_open_file_budget() / 4).max(1);
    let divided_resources = resources.divide_among(readers.len());
    parallel::map_with_scratch(concurrency, readers, |recycled_run, reader| {
        let staged_path =
            staging.get_staged_root().join(to_relative_path(reader.source.path().unwrap_or(&table.directory)));
        let codec = table
            .manifest
            .as_ref()
            .filter(|manifest| manifest.has_internal_compression())
            .map_or(Codec::from_extension(&staged_path), |manifest| manifest.compression);
        sort_file(
            reader.without_partition_columns(),
            (&keys_in_file, row_limit),
            (&staged_path, codec),
            &staging.name,
            recycled_run,
            &divided_resources.for_task(),
        )
    })?;
    let manifest = table.manifest.clone().or_else(|| {
        let columns = layout.format.schema.columns[..layout.data_column_count].to_vec();

        can_create_manifest.then(|| Manifest {
            columns,
            ..Manifest::new(layout.format.dialect.clone(), input.catalog.partition_columns.clone())
        })
    });
    let manifest = manifest.map(|manifest| Manifest { sort_keys: keys_in_file, files_in_order: false, ..manifest });
    let partitions = table.partitions_read.iter().map(|partition| partition.path.clone()).collect();
    let (mode, directories) =
        if is_in_place { (Mode::Rewrite, partitions) } else { (Mode::Create, vec![PathBuf::new()]) };
    let read_set = input.catalog.add_to_read_set(Default::default())?;
    Ok(StagedOutput::from_table(
        staging,
        Change { read_set, unstamped_files, ..Change::new(mode, directories, manifest) },
    ))
}

fn sort_file(
    reader: SourceReader,
    (keys, row_limit): (&[Key], Option<RowLimit>),
    (staged_path, codec): (&Path, Option<Codec>),
    table_name: &str,
    recycled_run: &mut RecycledRun,
    resources: &Resources,
) -> Result<()> {
    let format = reader.layout.format.clone();
    let has_header = reader.layout.has_header() && !reader.source.has_manifest;
    let has_manifest = reader.source.has_manifest;
    // The dialect inferred from a header can differ from the one that the options imply.
    let dialect = if has_header { &format.dialect } else { &reader.source.dialect }.clone();
    let encoding = Encoding {
        has_plain_floats: false,
        allows_ambiguous_values: false,
        storage: reader.source.storage,
        dialect,
        separators: reader.source.separators,
        serde: reader.source.serde.clone(),
    };
    let sorted = order_by_reusing_memory(
        Relation { format, rows: reader.read(resources)? },
        keys,
        row_limit,
        recycled_run,
        resources,
    )?;
    let format_header = |format: &Format| {
        if has_header { format.schema.format_header(&format.dialect) } else { build_empty_header(format) }
    };
    let file = File::create(staged_path).context(table_name)?;
    let is_in_manifest = has_manifest && staged_path.file_name().and_then(ReducerFile::parse).is_some();
    encoding.write(
        sorted,
        format_header,
        &Destination { file: &file, name: table_name, codec, allows_broken_pipe: false, has_manifest: is_in_manifest },
        resources,
    )
}
