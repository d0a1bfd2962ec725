//! Writes blocks in order, compressing on all threads.

use std::fs::File;
use std::io::ErrorKind;

use hpipe_core::error::{Error, Kind, Result, ResultExt};
use hpipe_core::row::Relation;
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::runtime::reorder::ReorderBuffer;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::runtime::stats::{STATS, prepare_for_stdout};
use hpipe_core::runtime::streams;

use super::framing::{Framing, MemberSplitter};
use crate::codec::Codec;
use crate::input::{UTF8_BOM, starts_with_bom};

pub struct Destination<'a> {
    pub file: &'a File,
    pub name: &'a str,
    pub codec: Option<Codec>,
    /// Whether a broken pipe is a normal end of output instead of a failure.
    pub allows_broken_pipe: bool,
    /// Whether the file belongs to a table with a manifest. Readers do not strip a byte-order mark from such a file.
    pub has_manifest: bool,
}

impl Destination<'_> {
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        if self.allows_broken_pipe && !bytes.is_empty() {
            prepare_for_stdout();
        }
        match streams::write_all(self.file, bytes) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe && self.allows_broken_pipe => {
                Err(Error::new(Kind::OutputClosed, "the reader closed the pipe".into()))
            }
            result => result.context(self.name),
        }
    }

    /// Returns the prefix for a file that starts with `text`. Readers strip one leading byte-order mark, so if `text`
    /// starts with one, a second is prepended to preserve it.
    fn get_bom_prefix(&self, text: &[u8]) -> &'static [u8] {
        if starts_with_bom(text) && !self.has_manifest { UTF8_BOM } else { b"" }
    }
}

/// `header` is written with the first rows, so a job that fails before producing a row prints nothing.
pub fn write_rows(relation: Relation, header: Buffer, destination: &Destination, resources: &Resources) -> Result<()> {
    write_framed_rows(relation, header, destination, destination.codec.map(Framing::Compressed), resources)
}

pub(super) fn write_framed_rows(
    relation: Relation,
    mut header: Buffer,
    destination: &Destination,
    framing: Option<Framing>,
    resources: &Resources,
) -> Result<()> {
    let thread_count =
        if destination.codec.is_some() { resources.compression_thread_count() } else { resources.thread_count };
    let dialect = relation.format.dialect;
    dialect.unescape_separators(&mut header);
    let write = |bytes: &[u8]| {
        STATS.bytes_out.add(bytes.len());
        destination.write(bytes)
    };
    let build_preamble = |header: &[u8], rows: &[u8]| {
        [destination.get_bom_prefix(if header.is_empty() { rows } else { header }), header].concat()
    };
    let (mut header, header_to_compress) = if framing.is_some() { (None, Some(header)) } else { (Some(header), None) };

    let reorder_buffer = ReorderBuffer::new(resources, |bytes: &[u8]| {
        if !bytes.is_empty()
            && let Some(header) = header.take()
        {
            write(&build_preamble(&header, bytes))?;
        }
        write(bytes)
    });
    relation.rows.for_each(
        &resources.with_threads(thread_count),
        (header_to_compress, MemberSplitter::default()),
        |batch, context| {
            STATS.rows_out.add(batch.block.len());
            let data = &mut batch.block.rows.data;
            dialect.unescape_separators(data);
            let Some(framing) = framing else { return reorder_buffer.submit(context.task, data) };
            let (members, compressed) = (&mut batch.keys.data, &mut batch.scratch_rows.data);
            compressed.clear();
            let position = context.in_order(|(header, splitter)| {
                if (!data.is_empty() || batch.is_last)
                    && let Some(header) = header.take()
                {
                    splitter.buffered.extend(&build_preamble(&header, data));
                }
                Ok(splitter.split(data, framing, batch.is_last, members))
            })?;
            if let Some(position) = position {
                framing.encode(members, position, compressed).context(destination.name)?;
            }
            reorder_buffer.submit(context.task, compressed)
        },
    )?;
    drop(reorder_buffer);
    header.map_or(Ok(()), |header| write(&build_preamble(&header, b"")))
}
