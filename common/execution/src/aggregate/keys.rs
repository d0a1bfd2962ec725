//! Evaluates and encodes the group keys of a chunk's rows.

use std::rc::Rc;

use hpipe_core::key::Key;
use hpipe_core::row::Field;
use hpipe_core::runtime::buffer::ByteStrings;
use hpipe_core::value::Vector;
use hpipe_expr::{BoundExpr, Chunk, EvalResult};

use crate::key_vectors::encode_key_vectors;

pub enum KeyColumn<'a, 'e> {
    /// A key that is an input column, as unparsed text. It is parsed only for the rows whose keys are encoded.
    RawField(Field, &'e BoundExpr),
    Constant(&'e BoundExpr),
    Values(Rc<Vector<'a>>),
}

impl<'a, 'e> KeyColumn<'a, 'e> {
    pub fn evaluate(expr: &'e BoundExpr, chunk: &Chunk<'a, '_>) -> EvalResult<Self> {
        // `--lenient` counts every invalid value, so it requires every value to be parsed.
        let can_defer_parsing = chunk.fields.block.typed.is_none() && !chunk.fields.format().lenient;
        match *expr {
            BoundExpr::Column(field, _) if can_defer_parsing => Ok(Self::RawField(field, expr)),
            BoundExpr::Constant(_) => Ok(Self::Constant(expr)),
            _ => expr.evaluate(chunk).map(Self::Values),
        }
    }

    /// Returns the value of every row. `chunk` is the one that was passed to `evaluate`.
    pub fn read_values(&self, chunk: &Chunk<'a, '_>) -> EvalResult<Rc<Vector<'a>>> {
        match self {
            Self::RawField(_, expr) | Self::Constant(expr) => expr.evaluate(chunk),
            Self::Values(values) => Ok(values.clone()),
        }
    }
}

/// Replaces `out` with the encoded keys of the rows of `chunk` at `positions`. `columns` has the values of `keys`.
pub fn encode_keys<'a>(
    (columns, keys): (&[KeyColumn<'a, '_>], &[Key]),
    (chunk, positions): (&Chunk<'a, '_>, &[u32]),
    out: &mut ByteStrings,
) -> EvalResult<()> {
    chunk.with_selection(positions, |selected| {
        let gather_values = |column: &KeyColumn<'a, '_>| match column {
            KeyColumn::Values(values) if positions.len() < chunk.len() => Ok(Rc::new(values.gather(positions))),
            _ => column.read_values(selected),
        };
        encode_key_vectors(
            &columns.iter().map(gather_values).collect::<EvalResult<Vec<_>>>()?,
            (keys, keys.len()),
            selected,
            out,
        )
    })
}
