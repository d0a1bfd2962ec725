//! Opens one source: detects its format, reads its header, and streams the rest as blocks.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hpipe_core::error::{Result, ResultExt};
use hpipe_core::failure;
use hpipe_core::row::{Block, Dialect, LineCounts, Stream, Style, rejects, skip_load};
use hpipe_core::runtime::resources::{KB, MB, Resources};
use hpipe_core::runtime::spill::SpillFile;
use hpipe_core::runtime::stats::STATS;
use hpipe_core::runtime::{pipe_status, streams};

use super::charset::Charset;
use super::file::{TextFile, read_file_blocks};
use super::file_version::{FileVersion, WatchedFile, WatchedReader};
use super::footer::FooterSkipper;
use super::header_reader::{HeaderReader, Preamble};
use super::line_cleanup::EscapedQuoteReader;
use super::pipe::{CommandOutput, CountingReader, InputPipe};
use super::sniff::{ExpectedContent, decode_text, peek_head, starts_with_bom};
use super::{Lines, Location, Normalizer, ReadOptions, Source};
use crate::codec::{Codec, Reader};
use crate::format::sequence_file::{self, LineBreakPolicy, RecordOptions};
use crate::format::{BinaryFile, StorageFormat, open_binary_file};
use crate::store::{ByteSource, FileIdentity};
use crate::table::is_hpipe_data_file;

pub struct OpenedSource {
    pub preamble: Preamble,
    pub storage: StorageFormat,
    pub body: Body,
    /// The memory needed to decompress the file, in bytes.
    pub decoder_memory_bytes: usize,
}

pub enum Body {
    /// Uncompressed text in a seekable file, which threads can read in parallel.
    File { file: TextFile, version: FileVersion, line_counts: LineCounts },
    Stream {
        lines: Box<Lines>,
        is_fully_buffered: bool,
        line_counts: LineCounts,
        /// The bytes read but not yet added to `STATS.bytes_in`.
        unreported_bytes: Arc<AtomicUsize>,
    },
    /// A binary file and its version, which is `None` for a temporary copy of a stream.
    Binary(Box<dyn BinaryFile>, Option<FileVersion>),
}

