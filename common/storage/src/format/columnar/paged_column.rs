//! A column chunk whose pages are read only when a batch needs their rows.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bumpalo::Bump;
use hpipe_core::error::{Error, Result};
use hpipe_core::row::Dictionary;
use hpipe_core::value::{Type, Vector};

use super::parquet_pages::{DataPage, DataPageReader};
use super::parquet_plain::ValueLayout;

/// Opens the chunk. It is called only once the column is needed, because opening a remote chunk starts to fetch it.
pub type PageReaderOpener = Box<dyn FnOnce() -> Result<DataPageReader> + Send>;

/// Consecutive pages, each with the index of its first row in the row group.
#[derive(Default)]
pub struct PageRun(Vec<(usize, Arc<DataPage>)>);

pub struct PagedColumn {
    open_reader: Option<PageReaderOpener>,
    reader: Option<DataPageReader>,
    row_count: usize,
    /// The first row of the next page of `reader`.
    next_row: usize,
    /// The pages that have been read, and that an unfinished batch may need.
    pages: VecDeque<(usize, Arc<DataPage>)>,
    /// The first error, which is also the result of every later read that needs a new page.
    error: Option<Error>,
}

impl PagedColumn {
    pub fn new(open_reader: PageReaderOpener, row_count: usize) -> Self {
        Self {
            open_reader: Some(open_reader),
            reader: None,
            row_count,
            next_row: 0,
            pages: VecDeque::new(),
            error: None,
        }
    }

    /// Whether `load_pages` would have to read a page for the rows before `end_row`.
    pub fn needs_read(&self, end_row: usize) -> bool {
        self.next_row < end_row && self.error.is_none()
    }

    /// Returns the pages that contain `rows`. No batch needs a row before `first_needed_row` any more.
    pub fn load_pages(&mut self, rows: Range<usize>, first_needed_row: usize) -> Result<PageRun> {
        while self.pages.pop_front_if(|(start, page)| *start + page.row_count <= first_needed_row).is_some() {}
        self.open();
        while self.needs_read(rows.end) {
            self.error = self.advance(first_needed_row).err();
        }
        if let Some(error) = self.error.as_ref().filter(|_| self.next_row < rows.end) {
            return Err(error.clone());
        }
        let overlaps =
            |(start, page): &&(usize, Arc<DataPage>)| *start < rows.end && start + page.row_count > rows.start;
        Ok(PageRun(self.pages.iter().filter(overlaps).cloned().collect()))
    }

    /// Opens the chunk, unless it is open.
    pub fn open(&mut self) {
        match self.open_reader.take().map(|open_reader| open_reader()) {
            Some(Ok(reader)) => self.reader = Some(reader),
            Some(Err(error)) => self.error = Some(error),
            None => {}
        }
    }

    /// Skips or reads one page.
    fn advance(&mut self, first_needed_row: usize) -> Result<()> {
        let reader = self.reader.as_mut().expect("a column that failed to open is not read again");
        if self.next_row < first_needed_row
            && let Some(row_count) = reader.try_skip_page(first_needed_row - self.next_row)?
        {
            self.next_row += row_count;
        } else if let Some(page) = reader.read_page(self.row_count - self.next_row)? {
            let start = self.next_row;
            self.next_row += page.row_count;
            self.pages.push_back((start, Arc::new(page)));
        }
        Ok(())
    }
}

/// Converts `rows`, which count from the row group's row `first_row`, to rows of the page that starts at `page_start`.
fn to_page_rows(rows: &[u32], first_row: usize, page_start: usize) -> Vec<u32> {
    // The shift is negative for a page that starts after `first_row`.
    let shift = first_row.wrapping_sub(page_start) as u32;
    rows.iter().map(|row| row.wrapping_add(shift)).collect()
}

fn is_ascending(rows: &[u32]) -> bool {
    rows.iter().zip(rows.iter().skip(1)).fold(true, |is_ascending, (row, next)| is_ascending & (row <= next))
}

impl PageRun {
    /// Splits the ascending `rows`, which count from the row group's row `first_row`, by page. Yields each page that has
    /// any of them, with their indices in it.
    fn split_rows(&self, first_row: usize, mut rows: &[u32]) -> impl Iterator<Item = (&DataPage, Vec<u32>)> {
        self.0.iter().filter_map(move |(start, page)| {
            let count = rows.partition_point(|&row| first_row + (row as usize) < start + page.row_count);
            let page_rows = rows.split_off(..count).filter(|page_rows| !page_rows.is_empty())?;
            Some((&**page, to_page_rows(page_rows, first_row, *start)))
        })
    }

    /// `None` if there is no page.
    pub fn get_layout(&self) -> Option<ValueLayout> {
        self.0.first().map(|(_, page)| page.get_layout())
    }

    /// Returns the values of `rows`, which count from the row group's row `first_row`.
    pub fn gather<'a>(&'a self, first_row: usize, rows: &[u32], ty: Type, arena: &'a Bump) -> Result<Vector<'a>> {
        assert!(is_ascending(rows), "filters and joins preserve the order of a scan's rows");
        let mut values = None;
        let mut gathered_count = 0;
        for (page, page_rows) in self.split_rows(first_row, rows) {
            let page_values = page.gather(page_rows)?;
            if page_values.len() == rows.len() {
                return Ok(page_values);
            }
            let indices = Vec::from_iter(gathered_count..gathered_count + page_values.len() as u32);
            values.get_or_insert_with(|| Vector::with_len(ty, rows.len())).scatter(&page_values, &indices, arena);
            gathered_count += indices.len() as u32;
        }
        Ok(values.unwrap_or_else(|| Vector::with_len(ty, 0)))
    }

    /// See `TypedColumns::read_dictionary_indices`.
    pub fn read_dictionary_indices(&self, first_row: usize, rows: &[u32]) -> Option<(Dictionary, Vec<u32>)> {
        assert!(is_ascending(rows), "filters and joins preserve the order of a scan's rows");
        let mut pages =
            self.split_rows(first_row, rows).map(|(page, page_rows)| page.read_dictionary_indices(page_rows));
        let (dictionary, mut indices) = pages.next()??;
        for page in pages {
            indices.extend(page.filter(|(other, _)| *other == dictionary)?.1);
        }
        Some((dictionary, indices))
    }
}
