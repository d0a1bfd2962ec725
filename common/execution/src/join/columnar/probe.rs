//! The probe phase of the columnar hash join.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_channel::Sender;
use hpipe_core::error::Result;
use hpipe_core::row::{
    Batch, Block, ColumnOrigins, CombinedColumns, Dictionary, DictionaryColumns, NullColumns, Operator,
    OperatorContext, SelectedRows, Stream, TypedColumns, defer_load,
};
use hpipe_core::runtime::memory::Reservation;
use hpipe_core::runtime::parallel;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::runtime::tuning::get_tuning;
use hpipe_core::value::{filter_by_mask, find_true_indices, gather_slice};
use hpipe_expr::Evaluator;

use super::index::{END_OF_CHAIN, JoinIndex, Link};
use super::key_codes::{KeyCoder, KeyReader, bind_key_equality};
use crate::buffered::BufferedColumns;
use crate::join::plan::{Join, JoinType, LEFT, RIGHT};
use crate::join::residual::{CandidatePairs, Residual};

/// The number of build rows for which one task computes key codes.
const ROWS_PER_TASK: usize = 32 << 10;
/// A direct index may always take the memory budget divided by this constant.
const INDEX_MEMORY_DIVISOR: usize = 1024;
const MAX_SPARE_INDEX_BYTES: usize = 512 << 10;

pub struct ColumnarProbe {
    join: Arc<Join>,
    /// The build rows. For a join that keeps unmatched left rows, a row of NULLs follows them.
    build_columns: Arc<dyn TypedColumns>,
    build_row_count: usize,
    coder: KeyCoder,
    index: JoinIndex,
    left_keys: KeyReader,
    /// Compares the keys of a pair of rows, if their equal codes do not prove that they are equal.
    key_equality: Option<Residual>,
    /// All columns of both sides, which the conditions refer to.
    pair_origins: ColumnOrigins,
    output_origins: ColumnOrigins,
    /// For right and full joins, whether each build row has matched. Otherwise empty.
    matched_rows: Vec<AtomicBool>,
    max_batch_bytes: usize,
    _reservation: Reservation,
}

/// Pairs of a probe row and a build row, as two lists of indices.
#[derive(Default)]
struct RowPairs {
    left: Vec<u32>,
    right: Vec<u32>,
}

impl RowPairs {
    #[inline(always)]
    fn push(&mut self, left: u32, right: u32) {
        self.left.push(left);
        self.right.push(right);
    }
}

#[derive(Default)]
struct ProbeState {
    evaluator: Evaluator,
    candidates: CandidatePairs,
}

impl ColumnarProbe {
    pub fn new(join: Arc<Join>, build: BufferedColumns, resources: &Resources) -> Result<Self> {
        let BufferedColumns { mut columns, row_count, reservation, .. } = build;
        let coder = KeyCoder::new(&join, &columns);
        if join.kind.keeps_unmatched_left() {
            columns.0.iter_mut().for_each(|array| array.extend_nulls(1));
        }
        let build_columns: Arc<dyn TypedColumns> = Arc::new(DictionaryColumns(columns, Dictionary::new(row_count + 1)));
        let right_keys = KeyReader::new(&join, RIGHT);
        let mut codes = vec![0; row_count];
        let tasks = codes.chunks_mut(ROWS_PER_TASK).enumerate().collect();
        parallel::map_with_scratch(resources.thread_count, tasks, |evaluator: &mut Evaluator, (task_index, codes)| {
            let first_row = (task_index * ROWS_PER_TASK) as u32;
            let mut block = Block::default();
            let rows = (first_row..first_row + codes.len() as u32).collect();
            block.set_columns(SelectedRows::create(&build_columns, rows), codes.len());
            evaluator.for_each_chunk(
                &right_keys.projection,
                &mut block,
                &[],
                resources.max_batch_bytes(),
                |chunk| {
                    let chunk_codes = coder.compute_codes(&join, &right_keys, chunk)?;
                    codes[chunk.rows[0] as usize..][..chunk.len()].copy_from_slice(&chunk_codes);
                    Ok(0)
                },
            )?;
            block.deferred_error.map_or(Ok(()), Err)
        })?;
        let code_count = if let KeyCoder::Packed { code_count, .. } = coder { Some(code_count) } else { None };
        let spare_bytes = (resources.memory_budget_bytes / INDEX_MEMORY_DIVISOR).min(MAX_SPARE_INDEX_BYTES);
        let list_origins =
            |side: usize| (0..join.get_input_format(side).schema.columns.len()).map(move |column| (side, column));
        let right_outputs = list_origins(RIGHT).filter(|&(_, column)| join.outputs_right_column(column));
        Ok(Self {
            index: JoinIndex::build(&codes, code_count, spare_bytes, resources.thread_count)?,
            left_keys: KeyReader::new(&join, LEFT),
            key_equality: code_count.is_none().then(|| bind_key_equality(&join)),
            pair_origins: list_origins(LEFT).chain(list_origins(RIGHT)).collect(),
            output_origins: list_origins(LEFT).chain(right_outputs).collect(),
            matched_rows: (0..if join.kind.keeps_unmatched_right() { row_count } else { 0 })
                .map(|_| false.into())
                .collect(),
            build_columns,
            build_row_count: row_count,
            coder,
            max_batch_bytes: resources.max_batch_bytes(),
            _reservation: reservation,
            join,
        })
    }

