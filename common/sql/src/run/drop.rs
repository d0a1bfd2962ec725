//! DROP TABLE, DROP VIEW and DROP DATABASE.

use hpipe_core::error::Result;
use hpipe_core::usage;

use super::Session;
use crate::catalog::{CatalogEntry, DEFAULT_DATABASE};
use crate::grammar::TableName;
use crate::warehouse::ResolvedEntry;

impl Session<'_> {
    pub(super) fn ignores_missing(&self, has_if_exists: bool) -> bool {
        has_if_exists || !self.settings.value_equals("hive.exec.drop.ignorenonexistent", "false")
    }

    pub(super) fn drop_entry(&self, name: &TableName, is_view: bool, has_if_exists: bool) -> Result<()> {
        let database = &self.warehouse.current_database;
        let ResolvedEntry { catalog, name, entry } = match self.warehouse.find_entry(name, database)? {
            None if self.ignores_missing(has_if_exists) => return Ok(()),
            None => self.warehouse.get_entry(name, database)?,
            Some(found) => found,
        };
        if matches!(entry, CatalogEntry::View(_)) != is_view {
            let error = usage!("{} is not a {}", name.name, if is_view { "view" } else { "table" });
            return if has_if_exists { Ok(()) } else { Err(error) };
        }
        if matches!(&entry, CatalogEntry::Table(table) if table.is_from_command_line()) {
            return Err(usage!("{} is from --table, and cannot be dropped", name.name));
        }
        match catalog.drop_entry(&name, &entry) {
            // A concurrent statement has already dropped the table or view.
            Err(_) if self.ignores_missing(has_if_exists) && catalog.find_entry(&name)?.is_none() => Ok(()),
            result => result,
        }
    }

    pub(super) fn drop_database(&self, name: &str, has_if_exists: bool, cascades: bool) -> Result<()> {
        if name == DEFAULT_DATABASE {
            return Err(usage!("the default database cannot be dropped"));
        }
        if self.ignores_missing(has_if_exists) && self.warehouse.persistent.find_database(name)?.is_none() {
            return Ok(());
        }
        self.warehouse.get_database(name)?;
        self.warehouse.persistent.drop_database(name, cascades)
    }
}
