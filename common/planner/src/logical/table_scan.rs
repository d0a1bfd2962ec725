//! A table scan in a logical plan, and its size after partition pruning.

use super::analyzer::apply_hive_typing;
use hpipe_core::row::Column;
use hpipe_expr::find_or_insert;
use std::cell::{OnceCell, RefCell};
use std::rc::Rc;

use hpipe_core::error::{Error, Result};
use hpipe_expr::{Expr, ExprKind};
use hpipe_storage::input::{BucketSample, Catalog, ColumnUse, Input, Location, PruningSpec, ReadOptions};

#[derive(Clone)]
pub struct TableScan {
    pub location: Location,
    pub options: ReadOptions,
    pub sample: Option<BucketSample>,
    /// The `ColumnId` of each column.
    pub columns: Vec<usize>,
    /// The name and type of each column.
    pub definitions: Vec<Column>,
    /// The number of columns, at the end of `columns`, that are partition columns. `None` if the table has no
    /// manifest that lists them.
    pub partition_column_count: Option<usize>,
    pub size_cache: Rc<SizeCache>,
}

#[derive(Clone, Copy, Default)]
pub struct TableSize {
    pub bytes: u64,
    pub rows: f64,
}

/// Listing files can be slow, so sizes are computed lazily, and cached for each list of partition conditions. The scans
/// of one table share a cache.
#[derive(Default)]
pub struct SizeCache {
    entries: RefCell<Vec<(Vec<Expr>, TableSize)>>,
    listing_error: OnceCell<Error>,
}

impl TableScan {
    /// The size of the partitions that may satisfy `conditions`. If listing fails, returns 0 and stores the error for
    /// `check_listing_error`.
    pub fn get_pruned_size(&self, conditions: &[Expr]) -> TableSize {
        self.try_get_pruned_size(conditions)
            .map_err(|error| self.size_cache.listing_error.set(error))
            .unwrap_or_default()
    }

    pub fn is_partition_column(&self, id: usize) -> bool {
        self.columns[self.count_data_columns()..].contains(&id)
    }

    fn count_data_columns(&self) -> usize {
        self.columns.len().saturating_sub(self.partition_column_count.unwrap_or(0))
    }

    fn try_get_pruned_size(&self, conditions: &[Expr]) -> Result<TableSize> {
        let may_prune = |condition: &&Expr| {
            self.partition_column_count.is_none() || condition.column_indices().any(|id| self.is_partition_column(id))
        };
        let conditions = conditions.iter().filter(may_prune).map(|condition| self.resolve_condition(condition));
        let conditions = conditions.collect::<Result<Vec<_>>>()?;
        let mut entries = self.size_cache.entries.borrow_mut();
        if let Some(&(_, size)) = entries.iter().find(|(cached_conditions, _)| *cached_conditions == conditions) {
            return Ok(size);
        }
        let size = self.measure_size(Expr::conjunction(conditions.clone())?)?;
        entries.push((conditions, size));
        Ok(size)
    }

    /// Sizes determine the join order and the reducer count, so a plan that is based on a failed listing must not run.
    pub fn check_listing_error(&self) -> Result<()> {
        self.size_cache.listing_error.get().cloned().map_or(Ok(()), Err)
    }

    /// Returns `condition` with explicit typing, and with column names, which partition, bucket and row group pruning
    /// need.
    pub fn resolve_condition(&self, condition: &Expr) -> Result<Expr> {
        let mut used_columns = Vec::new();
        let indexed = condition.rewrite(&mut |subexpr| {
            let ExprKind::ColumnIndex(id) = subexpr.kind else { return Ok(None) };
            let index = self.columns.iter().position(|&candidate| candidate == id);
            Ok(index.map(|index| Expr::column_index(find_or_insert(&mut used_columns, index))))
        })?;
        let columns = Vec::from_iter(used_columns.iter().map(|&index| self.definitions[index].clone()));
        let (analyzed, _) = apply_hive_typing(&indexed, columns.clone(), self.options.lenient)?;
        analyzed.rewrite(&mut |subexpr| {
            let ExprKind::ColumnIndex(index) = subexpr.kind else { return Ok(None) };
            Ok(columns.get(index).and_then(|column| column.name.clone()).map(|name| Expr::leaf(ExprKind::Column(name))))
        })
    }

    fn measure_size(&self, condition: Option<Expr>) -> Result<TableSize> {
        /// The assumed size of a text field, with its delimiter.
        const FIELD_BYTES: f64 = 7.0;
        let options = ReadOptions { strict: false, ..self.options.clone() };
        let selection = PruningSpec { condition: condition.as_ref(), sample: None };
        let catalog = Catalog::list(std::slice::from_ref(&self.location), &options, selection)?;
        let bytes = catalog.total_size().unwrap_or(0);
        let is_binary = catalog.sources.first().is_some_and(|source| source.storage.is_binary());
        let footer_rows =
            if is_binary { Input::open(catalog, ColumnUse::default())?.estimate_row_count()? } else { None };
        let data_column_count = self.count_data_columns().max(1);
        Ok(TableSize { bytes, rows: footer_rows.unwrap_or(bytes as f64 / FIELD_BYTES / data_column_count as f64) })
    }
}