    /// Whether the output can have many times more rows than the probe side.
    pub fn may_expand(&self) -> bool {
        self.join.kind.outputs_right_columns()
            && (self.index.has_duplicates() || self.join.kind.keeps_unmatched_right())
    }

    fn fill_block(&self, left: &Arc<dyn TypedColumns>, pairs: RowPairs, origins: &ColumnOrigins, block: &mut Block) {
        let row_count = pairs.left.len();
        let sources = [SelectedRows::create(left, pairs.left), SelectedRows::create(&self.build_columns, pairs.right)];
        block.set_columns(Arc::new(CombinedColumns { sources, column_origins: origins.clone() }), row_count);
    }

    /// Removes the `pairs` that do not satisfy the join's conditions.
    fn retain_matches(
        &self,
        left: &Arc<dyn TypedColumns>,
        pairs: &mut RowPairs,
        candidates: &mut CandidatePairs,
    ) -> Result<()> {
        for condition in self.key_equality.iter().chain(&self.join.residual) {
            let copy = RowPairs { left: pairs.left.clone(), right: pairs.right.clone() };
            self.fill_block(left, copy, &self.pair_origins, &mut candidates.pairs);
            let mask = condition.evaluate(candidates)?;
            candidates.pairs.reset();
            pairs.left = filter_by_mask(pairs.left.iter().copied(), &mask, true);
            pairs.right = filter_by_mask(pairs.right.iter().copied(), &mask, true);
        }
        Ok(())
    }

    /// Pairs the probe row `row` with up to `max_count` rows of the chain at `link`, and advances `link` past them.
    #[inline(always)]
    fn take_chain_rows(&self, row: usize, link: &mut Link, max_count: usize, pairs: &mut RowPairs) {
        for _ in 0..max_count {
            if *link == END_OF_CHAIN {
                break;
            }
            pairs.push(row as u32, *link - 1);
            *link = self.index.get_next_link(*link - 1);
        }
    }

    /// Returns the next block of candidate pairs, starting at the probe row `next_row`. Advances `next_row` to the first
    /// row that has more candidates.
    fn take_candidates(&self, links: &mut [Link], next_row: &mut usize) -> RowPairs {
        if !self.index.has_duplicates() {
            let mask = Vec::from_iter(links.iter().map(|&link| link != END_OF_CHAIN));
            *next_row = links.len();
            let left = find_true_indices(&mask);
            let mut right = gather_slice(links, &left);
            right.iter_mut().for_each(|link| *link -= 1);
            return RowPairs { left, right };
        }
        let mut pairs = RowPairs::default();
        while let Some(link) = links.get_mut(*next_row) {
            self.take_chain_rows(*next_row, link, get_tuning().block_rows - pairs.left.len(), &mut pairs);
            if *link != END_OF_CHAIN {
                break;
            }
            *next_row += 1;
        }
        pairs
    }

    /// Adds a pair with the row of NULLs for each row in `rows` that is not in `matches`.
    fn add_unmatched_left(&self, matches: RowPairs, rows: &mut std::ops::Range<u32>) -> RowPairs {
        let mut pairs = RowPairs::default();
        let null_row = self.build_row_count as u32;
        for (left, right) in matches.left.into_iter().zip(matches.right) {
            (rows.start..left).for_each(|unmatched| pairs.push(unmatched, null_row));
            pairs.push(left, right);
            rows.start = left + 1;
        }
        rows.for_each(|unmatched| pairs.push(unmatched, null_row));
        pairs
    }

    /// Returns whether each probe row has a match. A row's chain is followed only until a match is found.
    fn find_matched_rows(
        &self,
        left: &Arc<dyn TypedColumns>,
        mut links: Vec<Link>,
        candidates: &mut CandidatePairs,
    ) -> Result<Vec<bool>> {
        let has_candidate = Vec::from_iter(links.iter().map(|&link| link != END_OF_CHAIN));
        if self.key_equality.is_none() && self.join.residual.is_none() {
            return Ok(has_candidate);
        }
        let mut is_matched = vec![false; links.len()];
        let mut undecided_rows = filter_by_mask(0.., &has_candidate, true);
        // The number of candidates per row doubles in each round, so a row tests at most twice as many as it needs.
        let mut candidates_per_row = 1;
        while !undecided_rows.is_empty() {
            let mut pairs = RowPairs::default();
            for row in undecided_rows.iter().map(|&row| row as usize) {
                self.take_chain_rows(row, &mut links[row], candidates_per_row, &mut pairs);
            }
            self.retain_matches(left, &mut pairs, candidates)?;
            pairs.left.iter().for_each(|&row| is_matched[row as usize] = true);
            undecided_rows.retain(|&row| !is_matched[row as usize] && links[row as usize] != END_OF_CHAIN);
            candidates_per_row =
                (2 * candidates_per_row).min(1 + get_tuning().block_rows / undecided_rows.len().max(1));
        }
        Ok(is_matched)
    }