impl OpenedSource {
    pub fn new(source: &Source, header_reader: &HeaderReader) -> Result<Self> {
        let name = source.name();
        let options = &header_reader.options;
        let RawSource { file, raw_reader, announced_dialect } = open_raw_source(source, &name, options)?;
        let unreported_bytes = Arc::default();
        let (head, raw_reader) =
            peek_head(Box::new(CountingReader(raw_reader, Arc::clone(&unreported_bytes)))).context(&name)?;
        let is_hpipe_text = source.has_manifest && source.reducer.is_some() && source.storage.is_text();
        if !is_hpipe_text && let Some(storage) = StorageFormat::from_magic_bytes(&head) {
            return Self::open_binary(storage, file, raw_reader, source, options);
        }
        if source.storage.is_binary() && !head.is_empty() {
            return Err(failure!("{name}: this is not {}, as the files of its table are", source.storage));
        }
        let path = source.path().unwrap_or(Path::new(""));
        let is_sequence_file = head.starts_with(sequence_file::MAGIC);
        if source.serde.is_sequence_file && !is_sequence_file && !head.is_empty() {
            return Err(failure!("{name}: this is not a SequenceFile, as the files of its table are"));
        }
        let record_options = is_sequence_file.then(|| choose_record_options(source));
        let escapes_records =
            record_options.as_ref().is_some_and(|options| options.line_breaks == LineBreakPolicy::Escape);
        let (mut text, mut bom_len) = match record_options {
            Some(record_options) => {
                let lines = sequence_file::create_line_reader(raw_reader, record_options).context(&name)?;
                (
                    match find_charset(source, options) {
                        Some(charset) => charset.create_decoder(lines),
                        None => lines,
                    },
                    None,
                )
            }
            None => decode_text(&head, raw_reader, path, &name, choose_expected_content(source, options, &head)?)?,
        };
        if let Some(line_count) = source.serde.footer_line_count {
            (text, bom_len) = (Box::new(FooterSkipper::new(text, line_count.get())), None);
        }
        let mut dialect: Dialect = source.dialect.clone();
        if source.storage == StorageFormat::Jsonl {
            dialect = Dialect::default();
        } else if escapes_records {
            dialect.style = Style::Escaped;
        } else if let Some(announced) = announced_dialect.filter(|announced| options.accepts_dialect(announced)) {
            dialect = if options.nulls.is_empty() { announced } else { Dialect { nulls: dialect.nulls, ..announced } };
        } else if options.has_escaped_quotes() && !source.has_manifest {
            (text, bom_len) = (
                Box::new(EscapedQuoteReader::new(io::BufReader::with_capacity(256 * KB, text), dialect.delimiter)),
                None,
            );
        }
        // `--lenient` follows Hive, in which a trailing backslash does not continue a row.
        let mut lines = Lines::new(text, &name, &dialect, !options.lenient)?;
        let preamble = header_reader.read_preamble(&mut lines, source)?;
        let line_counts = LineCounts {
            file_name: options.copied_stream_name.as_ref().map_or(name, |name| format!("the rows of {name}")),
            path: source.path().map(Into::into),
            leading_line_count: if options.copied_stream_name.is_some() { 0 } else { lines.lines_taken },
            may_start_with_header: preamble.columns.is_none() && source.storage.is_text() && !source.has_manifest,
            has_table_definition: source.has_manifest || options.definition.is_some(),
            ..LineCounts::default()
        };
        let is_fully_buffered = lines.is_fully_buffered(source.size.is_some())?;
        let is_seekable = lines.terminator == b'\n' && (!is_fully_buffered || source.range.is_some());
        let body = match (file, bom_len) {
            (Some(SeekableFile { file, version, offset, local_file }), Some(bom_len)) if is_seekable => {
                let text = offset + bom_len + lines.bytes_taken..version.size();
                // Seek to the end, so that a shared stdin has the offset that a sequential read would leave.
                if let Some(local_file) = local_file {
                    (&local_file.file).seek(SeekFrom::Start(text.end)).context(&line_counts.file_name)?;
                }
                Body::File {
                    file: TextFile { file, data_range: text, has_line_continuations: lines.has_line_continuations },
                    version,
                    line_counts,
                }
            }
            _ => Body::Stream { lines: Box::new(lines), is_fully_buffered, line_counts, unreported_bytes },
        };
        Ok(Self {
            preamble,
            storage: source.storage,
            body,
            decoder_memory_bytes: Codec::detect(&head, path).map_or(0, |codec| codec.estimate_decoder_memory(&head)),
        })
    }

    fn open_binary(
        storage: StorageFormat,
        file: Option<SeekableFile>,
        mut raw_reader: Reader,
        source: &Source,
        options: &ReadOptions,
    ) -> Result<Self> {
        let name = &source.name();
        let version = file.as_ref().map(|file| file.version);
        let file = match file {
            Some(SeekableFile { file, offset: 0, .. }) => file,
            _ => {
                let spill_directory = options.spill_directory.clone().unwrap_or_else(std::env::temp_dir);
                let mut spill_file = SpillFile::create_anonymous(&spill_directory)?;
                io::copy(&mut raw_reader, &mut spill_file)
                    .and_then(|_| WatchedFile::new(spill_file, None))
                    .context(name)?
            }
        };
        let file = open_binary_file(storage, &source.serde, file, name)?;
        let normalizer = Normalizer::new(Dialect::lossless(), b'\n', options.lenient);
        let columns = Some(file.columns().to_vec()).filter(|columns| !columns.is_empty());
        Ok(Self {
            preamble: Preamble { columns, ..Preamble::new(normalizer) },
            storage,
            body: Body::Binary(file, version),
            decoder_memory_bytes: 0,
        })
    }

    /// The dialect of the rows that this source yields.
    pub fn dialect(&self) -> Dialect {
        if self.storage.is_text() { self.preamble.normalizer.dialect.clone() } else { Dialect::lossless() }
    }

    /// Returns the file's current version if it can be split into byte ranges. A binary file is splittable only if
    /// `by_row_groups` is set.
    pub fn get_splittable_version(&self, by_row_groups: bool) -> Option<FileVersion> {
        match self.body {
            // CSV is not splittable: whether a line feed ends a row depends on the quotes before it.
            Body::File { version, .. } if self.preamble.normalizer.dialect.style != Style::Csv => Some(version),
            Body::Binary(_, version) if by_row_groups => version,
            _ => None,
        }
    }

