//! The residual join condition, which two rows with equal keys must also satisfy to match.

use hpipe_core::error::Result;
use hpipe_core::row::scan::Span;
use hpipe_core::row::{Block, Format, Projection};
use hpipe_expr::{BoundExpr, Evaluator, SelectItem};

use crate::select::Query;

pub struct Residual {
    pub source_texts: Vec<String>,
    projection: Projection,
    condition: BoundExpr,
}

/// Concatenated (left, right) rows on which the residual condition will be evaluated. Each worker has one.
#[derive(Default)]
pub struct CandidatePairs {
    pub pairs: Block,
    spans: Vec<Span>,
    evaluator: Evaluator,
}

impl CandidatePairs {
    /// Appends one pair. `left` must not end in a line feed, and `payload` must start with a delimiter.
    pub fn push_pair(&mut self, left: &[u8], payload: &[u8]) {
        self.pairs.rows.data.extend(left);
        self.pairs.rows.push(payload);
    }
}

impl Residual {
    pub fn bind(conditions: &[SelectItem], pair_format: &Format) -> Result<Option<Self>> {
        let mut projection = Projection::new(pair_format);
        let source_texts = conditions.iter().map(|condition| condition.source_text.clone()).collect();
        let condition = Query::from_conditions(conditions.to_vec()).bind_condition(&mut projection, "--on")?;
        if projection.needs_row_ordinals {
            return Err(hpipe_core::usage!(
                "a join condition cannot use rand, because a pair of rows has no row ordinal"
            ));
        }
        Ok(condition.map(|condition| Self { source_texts, projection, condition }))
    }

    pub fn new(projection: Projection, condition: BoundExpr) -> Self {
        Self { source_texts: Vec::new(), projection, condition }
    }

    /// Returns whether each pair satisfies the condition.
    pub fn evaluate(&self, CandidatePairs { pairs, spans, evaluator }: &mut CandidatePairs) -> Result<Vec<bool>> {
        let mut match_mask = vec![false; pairs.len()];
        self.projection.locate_fields(pairs, spans);
        evaluator.for_each_chunk(&self.projection, pairs, spans, 1 << 20, |chunk| {
            for index in self.condition.select_rows(chunk)? {
                match_mask[chunk.rows[index as usize] as usize] = true;
            }
            Ok(0)
        })?;
        match pairs.deferred_error.take() {
            Some(error) => Err(error.context("the join's condition")),
            None => Ok(match_mask),
        }
    }
}
