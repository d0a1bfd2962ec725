//! LIMIT on a stream of rows.

use std::time::Duration;

use super::{Batch, OperatorContext, Stream, rejects};
use crate::error::Result;
use crate::runtime::parallel::{TaskContext, spawn};
use crate::runtime::resources::{MB, Resources};

/// The grace period: the additional output and time allowed to a command after it exceeds the row limit.
const GRACE_BYTES: usize = MB;
const GRACE_PERIOD: Duration = Duration::from_secs(1);

impl Stream {
    /// Sets `Block::row_offset` on every block.
    #[must_use]
    pub fn with_row_offsets(self) -> Self {
        self.map_in_order(|Batch { block, .. }, context: &mut OperatorContext<u64>| {
            block.row_offset = context.in_order(|seen_row_count| {
                Ok(std::mem::replace(seen_row_count, *seen_row_count + block.len() as u64))
            })?;
            Ok(())
        })
    }

    /// Drops the first `skip_count` rows.
    #[must_use]
    pub fn skip(self, skip_count: u64) -> Self {
        self.with_row_offsets().map(move |Batch { block, selection, .. }| {
            selection.clear();
            selection
                .extend(skip_count.saturating_sub(block.row_offset).min(block.len() as u64) as u32..block.len() as u32);
            block.retain_rows(selection);
        })
    }

    /// Ends the stream after its first `row_limit` rows. Under `--rejects` the other rows are still read, so that the
    /// rejected rows do not depend on how far the threads have read ahead.
    #[must_use]
    pub fn limit(self, row_limit: u64) -> Self {
        self.map_in_order(move |batch, context: &mut OperatorContext<u64>| {
            let task = context.task;
            context.in_order(|seen_row_count| {
                let row_count = batch.block.len() as u64;
                let remaining_rows = row_limit.saturating_sub(*seen_row_count);
                if rejects::is_enabled() {
                    batch.block.rows.truncate(row_count.min(remaining_rows) as usize);
                } else if row_count >= remaining_rows {
                    truncate_and_end_stream(batch, remaining_rows);
                    task.cancel_later_tasks();
                }
                *seen_row_count += row_count;
                Ok(())
            })
        })
    }

    /// Returns the first `row_limit` rows of a command's output. Those rows may be invalid if the command later fails,
    /// so the output is read to its end. Because the output may be infinite, reading stops `GRACE_BYTES` or
    /// `GRACE_PERIOD` after the limit.
    pub fn limit_and_await_exit(self, row_limit: u64, resources: &Resources) -> Result<Self> {
        if rejects::is_enabled() {
            return Ok(self.limit(row_limit));
        }
        let resources = resources.clone();
        // Errors in rows beyond the limit are ignored.
        let rows = self.map_in_order(move |batch, context: &mut OperatorContext<u64>| {
            context.in_order(|seen_row_count| {
                *seen_row_count += batch.block.len() as u64;
                if *seen_row_count > row_limit {
                    batch.block.deferred_error = None;
                }
                Ok(())
            })
        });
        // Runs on a dedicated thread, so that a slow downstream reader does not consume the grace period.
        Self::from_producer(1, move |sender| {
            rows.for_each(&resources, (row_limit, 0), |batch, context| {
                let task = context.task;
                context.in_order(|(remaining_rows, dropped_bytes)| {
                    let row_count = batch.block.len() as u64;
                    let byte_count = batch.block.rows.data.len();
                    let is_first_overflow = row_count > *remaining_rows && *dropped_bytes == 0;
                    batch.block.rows.truncate(row_count.min(*remaining_rows) as usize);
                    *dropped_bytes += byte_count - batch.block.rows.data.len();
                    *remaining_rows = remaining_rows.saturating_sub(row_count);
                    if !batch.block.is_empty() {
                        sender.send(&mut batch.block)?;
                    }
                    if *dropped_bytes > GRACE_BYTES {
                        task.cancel_later_tasks();
                    }
                    if is_first_overflow { cancel_after_grace_period(task.clone()) } else { Ok(()) }
                })
            })
        })
    }
}

fn truncate_and_end_stream(batch: &mut Batch, row_count: u64) {
    batch.block.rows.truncate(row_count as usize);
    batch.block.deferred_error = None;
    batch.is_last = true;
}

fn cancel_after_grace_period(last_task: TaskContext) -> Result<()> {
    let timer = move || {
        std::thread::sleep(GRACE_PERIOD);
        last_task.cancel_later_tasks();
    };
    spawn(timer).map(drop)
}
