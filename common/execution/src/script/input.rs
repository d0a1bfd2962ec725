//! Writes rows to a script's stdin.

use hpipe_core::error::MessageStyle;
use std::io::PipeWriter;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use hpipe_core::error::{Error, Result};
use hpipe_core::row::convert::convert_batch;
use hpipe_core::row::{Dialect, Format, Stream};
use hpipe_core::runtime::backoff::Backoff;
use hpipe_core::runtime::resources::Resources;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

/// The input of a script, known to have at least one row.
pub struct ScriptInput {
    /// The bytes that were read ahead to check that the input is not empty.
    peeked_bytes: Vec<u8>,
    peeked_row_count: usize,
    remaining_rows: Stream,
    resources: Resources,
}

impl ScriptInput {
    /// Converts `rows` from `input_format` to `script_dialect`. Returns `None` if there are no rows.
    pub fn new(
        rows: Stream,
        input_format: &Format,
        script_dialect: Dialect,
        resources: &Resources,
    ) -> Result<Option<Self>> {
        let input_dialect = input_format.dialect.clone();
        let column_count = input_format.schema.columns.len();
        let is_hql = input_format.message_style == MessageStyle::Sql;
        let mut remaining_rows = rows.map(move |batch| {
            convert_batch(batch, &input_dialect, &script_dialect, column_count);
            if let Some(error) = batch.block.deferred_error.take_if(|_| is_hql) {
                let hint = "remove it with regexp_replace, or give TRANSFORM a ROW FORMAT with ESCAPED BY";
                batch.block.deferred_error = Some(error.replace_option_hints(&["--to csv"], hint));
            }
            script_dialect.unescape_for_script(&mut batch.block.rows.data);
        });
        let mut peeked_bytes = Vec::new();
        let row_count = AtomicUsize::new(0);
        remaining_rows.for_each_until(
            &resources.with_threads(1),
            &mut peeked_bytes,
            || row_count.load(SeqCst) > 0,
            |batch, context| {
                row_count.fetch_add(batch.block.len(), SeqCst);
                context.in_order(|peeked_bytes| {
                    peeked_bytes.extend_from_slice(&batch.block.rows.data);
                    Ok(())
                })
            },
        )?;
        let peeked_row_count = row_count.into_inner();
        Ok((peeked_row_count > 0).then(|| Self {
            peeked_bytes,
            peeked_row_count,
            remaining_rows,
            resources: resources.clone(),
        }))
    }

    /// Whether the input may never end.
    pub fn is_unbounded(&self) -> bool {
        self.remaining_rows.size_hint == Stream::UNKNOWN_SIZE
    }

    /// Writes all rows to `stdin`, and returns the number of bytes written. `record_input` receives the bytes and the row
    /// count of each block before the script does. If `continues_after_exit` is set, it also receives those that remain
    /// when the script has ended.
    pub fn write_to(
        self,
        stdin: &PipeWriter,
        continues_after_exit: bool,
        mut record_input: impl FnMut(&[u8], usize) -> Result<()> + Send,
    ) -> Result<u64> {
        let mut backoff = Backoff::for_pipe(stdin);
        let mut total_bytes = 0;
        let mut pipe_result = Ok(());
        let mut write = |bytes: &[u8], row_count: usize| {
            record_input(bytes, row_count)?;
            total_bytes += bytes.len() as u64;
            pipe_result = pipe_result.clone().and_then(|()| write_with_backoff(stdin, bytes, &mut backoff));
            if continues_after_exit { Ok(()) } else { pipe_result.clone() }
        };
        write(&{ self.peeked_bytes }, self.peeked_row_count)?;
        self.remaining_rows.for_each_in_order(&self.resources, |block| write(&block.rows.data, block.len()))?;
        pipe_result.map(|()| total_bytes)
    }
}

fn write_with_backoff(pipe: &PipeWriter, mut bytes: &[u8], backoff: &mut Backoff) -> Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(pipe, bytes) {
            Ok(bytes_written) => bytes = &bytes[bytes_written..],
            Err(Errno::AGAIN | Errno::INTR) => {}
            // The attempt also holds the pipe's read end, so EPIPE occurs only after the attempt has ended.
            Err(Errno::PIPE) => return Err(Error::cancelled()),
            Err(error) => return Err(hpipe_core::failure!("cannot write to a script: {error}")),
        }
        if !bytes.is_empty() && backoff.sleep(pipe) == 0 {
            let _ = poll(&mut [PollFd::new(pipe, PollFlags::OUT)], None);
        }
    }
    Ok(())
}
