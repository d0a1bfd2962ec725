//! Runs a script as a function: it receives the first fields of each row, and each line that it writes becomes a last
//! field of the corresponding row. The field after the arguments is the guard: unless it is true, the script does not
//! receive the row, and the result is NULL.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hpipe_core::error::{Result, pluralize, quote_value};
use hpipe_core::failure;
use hpipe_core::row::convert::convert_batch;
use hpipe_core::row::{Batch, Stream};
use hpipe_core::runtime::resources::Resources;

use super::{Script, Task};
use crate::spool::{InputFactory, Spool, SpooledRows};

/// Returns the length of the arguments at the start of `row`, or `None` if its guard is not true.
fn find_arguments_len(row: &[u8], delimiter: u8, argument_count: usize) -> Option<usize> {
    memchr::memchr_iter(delimiter, row).nth(argument_count - 1).filter(|&len| row[len + 1..].starts_with(b"true"))
}

fn retain_arguments(batch: &mut Batch, delimiter: u8, argument_count: usize) {
    batch.scratch_rows.clear();
    let mut retained_rows = Vec::new();
    for (index, row) in (0..).zip(batch.block.rows.iter()) {
        if let Some(len) = find_arguments_len(row, delimiter, argument_count) {
            batch.scratch_rows.data.extend(&row[..len]);
            batch.scratch_rows.push(b"\n");
            retained_rows.push(index);
        }
    }
    batch.block.retain_line_numbers(&retained_rows);
    batch.swap_in_scratch_rows();
}

impl Script {
    /// `input` is opened twice, so that rows are not buffered for a script that buffers its output.
    pub(super) fn run_as_function(
        self: &Arc<Self>,
        mut input: InputFactory,
        task: Task,
        resources: &Resources,
    ) -> Result<Stream> {
        let result_format = self.function_result_format.clone().expect("the script is a function");
        let (input_dialect, argument_count) =
            (self.input_format.dialect.clone(), self.input_format.schema.columns.len());
        let input_row_count = Arc::new(AtomicUsize::new(0));
        let counter = input_row_count.clone();
        let mut arguments = Some(input()?.map(move |batch| {
            retain_arguments(batch, input_dialect.delimiter, argument_count);
            counter.fetch_add(batch.block.len(), Relaxed);
        }));
        let lines =
            self.run(Box::new(move || Ok(arguments.take().expect("a function is not retried"))), task, resources)?;
        let dialects = [self.output_format.dialect.clone(), result_format.dialect.clone()];
        let spool = Spool::new(resources);
        let (mut results, mut result_count) = (Vec::new(), 0);
        lines.map(move |batch| convert_batch(batch, &dialects[0], &dialects[1], 1)).for_each_in_order(
            resources,
            |block| {
                result_count += block.len();
                results.push(spool.store_block(block)?);
                Ok(())
            },
        )?;
        let row_count = input_row_count.load(Relaxed);
        if result_count != row_count {
            return Err(failure!(
                "the script function {} wrote {} for {}, and must write one for each",
                quote_value(self.spec.command.as_bytes()),
                pluralize(result_count, "line"),
                pluralize(row_count, "row")
            ));
        }
        let (input_dialect, delimiter) = (self.input_format.dialect.clone(), result_format.dialect.delimiter);
        let null_line = [result_format.dialect.null_marker(), b"\n"].concat();
        let input_column_count = result_format.schema.columns.len() - 1;
        let rows =
            input()?.map(move |batch| convert_batch(batch, &input_dialect, &result_format.dialect, input_column_count));
        let resources = resources.clone();
        Stream::from_producer(1, move |sender| {
            let mut results = ResultCursor { blocks: results.into_iter(), batch: Batch::default(), next_row: 0 };
            let mut output = Batch::default();
            rows.for_each_in_order(&resources, |block| {
                output.block.reset();
                for row in block.rows.iter() {
                    output.block.rows.data.extend(&row[..row.len() - 1]);
                    output.block.rows.data.push(delimiter);
                    output.block.rows.push(match find_arguments_len(row, delimiter, argument_count) {
                        Some(_) => results.take_line()?,
                        None => &null_line,
                    });
                }
                sender.send(&mut output.block)
            })
        })
    }
}

struct ResultCursor {
    blocks: std::vec::IntoIter<SpooledRows>,
    batch: Batch,
    next_row: usize,
}

impl ResultCursor {
    fn take_line(&mut self) -> Result<&[u8]> {
        while self.next_row == self.batch.block.len() {
            self.blocks.next().expect("each row has a result").move_to_batch(&mut self.batch)?;
            self.next_row = 0;
        }
        self.next_row += 1;
        Ok(self.batch.block.rows.get(self.next_row - 1))
    }
}