    /// Returns the normalized rows of a text or JSON lines source. Up to `read_ahead_bytes` are prefetched.
    pub fn into_lines(self, source: &Source, resources: &Resources, read_ahead_bytes: usize) -> Result<Stream> {
        /// The decompressor may use this much memory even if it exceeds the `-S` limit. It covers the window sizes of
        /// all common compression levels.
        const MIN_DECODER_ALLOWANCE_BYTES: usize = 9 * MB;
        if self.decoder_memory_bytes > resources.process_budget_bytes.max(MIN_DECODER_ALLOWANCE_BYTES) {
            let required_mb = self.decoder_memory_bytes.div_ceil(MB);
            return Err(failure!(
                "{}: it takes {required_mb} MB to decompress, which is more than -S allows",
                source.name()
            ));
        }
        let block_size = resources.block_size();
        let decoder_reservation = resources.pool.reserve(self.decoder_memory_bytes);

        let rows = match self.body {
            Body::Binary(..) => unreachable!("a binary file has no lines"),
            Body::File { mut file, line_counts, .. } => {
                let range = source.range.clone().unwrap_or(0..file.data_range.end);
                file.file = file
                    .file
                    .with_prefetch(range.start.saturating_sub(1)..range.end, read_ahead_bytes)
                    .unwrap_or(file.file);
                STATS.bytes_in.add(if range.start == 0 { file.data_range.start as usize } else { 0 });
                let lines = read_file_blocks(file, range, line_counts, block_size, |len| STATS.bytes_in.add(len))?;
                let dialect = &self.preamble.normalizer.dialect;
                if dialect.style == Style::Csv {
                    super::csv::align_blocks_to_rows(lines, dialect.delimiter)
                } else {
                    lines
                }
            }
            Body::Stream { mut lines, is_fully_buffered, line_counts, unreported_bytes } => {
                let line_counts = Arc::new(line_counts);
                let mut read_block = move |block: &mut Block| {
                    let has_rows = lines.read_block(block, block_size, &line_counts);
                    STATS.bytes_in.add(unreported_bytes.swap(0, Relaxed));
                    has_rows
                };
                // A command is always read on a producer thread, so that `--limit` can end the run while a read from
                // the command is blocked.
                if is_fully_buffered
                    || (resources.thread_count == 1 && !matches!(source.location, Location::Command(_)))
                {
                    let mut rows =
                        Stream::new(move |batch, _| if read_block(&mut batch.block)? { skip_load() } else { Ok(None) });
                    if !is_fully_buffered && source.size.is_none() {
                        // Readiness cannot be probed without a read that may block, so report the stream as ready only
                        // if `timeout` is non-zero.
                        rows.readiness_probe = Some(Arc::new(|timeout| !timeout.is_zero()));
                    }
                    rows
                } else {
                    // Queue at most 2 blocks of a pipe: the kernel already buffers it, and queued blocks are evicted
                    // from the CPU cache.
                    let queue_capacity =
                        (read_ahead_bytes / block_size).clamp(1, if source.size.is_some() { usize::MAX } else { 2 });
                    Stream::from_producer(queue_capacity, move |sender| {
                        let mut block = Block::default();
                        while read_block(&mut block)? {
                            // An oversized block is followed by empty blocks, so that it occupies queue slots in
                            // proportion to its size.
                            let slot_count = (block.rows.data.len() / block_size).clamp(1, queue_capacity);
                            for _ in 0..slot_count {
                                sender.send(&mut block)?;
                            }
                        }
                        Ok(())
                    })?
                }
            }
        };
        let normalizer = Arc::new(self.preamble.normalizer);
        Ok(rows.with_reservation(decoder_reservation).map(move |batch| {
            if rejects::is_enabled() { normalizer.apply_with_rejects(batch) } else { normalizer.apply(batch) }
        }))
    }
}

fn find_charset(source: &Source, options: &ReadOptions) -> Option<Charset> {
    match &source.serde.encoding {
        Some(name) => Charset::from_java_name(name),
        None => encoding_rs::Encoding::for_label(options.encoding.as_ref()?.as_bytes()).map(Charset::from),
    }
}

