//! LOAD DATA. As in Hive, rows are not parsed, so they are not validated against the table's columns.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::row::Style;
use hpipe_core::runtime::sys;
use hpipe_core::{failure, usage};
use hpipe_engine::run_locally;
use hpipe_planner::{Scan, Statement};
use hpipe_storage::codec::Codec;
use hpipe_storage::format::{StorageFormat, sequence_file};
use hpipe_storage::input::{InputPipe, Location, PipeTrust, ReadOptions};
use hpipe_storage::output::WriteOptions;
use hpipe_storage::store::{self, FileIdentity};
use hpipe_storage::table::names::{ReducerFile, SUCCESS, is_hidden};
use hpipe_storage::table::{Change, Manifest, Mode, Staging, Transaction, recover};

use super::Session;
use super::partitions::format_partition_path;
use crate::catalog::{TableWrite, WriteTarget};
use crate::grammar::TableTarget;
use crate::location::parse_url;
use crate::storage_format::count_header_lines;

fn get_parent_directory(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.is_empty()).unwrap_or(Path::new("."))
}

/// Whether `path` can be read only once, or names an open descriptor instead of a file.
fn is_stream(path: &Path) -> Result<bool> {
    if store::is_remote(path) {
        return Ok(false);
    }
    let metadata = path.metadata().context(path.display())?;
    let is_descriptor = ["/dev/stdin", "/dev/fd", "/proc"].iter().any(|prefix| path.starts_with(prefix));
    Ok(is_descriptor || (!metadata.is_file() && !metadata.is_dir()))
}

/// Returns the identity of a source file that the load will delete. Fails if the file is open for writing, since rows
/// appended after the copy would be lost.
fn identify_moved_file(path: &Path) -> Result<FileIdentity> {
    let identity = store::get_identity(path)?;
    if !store::is_remote(path) && sys::is_open_for_writing(&File::open(path).context(path.display())?) {
        return Err(failure!("{}: another process has it open for writing; LOAD DATA LOCAL copies it", path.display()));
    }
    Ok(identity)
}

/// Expands `path`, which is a file, a directory, or a pattern with `*` in its last component.
fn list_source_files(path: &Path) -> Result<Vec<PathBuf>> {
    // An earlier load may have crashed after its commit, but before it removed its source files.
    recover(if store::is_directory(path)? { path } else { get_parent_directory(path) })?;
    let pattern = path.file_name().unwrap_or_default().to_string_lossy();
    let (directory, pattern) = match path.parent() {
        Some(_) if pattern.contains('*') && !store::exists(path)? => (get_parent_directory(path), &*pattern),
        _ if store::is_directory(path)? => (path, "*"),
        _ => return Ok(vec![path.into()]),
    };
    let is_match =
        |name: &std::ffi::OsString| !is_hidden(name) && super::show::matches_glob(pattern, &name.to_string_lossy());
    let files = Vec::from_iter(
        store::list_entries(directory)?
            .into_iter()
            .map(|entry| entry.name)
            .filter(is_match)
            .map(|name| directory.join(name)),
    );
    if files.is_empty() { Err(failure!("{}: there is no file to load", path.display())) } else { Ok(files) }
}

