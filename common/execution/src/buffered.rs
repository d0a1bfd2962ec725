//! Buffers a whole relation, such as a join's build side: as arrays if it fits in memory, and otherwise on disk.

use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use hpipe_core::error::Result;
use hpipe_core::row::{ArrayColumns, Block, Format, Relation, SelectedRows, Stream, TypedColumns, defer_load};
use hpipe_core::runtime::memory::Reservation;
use hpipe_core::runtime::metrics::record_code_path;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::runtime::tuning::get_tuning;
use hpipe_core::value::{Array, MAX_ARRAY_TEXT_BYTES};
use hpipe_expr::{ParseMode, convert_to_text};

use crate::columns::ColumnMaterializer;
use crate::sort::SpilledRuns;

/// Row indices have 32 bits, and a join uses the highest values as sentinels.
const MAX_ROW_COUNT: usize = 1 << 31;

pub enum BufferedRows {
    Memory(BufferedColumns),
    /// Text rows in the relation's format.
    Disk(SpilledRuns),
}

pub struct BufferedColumns {
    pub columns: ArrayColumns,
    pub row_count: usize,
    /// With `BufferOptions::keeps_blocks`: the blocks that precede `columns`, each with its row count.
    blocks: Vec<(Arc<dyn TypedColumns>, usize)>,
    block_bytes: usize,
    /// Covers the rows, and the `extra_row_bytes` that were requested for each row.
    pub reservation: Reservation,
}

/// Validation and memory options for `BufferedRows::collect`.
#[derive(Default)]
pub struct BufferOptions {
    /// The columns in which an invalid value is an error, even if no later operator reads it.
    pub validated_columns: Vec<(usize, ParseMode)>,
    /// The memory to reserve for each row in addition to its values, such as for an index.
    pub extra_row_bytes: usize,
    /// Whether blocks are kept as they are, to be streamed again, and not copied into one array for each column.
    pub keeps_blocks: bool,
}

pub type StreamFactory = Box<dyn Fn() -> Stream + Send + Sync>;

/// The result of a subquery that a statement reads more than once.
pub struct SharedResult {
    /// Identifies the subquery within its statement.
    pub number: usize,
    create_stream: OnceLock<StreamFactory>,
}

impl SharedResult {
    pub fn new(number: usize) -> Self {
        Self { number, create_stream: OnceLock::new() }
    }

    /// Returns a stream of the result. Only the first call runs `prepare`.
    pub fn read(&self, prepare: impl FnOnce() -> Result<StreamFactory>) -> Result<Stream> {
        if let Some(create_stream) = self.create_stream.get() {
            return Ok(create_stream());
        }
        let create_stream = prepare()?;
        Ok(self.create_stream.get_or_init(|| create_stream)())
    }
}

impl BufferedRows {
    pub fn collect(
        Relation { format, rows }: Relation,
        options: &BufferOptions,
        resources: &Resources,
    ) -> Result<Self> {
        let mut buffered = Self::Memory(BufferedColumns {
            columns: create_empty_columns(&format),
            row_count: 0,
            blocks: Vec::new(),
            block_bytes: 0,
            reservation: resources.pool.reserve_spillable(),
        });
        let is_spilling = AtomicBool::new(false);
        let rows = rows.apply(ColumnMaterializer::new(&format, &options.validated_columns, resources));
        rows.for_each(resources, &mut buffered, |batch, context| {
            let block = &mut batch.block;
            if block.is_empty() {
                return Ok(());
            }
            // Text conversion is slow, so it runs outside the ordered section once the rows are known to go to disk.
            if is_spilling.load(Relaxed) {
                convert_block_to_text(block, &format, resources)?;
            }
            context.in_order(|buffered| {
                buffered.append(block, &format, options, resources)?;
                is_spilling.store(matches!(buffered, Self::Disk(_)), Relaxed);
                Ok(())
            })
        })?;
        Ok(match buffered {
            Self::Memory(buffered) => {
                let reserved_bytes = buffered.reservation.reserved_bytes();
                Self::Memory(BufferedColumns {
                    reservation: buffered.reservation.into_fixed(reserved_bytes),
                    ..buffered
                })
            }
            spilled => spilled,
        })
    }