    /// Returns the output rows for the typed rows `left`.
    pub fn apply(self, left: Stream) -> Stream {
        let probe = Arc::new(self);
        let (end_sender, end_receiver) = crossbeam_channel::bounded(1);
        let matches = left.apply(ProbeOperator { probe: probe.clone(), end_sender });
        if probe.matched_rows.is_empty() {
            return matches;
        }
        // After an error, the operator is dropped without a message.
        matches.chain_lazily(move || end_receiver.recv().ok().map(|()| probe.stream_unmatched_right()))
    }

    fn stream_unmatched_right(self: Arc<Self>) -> Stream {
        let block_rows = get_tuning().block_rows;
        let mut block_starts = (0..self.build_row_count).step_by(block_rows);
        Stream::new(move |_, _| {
            let Some(start) = block_starts.next() else { return Ok(None) };
            let probe = self.clone();
            defer_load(move |batch, _| {
                let flags = probe.matched_rows[start..].iter().take(block_rows);
                let mask = Vec::from_iter(flags.map(|is_matched| is_matched.load(Relaxed)));
                let right = filter_by_mask(start as u32.., &mask, false);
                let pairs = RowPairs { left: (0..right.len() as u32).collect(), right };
                let null_columns: Arc<dyn TypedColumns> = Arc::new(NullColumns);
                probe.fill_block(&null_columns, pairs, &probe.output_origins, &mut batch.block);
                Ok(())
            })
        })
    }

    fn probe_batch(&self, batch: &mut Batch, state: &mut ProbeState, context: &mut OperatorContext<()>) -> Result<()> {
        let (block, kind) = (&mut batch.block, self.join.kind);
        block.disable_rejects();
        let mut links = Vec::with_capacity(block.len());
        state.evaluator.for_each_chunk(&self.left_keys.projection, block, &[], self.max_batch_bytes, |chunk| {
            self.index.look_up(&self.coder.compute_codes(&self.join, &self.left_keys, chunk)?, &mut links);
            Ok(0)
        })?;
        let left = block.typed.clone().expect("the probe side has been converted to columns");
        block.source_location = None;
        if !kind.outputs_right_columns() {
            let is_matched = self.find_matched_rows(&left, links, &mut state.candidates)?;
            let rows = filter_by_mask(0.., &is_matched, kind == JoinType::Semi);
            let row_count = rows.len();
            block.set_columns(SelectedRows::create(&left, rows), row_count);
            return Ok(());
        }
        let mut next_row = 0;
        // The probe rows whose candidates have all been tested, and that have not been output.
        let mut unreported_rows = 0..0;
        loop {
            let mut pairs = self.take_candidates(&mut links, &mut next_row);
            self.retain_matches(&left, &mut pairs, &mut state.candidates)?;
            if kind.keeps_unmatched_right() {
                pairs.right.iter().for_each(|&row| self.matched_rows[row as usize].store(true, Relaxed));
            }
            if kind.keeps_unmatched_left() {
                unreported_rows.end = next_row as u32;
                pairs = self.add_unmatched_left(pairs, &mut unreported_rows);
            }
            if next_row == links.len() {
                self.fill_block(&left, pairs, &self.output_origins, block);
                return Ok(());
            }
            if !pairs.left.is_empty() {
                context.emit_block(|output| self.fill_block(&left, pairs, &self.output_origins, output))?;
            }
        }
    }
}

struct ProbeOperator {
    probe: Arc<ColumnarProbe>,
    /// Receives a message once every batch has been probed.
    end_sender: Sender<()>,
}

impl Operator for ProbeOperator {
    type Local = ProbeState;
    type Ordered = ();

    fn process(&self, batch: &mut Batch, state: &mut ProbeState, context: &mut OperatorContext<()>) -> Result<()> {
        self.probe.probe_batch(batch, state, context)
    }

    fn finish(&self, _: &mut Batch, _: Vec<ProbeState>, _: &mut OperatorContext<()>) -> Result<()> {
        // There is no receiver unless the join keeps unmatched right rows.
        let _ = self.end_sender.send(());
        Ok(())
    }
}
