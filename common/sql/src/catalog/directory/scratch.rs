//! The directory of a run's temporary tables and files. It is created on first use, and removed when the run ends.

use std::cell::{Cell, OnceCell};
use std::path::{Path, PathBuf};

use hpipe_core::error::Result;
use hpipe_core::runtime::cleanup::Guard;
use hpipe_storage::store;

pub struct ScratchDirectory {
    /// The warehouse directory, which no temporary table may have as its location.
    pub(super) warehouse: PathBuf,
    parent: PathBuf,
    is_private: bool,
    created: OnceCell<(PathBuf, Guard)>,
    file_count: Cell<usize>,
}

impl ScratchDirectory {
    pub fn new(warehouse: PathBuf, parent: PathBuf, is_private: bool) -> Self {
        Self { warehouse, parent, is_private, created: OnceCell::new(), file_count: Cell::new(0) }
    }

    pub(super) fn exists(&self) -> bool {
        self.created.get().is_some()
    }

    pub(super) fn get_path(&self) -> Result<&Path> {
        if let Some((path, _)) = self.created.get() {
            return Ok(path);
        }
        let created = store::create_temporary_directory(&self.parent, self.is_private)?;
        Ok(&self.created.get_or_init(|| created).0)
    }

    pub fn allocate_file(&self) -> Result<PathBuf> {
        self.file_count.update(|count| count + 1);
        Ok(self.get_path()?.join(format!("rows.{}", self.file_count.get())))
    }
}
