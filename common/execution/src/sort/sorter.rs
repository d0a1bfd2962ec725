//! The external sorter: loads rows into memory, sorts them as one run, and spills the runs if there are several.

use std::sync::{Arc, Mutex};

use hpipe_core::error::Result;
use hpipe_core::key::RowOrdering;
use hpipe_core::row::{Batch, OperatorContext, Stream};
use hpipe_core::runtime::memory::Reservation;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::runtime::{lock, unwrap_mutex};

use super::load::RunLoader;
use super::runs::SpilledRuns;
use super::store::{RowStore, Segment};
use super::{entry, leaves, merge};

/// A finished run whose memory the next run can reuse after its rows have been read.
#[derive(Default)]
pub struct RecycledRun(pub(super) Option<Arc<Segment<RowStore>>>);

/// A function that stores in `Batch::selection` the indexes of the block's rows that need to be sorted.
pub type RowFilter<'a> = &'a (dyn Fn(&mut Batch) + Sync);

pub struct Sorter<'a> {
    pub order: Arc<dyn RowOrdering>,
    pub resources: Resources,
    runs: SpilledRuns,
    pub reservation: Reservation,
    pub recycled: &'a mut RecycledRun,
}

impl<'a> Sorter<'a> {
    pub fn new(order: Arc<dyn RowOrdering>, recycled: &'a mut RecycledRun, resources: &Resources) -> Self {
        Self {
            order,
            resources: resources.clone(),
            runs: SpilledRuns::new(resources),
            reservation: resources.pool.reserve_spillable(),
            recycled,
        }
    }

    pub fn get_max_run_bytes(&self) -> usize {
        self.reservation.capacity().min(entry::MAX_RUN_BYTES)
    }

    /// Sorts one run, made of all `carried_rows` (rows left by the previous run) and then those of `rows` that pass
    /// `filter`. Stops reading `rows` when the run reaches `max_bytes` or `should_stop` returns true.
    pub fn sort_run(
        &mut self,
        carried_rows: Option<Stream>,
        rows: &mut Stream,
        max_bytes: usize,
        should_stop: impl Fn() -> bool + Sync,
        filter: Option<RowFilter>,
    ) -> Result<Stream> {
        let recycled = self.recycled.0.take().and_then(Arc::into_inner);
        let loader = RunLoader::new(max_bytes, rows.size_hint, recycled, self.resources.thread_count);
        let load_batch = |filter: Option<RowFilter>, batch: &mut Batch, context: &mut OperatorContext<()>| {
            self.order.encode(&mut batch.block, &mut batch.spans, &mut batch.keys);
            if let Some(filter) = filter {
                filter(batch);
            }
            loader.add_batch(batch, filter.is_some(), context)
        };
        if let Some(mut carried_rows) = carried_rows {
            if loader.is_segmented {
                // `carried_rows` is sorted, so its first block is not a representative sample of the keys.
                carried_rows = carried_rows.chain(self.sample_next_block(rows, &loader)?);
            }
            carried_rows.for_each(&self.resources, (), |batch, context| load_batch(None, batch, context))?;
        }
        let fits_in_memory = || self.reservation.resize(loader.memory_size());
        let is_full = || !fits_in_memory() || loader.memory_size() >= max_bytes || should_stop();
        rows.for_each_until(&self.resources, (), is_full, |batch, context| load_batch(filter, batch, context))?;
        if !fits_in_memory() || rows.is_done() {
            rows.swap_worker_batches(&mut Vec::new());
        }
        let (sorted, reusable_segment) = leaves::into_sorted(loader.into_segments(&self.order), &self.resources)?;
        self.recycled.0 = reusable_segment;
        Ok(sorted)
    }

    /// Initializes the layout of `loader` from the next non-empty block of `rows`, and returns that block.
    fn sample_next_block(&self, rows: &mut Stream, loader: &RunLoader) -> Result<Stream> {
        let sampled_blocks = Mutex::new(Vec::new());
        let sample_batch = |batch: &mut Batch, _: &mut OperatorContext<()>| {
            self.order.encode(&mut batch.block, &mut batch.spans, &mut batch.keys);
            if !batch.block.is_empty() {
                loader.init_layout(batch)?;
                lock(&sampled_blocks).push(batch.block.rows.clone());
            }
            Ok(())
        };
        rows.for_each_until(&self.resources.with_threads(1), (), || !lock(&sampled_blocks).is_empty(), sample_batch)?;
        Ok(Stream::from_blocks(unwrap_mutex(sampled_blocks)))
    }

    pub fn spill_run(&mut self, sorted: Stream) -> Result<()> {
        self.runs.write_run(sorted)
    }

    /// Returns all rows in sorted order: `last_run` itself if no run was spilled, and otherwise the merge of all runs.
    pub fn finish(mut self, last_run: Stream) -> Result<Stream> {
        if self.runs.is_empty() {
            let reserved_bytes = self.reservation.reserved_bytes();
            return Ok(last_run.with_reservation(self.reservation.into_fixed(reserved_bytes)));
        }
        self.spill_run(last_run)?;
        self.recycled.0 = None;
        drop(self.reservation);
        merge::merge_runs(self.runs, self.order, &self.resources)
    }
}