    fn append(
        &mut self,
        block: &mut Block,
        format: &Format,
        options: &BufferOptions,
        resources: &Resources,
    ) -> Result<()> {
        let buffered = match self {
            Self::Memory(buffered) => buffered,
            Self::Disk(runs) => {
                return convert_block_to_text(block, format, resources)
                    .and_then(|()| runs.write_block(&mut block.rows));
            }
        };
        buffered.append_block(block, format, options.keeps_blocks);
        let BufferedColumns { columns, row_count, block_bytes, reservation, .. } = &*buffered;
        let is_within_limits = *row_count < MAX_ROW_COUNT
            && columns.0.iter().all(|array| array.variable_size_bytes() < MAX_ARRAY_TEXT_BYTES);
        if reservation.resize(block_bytes + columns.memory_size() + row_count * options.extra_row_bytes)
            && is_within_limits
        {
            return Ok(());
        }
        buffered.finish_block(format);
        let rows = stream_blocks(std::mem::take(&mut buffered.blocks));
        let mut runs = SpilledRuns::new(resources);
        runs.write_run(convert_to_text(rows, format, resources))?;
        record_code_path("a spill file");
        *self = Self::Disk(runs);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Memory(columns) if columns.row_count == 0 && columns.blocks.is_empty())
    }

    /// Returns a function that streams the rows, and can be called repeatedly.
    pub fn into_stream_factory(self) -> StreamFactory {
        match self {
            Self::Disk(runs) => Box::new(move || runs.read_all()),
            Self::Memory(BufferedColumns { columns, row_count, mut blocks, reservation, .. }) => {
                blocks.push((Arc::new(columns), row_count));
                let reservation = Arc::new(reservation);
                Box::new(move || stream_blocks(blocks.clone()).with_reservation(reservation.clone()))
            }
        }
    }
}

fn create_empty_columns(format: &Format) -> ArrayColumns {
    ArrayColumns(format.schema.columns.iter().map(|_| Array::default()).collect())
}

impl BufferedColumns {
    fn append_block(&mut self, block: &Block, format: &Format, keeps_blocks: bool) {
        let typed = block.typed.as_ref().expect("a block is converted to text only after the rows have spilled");
        let arrays: &ArrayColumns = (&**typed as &dyn Any).downcast_ref().expect("ColumnMaterializer outputs arrays");
        // Small blocks are still combined, since each costs every later operator a call.
        if keeps_blocks && block.len() * 8 >= get_tuning().block_rows {
            self.finish_block(format);
            self.block_bytes += arrays.memory_size();
            return self.blocks.push((typed.clone(), block.len()));
        }
        for (column, array) in self.columns.0.iter_mut().zip(&arrays.0) {
            column.extend_from(array);
        }
        self.row_count += block.len();
    }

    /// Moves the rows of `columns` to `blocks`.
    fn finish_block(&mut self, format: &Format) {
        if self.row_count > 0 {
            let columns = std::mem::replace(&mut self.columns, create_empty_columns(format));
            self.block_bytes += columns.memory_size();
            self.blocks.push((Arc::new(columns), std::mem::take(&mut self.row_count)));
        }
    }
}

/// Converts `block` to text rows, if it is typed.
fn convert_block_to_text(block: &mut Block, format: &Format, resources: &Resources) -> Result<()> {
    let Some(columns) = block.typed.take() else { return Ok(()) };
    let rows = convert_to_text(stream_columns(columns, block.len()), format, resources);
    block.rows.clear();
    rows.for_each_in_order(&resources.with_threads(1), |text_block| {
        block.rows.extend_from(&text_block.rows, 0..text_block.len());
        Ok(())
    })
}

/// Returns a stream of the first `row_count` rows of `columns`.
pub fn stream_columns(columns: Arc<dyn TypedColumns>, row_count: usize) -> Stream {
    stream_blocks(vec![(columns, row_count)])
}

/// Returns a stream of `blocks`, each of which is columns and their row count.
fn stream_blocks(blocks: Vec<(Arc<dyn TypedColumns>, usize)>) -> Stream {
    let block_rows = get_tuning().block_rows;
    let mut ranges = blocks.into_iter().flat_map(move |(columns, row_count)| {
        (0..row_count).step_by(block_rows).map(move |start| (columns.clone(), start..row_count.min(start + block_rows)))
    });
    Stream::new(move |_, _| {
        let Some((columns, rows)) = ranges.next() else { return Ok(None) };
        defer_load(move |batch, _| {
            let indices = (rows.start as u32..rows.end as u32).collect();
            batch.block.set_columns(SelectedRows::create(&columns, indices), rows.len());
            Ok(())
        })
    })
}
