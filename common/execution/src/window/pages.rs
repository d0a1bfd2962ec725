//! Random access by row index to sorted rows and their evaluated arguments, through an LRU cache of pages.

use std::ops::Range;
use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::key::KeyEncoder;
use hpipe_core::row::scan::Span;
use hpipe_core::row::{ArrayColumns, Block};
use hpipe_core::value::Value;
use hpipe_expr::{EvalResult, Evaluator};

use super::bind::{WindowFunction, Windows};
use crate::sort::{KeyBoundary, decode_records};

/// Enough pages for the current row, and for the frame start and end of several calls.
const MAX_CACHED_PAGES: usize = 16;

#[derive(Default)]
pub struct Page {
    pub block: Block,
    /// The `KeyBoundary` between each row and the previous row.
    pub boundaries: Vec<u32>,
    /// The evaluated arguments in row-major order, with `Windows::values_per_row` values for each row.
    values: Vec<Value<'static>>,
    /// The `PagedRows` index of the page's first row.
    first_row: usize,
}

impl Page {
    /// Fills `values` from `block`, which is sorted by `order`. For text, `spans` must contain its field offsets.
    pub fn evaluate_arguments(
        &mut self,
        windows: &Windows,
        order: &KeyEncoder,
        spans: &[Span],
        evaluator: &mut Evaluator,
    ) -> Result<()> {
        let mut typed_block = Block::default();
        let block = if order.has_stored_keys {
            typed_block.set_columns(
                Arc::new(ArrayColumns(decode_records(&self.block.rows, &windows.is_argument_column))),
                self.block.len(),
            );
            &mut typed_block
        } else {
            &mut self.block
        };
        block.disable_rejects();
        let values = &mut self.values;
        values.clear();
        evaluator.for_each_chunk(&windows.encoder.projection, block, spans, usize::MAX >> 20, |chunk| {
            let mut vectors = Vec::new();
            for call in &windows.calls {
                vectors.extend(match &call.function {
                    WindowFunction::Aggregate(aggregate, _) => aggregate.evaluate_arguments(chunk)?,
                    WindowFunction::Positional(.., arguments) => {
                        arguments.iter().map(|argument| argument.evaluate(chunk)).collect::<EvalResult<_>>()?
                    }
                });
            }
            if let Some(key) = &windows.range_key {
                vectors.push(key.evaluate(chunk)?);
            }
            (0..chunk.len())
                .for_each(|index| values.extend(vectors.iter().map(|vector| vector.get(index).to_static())));
            Ok(0)
        })?;
        block.deferred_error.take().map_or(Ok(()), Err)
    }
}

pub struct PagedRows<'a> {
    /// The cached pages, most recently used first.
    pages: Vec<Page>,
    /// The index of each page's first row, followed by the total row count.
    page_starts: Vec<usize>,
    load_page: &'a mut dyn FnMut(usize) -> Result<Page>,
    values_per_row: usize,
}

impl<'a> PagedRows<'a> {
    /// `page_lens` yields each page's row count. `load_page` is called with a page index on each cache miss.
    pub fn new(
        page_lens: impl Iterator<Item = usize>,
        values_per_row: usize,
        load_page: &'a mut dyn FnMut(usize) -> Result<Page>,
    ) -> Self {
        let mut page_starts = vec![0];
        let mut row_count = 0;
        for len in page_lens {
            row_count += len;
            page_starts.push(row_count);
        }
        Self { pages: Vec::new(), page_starts, load_page, values_per_row }
    }

    pub fn len(&self) -> usize {
        self.page_starts[self.page_starts.len() - 1]
    }

    /// Returns the most recently used page, so that its allocations can be reused.
    pub fn into_page(mut self) -> Option<Page> {
        self.pages.truncate(1);
        self.pages.pop()
    }

    /// Returns the page that contains `row`, and the index of the row within that page.
    #[inline(always)]
    fn locate_row(&mut self, row: usize) -> Result<(&Page, usize)> {
        if self.pages.first().is_none_or(|page| row.wrapping_sub(page.first_row) >= page.boundaries.len()) {
            self.fetch_page(row)?;
        }
        Ok((&self.pages[0], row - self.pages[0].first_row))
    }

    #[inline(never)]
    fn fetch_page(&mut self, row: usize) -> Result<()> {
        let page_index = self.page_starts.partition_point(|&first_row| first_row <= row) - 1;
        let first_row = self.page_starts[page_index];
        let page = match self.pages.iter().position(|page| page.first_row == first_row) {
            Some(cache_index) => self.pages.remove(cache_index),
            None => Page { first_row, ..(self.load_page)(page_index)? },
        };
        self.pages.insert(0, page);
        self.pages.truncate(MAX_CACHED_PAGES);
        Ok(())
    }

    /// Returns a padded slice that starts at `row`, and the row's length.
    #[inline(always)]
    pub fn get_row(&mut self, row: usize) -> Result<(&[u8], usize)> {
        self.locate_row(row).map(|(page, index)| page.block.rows.padded(index))
    }

    #[inline(always)]
    pub fn get_values(&mut self, row: usize, value_range: Range<usize>) -> Result<&[Value<'static>]> {
        let values_per_row = self.values_per_row;
        self.locate_row(row).map(|(page, index)| &page.values[index * values_per_row..][value_range])
    }

    /// Returns the value of `Windows::range_key` for `row`.
    pub fn get_range_key(&mut self, row: usize) -> Result<Value<'static>> {
        self.get_values(row, self.values_per_row - 1..self.values_per_row).map(|key| key[0].clone())
    }

    /// Returns the first row after `row` with different ORDER BY keys, or `end` if there is none before `end`.
    #[inline(always)]
    pub fn find_peer_group_end(&mut self, mut row: usize, end: usize) -> Result<usize> {
        row += 1;
        while row < end && self.locate_row(row).map(|(page, index)| page.boundaries[index] == KeyBoundary::SAME_KEY)? {
            row += 1;
        }
        Ok(row)
    }
}
