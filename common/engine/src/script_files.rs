//! `--file`: makes files available in the scripts' working directory.

use std::path::{Component, Path, PathBuf};

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::runtime::cleanup::{self, Guard};
use hpipe_core::usage;
use hpipe_planner::Statement;
use hpipe_storage::store::{exists, find_metadata};

/// Whether all `files` are regular files directly in the current directory, so that scripts can run there.
pub fn are_in_current_directory(files: &[PathBuf]) -> Result<bool> {
    for file in files {
        let is_in_current_directory = file.parent().is_some_and(|parent| parent.is_empty() || parent == Path::new("."));
        if !is_in_current_directory || !find_metadata(file)?.is_some_and(|metadata| metadata.is_file()) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Creates a temporary directory under `parent_directory`, in which the statement's scripts find their commands, and
/// run if `runs_in_files_directory` is set. Each `--file` is linked there from the corresponding path in `sources`: under its file name, and also under
/// its original path if that is relative and has no `..`.
pub fn create_files_directory(
    statement: &mut Statement,
    parent_directory: &Path,
    sources: &[PathBuf],
    runs_in_files_directory: bool,
) -> Result<Guard> {
    let (directory, guard) = cleanup::create_with_guard(|| {
        let directory = tempfile::Builder::new()
            .prefix("hpipe-files-")
            .tempdir_in(parent_directory)
            .context(parent_directory.display())?;
        Ok((directory.path().to_owned(), move || drop(directory)))
    })?;
    for (original_path, source) in statement.script_files.iter().zip(sources) {
        let source = source.canonicalize().context(original_path.display())?;
        let top_level_path = directory.join(original_path.file_name().unwrap_or_default());
        let is_descendant_path =
            original_path.components().all(|component| matches!(component, Component::Normal(_) | Component::CurDir));
        if exists(&top_level_path)? {
            return Err(usage!("--file {}: another file has the same name", original_path.display()));
        }
        let mut link_paths = vec![top_level_path];
        if is_descendant_path {
            link_paths.push(directory.join(original_path));
        }
        for link_path in &link_paths {
            if exists(link_path)? {
                continue;
            }
            std::fs::create_dir_all(link_path.parent().unwrap_or(&directory)).context(directory.display())?;
            // Prefer a hard link, because Python resolves a script's symbolic link before it looks for sibling modules.
            std::fs::hard_link(&source, link_path)
                .or_else(|_| std::os::unix::fs::symlink(&source, link_path))
                .context(original_path.display())?;
        }
    }
    for script in statement.plan.collect_scripts() {
        (script.files_directory, script.runs_in_files_directory) = (Some(directory.clone()), runs_in_files_directory);
    }
    Ok(guard)
}
