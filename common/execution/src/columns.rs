//! Builds typed blocks from evaluated chunks.

use std::sync::Arc;

use hpipe_core::error::Result;
use hpipe_core::row::{
    ArrayColumns, Batch, Block, ColumnOrigins, CombinedColumns, Field, Format, Operator, OperatorContext, Projection,
    SelectedRows, SourceLocation, Stream, TypedColumns,
};
use hpipe_core::runtime::resources::Resources;
use hpipe_core::value::Array;
use hpipe_expr::{Chunk, EvalResult, Evaluator, ParseMode};

/// The indices of the two sources of an output column, as in `CombinedColumns::column_origins`.
pub const INPUT_SOURCE: usize = 0;
pub const COMPUTED_SOURCE: usize = 1;

/// The output rows that one chunk produced.
pub struct OutputColumns {
    pub arrays: Vec<Array>,
    /// For each output row, the index of its source row in the block.
    pub source_rows: Vec<u32>,
}

/// The output rows that have not been sent downstream yet.
#[derive(Default)]
struct PendingRows {
    computed: ArrayColumns,
    source_rows: Vec<u32>,
}

impl PendingRows {
    fn into_block(
        self,
        (input, location): (Option<&Arc<dyn TypedColumns>>, Option<&SourceLocation>),
        column_origins: Option<&ColumnOrigins>,
        block: &mut Block,
    ) {
        let row_count = self.source_rows.len();
        block.source_location = location.map(|location| location.select_rows(&self.source_rows));
        let computed = Arc::new(self.computed);
        let columns: Arc<dyn TypedColumns> = match input.zip(column_origins) {
            Some((input, column_origins)) => Arc::new(CombinedColumns {
                sources: [SelectedRows::create(input, self.source_rows), computed],
                column_origins: column_origins.clone(),
            }),
            None => computed,
        };
        block.set_columns(columns, row_count);
    }
}

/// Replaces the rows of `batch` with the typed rows that `transform` produces from its chunks, in output batches of
/// about `max_batch_bytes`. If the input is typed and there are `column_origins`, they combine its columns with the
/// arrays from `transform`. Otherwise those arrays are the output.
pub fn rewrite_columns(
    (evaluator, projection): (&mut Evaluator, &Projection),
    (Batch { block, spans, .. }, context): (&mut Batch, &mut OperatorContext<()>),
    (column_origins, max_batch_bytes): (Option<&ColumnOrigins>, usize),
    mut transform: impl FnMut(&Chunk) -> EvalResult<OutputColumns>,
) -> Result<()> {
    let mut pending = PendingRows::default();
    projection.locate_fields(block, spans);
    evaluator.for_each_chunk(projection, block, spans, max_batch_bytes / 3, |chunk| {
        let OutputColumns { arrays, source_rows } = transform(chunk)?;
        if pending.computed.memory_size() + size_of_val(&pending.source_rows[..]) >= max_batch_bytes {
            let Block { typed, source_location, .. } = chunk.fields.block;
            let input = (typed.as_ref(), source_location.as_ref());
            context.emit_block(|output| std::mem::take(&mut pending).into_block(input, column_origins, output))?;
        }
        let output_bytes = arrays.iter().map(Array::memory_size).sum::<usize>() + size_of_val(&source_rows[..]);
        pending.computed.append(arrays);
        pending.source_rows.extend(source_rows);
        Ok(output_bytes)
    })?;
    let (input, location) = (block.typed.take(), block.source_location.take());
    pending.into_block((input.as_ref(), location.as_ref()), column_origins, block);
    Ok(())
}

/// Copies the columns of each block into arrays.
pub struct ColumnMaterializer {
    projection: Projection,
    fields: Vec<Field>,
    /// The columns in which an invalid value is an error at once, while its line number is still known.
    validated_fields: Vec<(Field, ParseMode)>,
    /// If false, only text blocks are converted.
    copies_typed_blocks: bool,
    max_batch_bytes: usize,
}

impl ColumnMaterializer {
    pub fn new(format: &Format, validated_columns: &[(usize, ParseMode)], resources: &Resources) -> Self {
        let mut projection = Projection::new(format);
        projection.reads_rows_once = true;
        let fields: Vec<Field> = (0..format.schema.columns.len()).map(|column| projection.add_column(column)).collect();
        Self {
            validated_fields: validated_columns.iter().map(|&(column, mode)| (fields[column], mode)).collect(),
            projection,
            fields,
            copies_typed_blocks: true,
            max_batch_bytes: resources.max_batch_bytes(),
        }
    }
}

/// Parses the text blocks of `rows` into typed blocks.
pub fn convert_to_columns(rows: Stream, format: &Format, resources: &Resources) -> Stream {
    rows.apply(ColumnMaterializer { copies_typed_blocks: false, ..ColumnMaterializer::new(format, &[], resources) })
}

impl Operator for ColumnMaterializer {
    type Local = Evaluator;
    type Ordered = ();

    fn process(&self, batch: &mut Batch, evaluator: &mut Evaluator, context: &mut OperatorContext<()>) -> Result<()> {
        if batch.block.typed.is_some() && !self.copies_typed_blocks {
            return Ok(());
        }
        rewrite_columns((evaluator, &self.projection), (batch, context), (None, self.max_batch_bytes), |chunk| {
            for &(field, mode) in &self.validated_fields {
                chunk.read_column(field, mode)?;
            }
            let arrays = self.fields.iter().map(|&field| chunk.read_for_copy(field).map(Array::from));
            Ok(OutputColumns { arrays: arrays.collect::<EvalResult<_>>()?, source_rows: chunk.rows.clone() })
        })
    }
}
