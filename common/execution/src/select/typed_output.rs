//! Evaluates a select list into typed columns.

use std::rc::Rc;

use hpipe_core::row::{ColumnOrigins, Field};
use hpipe_core::value::{Array, Vector, gather_slice};
use hpipe_expr::{Chunk, EvalResult, ParseMode};

use super::bind::{Output, Select};
use crate::columns::{COMPUTED_SOURCE, INPUT_SOURCE, OutputColumns};

impl Output {
    /// The input fields that this output copies.
    fn get_copied_fields(&self) -> &[Field] {
        match self {
            Self::Field(field) => std::slice::from_ref(field),
            Self::AdjacentFields(fields) => fields,
            Self::WholeRow | Self::Computed(_) | Self::Generated(_) => &[],
        }
    }
}

impl Select {
    /// Returns the origin of each output column if the input is typed: an input column, or an array from
    /// `project_columns`.
    pub(super) fn list_column_origins(&self) -> ColumnOrigins {
        let input_column_count = self.projection.format.schema.columns.len();
        let mut computed_columns = (0..).map(|column| (COMPUTED_SOURCE, column));
        let mut origins = Vec::new();
        for output in self.outputs.as_deref().unwrap_or(&[Output::WholeRow]) {
            match output {
                Output::WholeRow => origins.extend((0..input_column_count).map(|column| (INPUT_SOURCE, column))),
                Output::Computed(_) => origins.extend(computed_columns.next()),
                Output::Generated(generator) => origins.extend(computed_columns.by_ref().take(generator.columns.len())),
                _ => origins.extend(output.get_copied_fields().iter().map(|field| (INPUT_SOURCE, field.column))),
            }
        }
        origins.into()
    }

    /// Whether `project_columns` supports a text block. It does not if whole rows are copied, which then stay text.
    pub(super) fn can_parse_output_fields(&self) -> bool {
        self.outputs.as_ref().is_some_and(|outputs| !outputs.iter().any(|output| matches!(output, Output::WholeRow)))
    }

    /// Evaluates the computed columns. If the block is text, also parses the copied ones.
    pub(super) fn project_columns(&self, chunk: &Chunk) -> EvalResult<OutputColumns> {
        let mut vectors: Vec<Vector> = Vec::new();
        let mut generated = None;
        let has_generator = self.has_generator();
        for output in self.outputs.iter().flatten() {
            match output {
                Output::Generated(generator) => generated = Some((vectors.len(), generator.evaluate(chunk)?)),
                Output::Computed(expr) => vectors.push(Rc::unwrap_or_clone(expr.evaluate(chunk)?)),
                _ if chunk.fields.block.typed.is_some() => {}
                _ => {
                    for &field in output.get_copied_fields() {
                        vectors.push(match chunk.fields.format().schema.column(field.column).ty {
                            // The rows that a generator repeats share the items of a parsed value, but would each copy its text.
                            Some(ty) if has_generator && ty.is_nested() => {
                                Rc::unwrap_or_clone(chunk.read_column(field, ParseMode::As(ty))?)
                            }
                            _ => chunk.read_for_copy(field)?,
                        });
                    }
                }
            }
        }
        let mut source_rows = chunk.rows.clone();
        if let Some((column_index, generated_rows)) = generated {
            vectors = vectors.iter().map(|values| values.gather(&generated_rows.source_indices)).collect();
            vectors.splice(column_index..column_index, generated_rows.columns);
            source_rows = gather_slice(&source_rows, &generated_rows.source_indices);
        }
        Ok(OutputColumns { arrays: vectors.into_iter().map(Array::from).collect(), source_rows })
    }
}
