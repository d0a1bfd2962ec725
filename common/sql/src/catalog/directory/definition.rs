//! The files in which a warehouse records its databases, views, and tables that are external or have a `LOCATION`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hpipe_core::error::{Result, ResultExt};
use hpipe_storage::store;
use hpipe_storage::table::{FileEdit, Manifest, has_contents};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::catalog::{Database, View};

const DATABASE_FILE: &str = "_database.json";

/// `NAME.json` in a database's directory. It takes precedence over a directory `NAME`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Definition {
    View(View),
    Table(LocatedTable),
    /// The directory `NAME` holds the files of a dropped or renamed external table, and is not a table itself.
    Dropped {},
}

/// A table that is external or has a `LOCATION`.
#[derive(Clone, Serialize, Deserialize)]
pub struct LocatedTable {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    pub location: PathBuf,
    pub is_external: bool,
    /// Set for a table that was managed in the warehouse, where LOAD DATA removes `skip.header.line.count` lines.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub are_headers_removed: bool,
    pub manifest: Box<Manifest>,
}

/// The contents of `_database.json`. A database without that file has the default values.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DatabaseRecord {
    /// Table ids are sequential, so that a script writes the same bytes in every run.
    created_table_count: u64,
    /// Set by DROP DATABASE, since the directory remains if it holds an external table's files or commit records.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_dropped: bool,
    /// The absolute path under which a table without a `LOCATION` is created.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub location: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    comment: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    properties: BTreeMap<String, String>,
}

/// Returns `None` if `path` does not exist, or is an empty object, which is an object store's tombstone.
fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let text = store::read(path)?.filter(|text| !text.is_empty() || !store::is_remote(path));
    text.map(|text| serde_json::from_slice(&text).context(path.display())).transpose()
}

fn build_json_edit(name: String, value: &impl Serialize) -> Result<FileEdit> {
    let text = serde_json::to_string_pretty(value).context(&name)? + "\n";
    Ok(FileEdit { name, contents: Some(text.into()) })
}

fn format_definition_file_name(entry_path: &Path) -> String {
    format!("{}.json", entry_path.file_name().unwrap_or_default().display())
}

/// In these functions, `entry_path` is the database's directory joined with the table's name.
impl Definition {
    pub fn read(entry_path: &Path) -> Result<Option<Self>> {
        read_json(&entry_path.with_extension("json"))
    }

    pub fn to_edit(&self, entry_path: &Path) -> Result<FileEdit> {
        build_json_edit(format_definition_file_name(entry_path), self)
    }

    pub fn build_removal_edit(entry_path: &Path) -> FileEdit {
        FileEdit { name: format_definition_file_name(entry_path), contents: None }
    }

    /// Returns the edit that frees the table's name. If a non-empty directory remains at `entry_path`, the edit writes
    /// `Dropped`, so that the directory is not read as a table.
    pub fn release_name(entry_path: &Path, is_directory_dropped: bool) -> Result<FileEdit> {
        if !is_directory_dropped && has_contents(entry_path)? {
            Self::Dropped {}.to_edit(entry_path)
        } else {
            Ok(Self::build_removal_edit(entry_path))
        }
    }
}

impl DatabaseRecord {
    pub fn read(directory: &Path) -> Result<Self> {
        Ok(read_json(&directory.join(DATABASE_FILE))?.unwrap_or_default())
    }

    pub fn to_edit(&self) -> Result<FileEdit> {
        build_json_edit(DATABASE_FILE.into(), self)
    }

    pub fn to_database(&self) -> Database {
        Database { comment: self.comment.clone(), location: self.location.clone(), properties: self.properties.clone() }
    }

    /// Stores `database`, whose record is in `directory`.
    pub fn set_database(&mut self, database: Database, directory: &Path) -> Result<()> {
        self.location = match database.location {
            Some(path) if store::resolve_path(&path)? != store::resolve_path(directory)? => {
                Some(store::to_absolute_path(&path)?)
            }
            _ => None,
        };
        (self.comment, self.properties) = (database.comment, database.properties);
        Ok(())
    }

    /// Returns the next table id. The caller must write this record in the transaction that stores the id.
    pub fn allocate_table_id(&mut self, entry_path: &Path) -> String {
        self.created_table_count += 1;
        format!("{}.{}", entry_path.file_name().unwrap_or_default().display(), self.created_table_count)
    }
}