impl Session<'_> {
    pub(super) fn load_data(&self, path: &str, is_local: bool, target: &TableTarget) -> Result<()> {
        let (catalog, table) = self.warehouse.get_writable_table(&target.name)?;
        let partition_path = format_partition_path(table.get_manifest(), &target.partition)?;
        let source_path = if is_local { parse_url(path) } else { self.parse_path(path) }?;
        // An earlier statement may be the one that writes the files.
        if self.is_dry_run {
            return Ok(());
        }
        let files = list_source_files(&source_path)?;
        let write_target = table.choose_write_target(Some(&partition_path))?;
        let partition_path = write_target.to_directory(&partition_path);
        let WriteTarget { root, manifest, relocated_partition } = write_target;
        let staging = Staging::begin(&root)?;
        let staged_directory = staging.get_staged_root().join(&partition_path);
        fs::create_dir_all(&staged_directory).context(&staging.name)?;
        File::create(staged_directory.join(SUCCESS)).context(&staging.name)?;
        let skip_lines = if table.retains_header_lines { 0 } else { count_header_lines(&manifest)? };
        let mode = if target.overwrites { table.get_overwrite_mode() } else { Mode::Append };
        let mut change = Change::new(
            mode,
            vec![partition_path.clone()],
            Some(Manifest { files_in_order: false, ..manifest.clone() }),
        );
        let mut moved_files = Vec::new();
        for (index, file) in (0..).zip(&files) {
            let mut source = file.clone();
            if is_stream(file)? {
                source = staging.get_scratch_directory().join("stream");
                let mut pipe = InputPipe::open(File::open(file).context(file.display())?, PipeTrust::Checked)?;
                io::copy(&mut pipe, &mut File::create(&source).context(&staging.name)?).context(file.display())?;
            } else if !is_local {
                // Without LOCAL, Hive moves the files.
                if store::resolve_path(file)?.starts_with(store::resolve_path(&root)?) {
                    return Err(usage!("{path} is in the table already"));
                }
                moved_files.push((file.file_name().unwrap_or_default().into(), identify_moved_file(file)?));
            }
            let reducer_file = ReducerFile {
                reducer_index: index % manifest.reducer_count,
                attempt_number: 0,
                copy_number: index / manifest.reducer_count,
                has_spark_suffix: false,
                storage: manifest.format,
                codec: manifest.serde.requires_lzo.then_some(Codec::Lzo),
            };
            self.copy_file(&source, &staged_directory.join(reducer_file.format_name()), &manifest, skip_lines)?;
            change.unstamped_files.insert(partition_path.join(reducer_file.format_name()));
        }
        let mut transaction = Transaction::default();

        if !moved_files.is_empty() {
            transaction.delete_source_files(get_parent_directory(&files[0]), moved_files)?;
        }
        self.commit_writes(
            vec![(catalog, &table, vec![TableWrite { staging, change, relocated_partition }])],
            transaction,
        )
    }

    /// Copies a binary file or a SequenceFile unchanged. Text is rewritten by the reader, which decompresses it, removes a byte-order
    /// mark and normalizes line endings.
    fn copy_file(&self, source_path: &Path, target_path: &Path, manifest: &Manifest, skip_lines: u64) -> Result<()> {
        let mut magic_bytes = Vec::new();
        store::open(source_path)?.take(64).read_to_end(&mut magic_bytes).context(source_path.display())?;
        if StorageFormat::from_magic_bytes(&magic_bytes) != Some(manifest.format).filter(|format| format.is_binary()) {
            return Err(failure!(
                "{}: the file is not in the table's format, {}",
                source_path.display(),
                manifest.format
            ));
        }
        if manifest.serde.is_sequence_file != magic_bytes.starts_with(sequence_file::MAGIC) {
            return Err(failure!(
                "{}: the file is {}a SequenceFile, unlike those of the table",
                source_path.display(),
                if manifest.serde.is_sequence_file { "not " } else { "" }
            ));
        }
        if manifest.has_internal_compression() {
            if skip_lines > 0 {
                return Err(crate::grammar::unsupported_error("loading a SequenceFile with header lines"));
            }
            let mut reader = store::open(source_path)?;
            return File::create(target_path)
                .and_then(|mut file| io::copy(&mut reader, &mut file))
                .map(drop)
                .context(source_path.display());
        }
        let delimiter = Some(manifest.dialect.delimiter);
        let is_quoted = Some(manifest.format.is_text() && manifest.dialect.style == Style::Csv);
        let options = ReadOptions {
            delimiter,
            is_quoted,
            skip_lines,
            lenient: self.settings.lenient || manifest.serde.encoding.is_some(),
            ..ReadOptions::default()
        };
        let write_options = WriteOptions { path: Some(target_path.into()), ..WriteOptions::default() };
        run_locally(
            Statement::new(Scan::new(vec![Location::Path(source_path.into())], options).into(), write_options),
            self.resources,
        )?
        .publish()
    }
}