fn choose_expected_content(source: &Source, options: &ReadOptions, head: &[u8]) -> Result<ExpectedContent> {
    let is_hpipe_text = source.serde.encoding.is_none()
        && ((source.has_manifest && source.reducer.is_some())
            || (starts_with_bom(head) && is_hpipe_data_file(source.path().unwrap_or(Path::new("")))?));
    Ok(match find_charset(source, options) {
        _ if is_hpipe_text => ExpectedContent::HpipeText,
        Some(charset) if !crate::format::TypedLine::is_at_start_of(head) => ExpectedContent::Encoded(charset),
        _ if options.lenient => ExpectedContent::AnyBytes,
        _ => ExpectedContent::Text,
    })
}

fn choose_record_options(source: &Source) -> RecordOptions {
    let Source { serde, dialect, .. } = source;
    let can_escape = serde.is_sequence_file
        && !serde.has_line_format()
        && serde.encoding.is_none()
        && dialect.style == Style::Plain
        && Dialect { style: Style::Escaped, ..dialect.clone() }.find_conflict().is_none();
    let line_breaks = match source.storage {
        StorageFormat::Jsonl => LineBreakPolicy::ReplaceWithSpace,
        _ if can_escape => LineBreakPolicy::Escape,
        _ => LineBreakPolicy::Reject,
    };
    RecordOptions { ignores_keys: serde.is_sequence_file, line_breaks, dialect: dialect.clone() }
}

/// A regular file or a remote object.
struct SeekableFile {
    file: Arc<dyn ByteSource>,
    version: FileVersion,
    /// The offset at which the input starts, which can be non-zero for a redirected stdin.
    offset: u64,
    /// The open local file, whose offset may be shared with other processes. `None` for a remote object.
    local_file: Option<Arc<WatchedFile>>,
}

struct RawSource {
    file: Option<SeekableFile>,
    raw_reader: Reader,
    /// The dialect announced by the hpipe tool that writes to this pipe, if any.
    announced_dialect: Option<Dialect>,
}

fn open_raw_source(source: &Source, name: &str, options: &ReadOptions) -> Result<RawSource> {
    let table_overwritten_error =
        || failure!("{name}: the table was overwritten while it was being read; run the command again");
    if let Some((file, version)) = source.open_remote_file()?.zip(source.version) {
        let raw_reader = Box::new(file.create_reader(8 * MB));
        return Ok(RawSource {
            file: Some(SeekableFile { file: Arc::new(file), version, offset: 0, local_file: None }),
            raw_reader,
            announced_dialect: None,
        });
    }
    let mut file = match &source.location {
        Location::Command(command) => {
            let command = CommandOutput::start(command)?;
            return Ok(RawSource {
                file: None,
                announced_dialect: command.output.dialect.clone(),
                raw_reader: Box::new(command),
            });
        }
        Location::Stdin => streams::open_stdin().context(name)?,
        Location::Path(path) => {
            if source.size.is_none() {
                pipe_status::reset_fifo(path);
            }
            match File::open(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound && source.identity.is_some() => {
                    Err(table_overwritten_error())
                }
                file => file.context(name),
            }?
        }
    };
    let metadata = file.metadata().context(name)?;
    if source.identity.is_some_and(|listed| listed != FileIdentity::from(&metadata)) {
        return Err(table_overwritten_error());
    }
    // Files in /proc report a size of 0, so an empty file is read as a stream.
    if !metadata.is_file() || (metadata.len() == 0 && source.version.is_none()) {
        let pipe = InputPipe::open(file, options.pipe_trust).map_err(|error| error.context(name))?;
        return Ok(RawSource { file: None, announced_dialect: pipe.dialect.clone(), raw_reader: Box::new(pipe) });
    }
    let offset = file.stream_position().context(name)?;
    let file = WatchedFile::new(file, source.version).context(name)?;
    let seekable = SeekableFile { file: file.clone(), version: file.version, offset, local_file: Some(file.clone()) };
    Ok(RawSource { raw_reader: Box::new(WatchedReader(file)), file: Some(seekable), announced_dialect: None })
}
