//! Writes rows to standard output, or atomically to a file.

mod encoding;
mod framing;
mod options;
mod sink;
mod staged;
mod write;

use std::path::Path;

pub use encoding::{Encoding, build_empty_header};
pub use options::{Compression, FloatFormat, OutputFormat, WriteOptions};
pub use sink::Sink;
pub use staged::StagedOutput;
pub use write::{Destination, write_rows};

use crate::format::{PrettyStyle, ROW_GROUP_SIZE, TypedLine, to_pretty};
use crate::input::get_default_separators;
use hpipe_core::error::Result;
use hpipe_core::row::{Dialect, FieldRewriter, Format, Relation, Style};
use hpipe_core::runtime::buffer::Buffer;
use hpipe_core::runtime::memory::Reservation;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::usage;

pub struct Output {
    sink: Sink,
    options: WriteOptions,
    encoding: Encoding,
    _memory_reservation: Reservation,
}

impl Output {
    /// Opens the sink and validates `options`. Called before execution starts, so that an invalid path or column fails
    /// early. `input_dialect` is the default for text output.
    pub fn open<'a>(
        options: &WriteOptions,
        (format, input_dialect): (&Format, &Dialect),
        inputs: impl Iterator<Item = &'a Path>,
        resources: &Resources,
    ) -> Result<Self> {
        let storage = options.resolve_storage(&format.schema).unwrap_or_default();
        let codec = options.resolve_codec(storage, storage.default_codec())?;
        let sink = Sink::open(options.path.as_deref(), inputs)?;
        options.validate(storage, &format.schema)?;
        if (storage.is_binary() || codec.is_some()) && sink.is_terminal() {
            return Err(usage!("this output is binary, and cannot be written to a terminal; use -o FILE or a pipe"));
        }
        let dialect = options.resolve_text_dialect(input_dialect)?;
        let separators =
            if options.format == Some(OutputFormat::Typed) { None } else { get_default_separators(&dialect, false) };
        Ok(Self {
            sink,
            options: WriteOptions { compression: Some(Compression(codec)), ..options.clone() },
            encoding: Encoding {
                storage,
                dialect,
                separators,
                serde: Default::default(),
                has_plain_floats: options.float_format == Some(FloatFormat::Plain),
                allows_ambiguous_values: false,
            },
            _memory_reservation: resources.pool.reserve(if storage.is_binary() { ROW_GROUP_SIZE } else { 0 }),
        })
    }

    pub fn write(self, mut relation: Relation, resources: &Resources) -> Result<StagedOutput> {
        let Self { sink, options, mut encoding, .. } = self;
        let destination = sink.as_destination(options.compression.and_then(|Compression(codec)| codec));
        if options.format == Some(OutputFormat::Pretty) {
            if encoding.has_plain_floats {
                relation.rows = FieldRewriter::for_plain_floats(&relation.format).apply(relation.rows);
            }
            let style = PrettyStyle {
                null_text: options.null_marker.unwrap_or("NULL".into()),
                has_header: !options.omits_header,
                terminal_width: sink.get_terminal_width(),
            };
            encoding::write_lines(to_pretty(relation, style), &destination, resources)?;
            return Ok(StagedOutput::File(sink));
        }
        let is_uncompressed_text =
            encoding.storage.is_text() && destination.codec.is_none() && encoding.separators.is_none();
        let reader_requests_types = is_uncompressed_text
            && options.format.is_none()
            && !options.omits_header
            && relation.format.schema.is_exact
            && sink.take_request_for_types();
        // Another tool would misread an ambiguous value, and so would a later reader of a file.
        encoding.allows_ambiguous_values = options.allows_ambiguous_values
            && options.path.is_none()
            && !reader_requests_types
            && options.format != Some(OutputFormat::Typed)
            && encoding.dialect.style == Style::Plain;
        let build_header = |format: &Format| {
            if reader_requests_types || options.format == Some(OutputFormat::Typed) {
                return Ok(TypedLine::from_format(format, reader_requests_types).to_bytes()[..].into());
            }
            let header_line = if options.has_header && !options.omits_header {
                format.schema.format_header(&format.dialect)?
            } else {
                Buffer::default()
            };
            Ok([&format.dialect.escape_lines(&format.schema.comments)[..], &header_line].concat()[..].into())
        };
        if encoding.storage.is_text() {
            sink.announce_dialect(&encoding.dialect);
        }
        encoding.write(relation, build_header, &destination, resources)?;
        Ok(StagedOutput::File(sink))
    }
}
