//! Attributes a stream's rows and CPU time to the plan's operators.

use std::sync::Arc;

use super::operator::{Downstream, Stage};
use super::{Batch, Stream};
use crate::error::Result;
use crate::runtime::metrics::{CurrentOperator, OperatorMetrics, switch_operator, with_operator};
use crate::runtime::parallel::TaskContext;

/// The boundary between the stages of `producer` and those of `consumer`.
struct OperatorBoundary {
    producer: Arc<OperatorMetrics>,
    consumer: CurrentOperator,
}

impl Stage for OperatorBoundary {
    fn run(&self, batch: &mut Batch, task: &TaskContext, downstream: &mut Downstream) -> Result<()> {
        self.producer.output_rows.add(batch.block.len());
        with_operator(self.consumer.clone(), || downstream(batch, task))
    }
}

impl Stream {
    /// Charges `producer` for the stream's rows and for the work that no earlier operator is charged for. The stages
    /// that are added later are charged to `consumer`.
    #[must_use]
    pub fn with_metrics(mut self, producer: Arc<OperatorMetrics>, consumer: CurrentOperator) -> Self {
        self.stages.push(Box::new(OperatorBoundary { producer: producer.clone(), consumer }));
        // An operator closer to the source has wrapped it earlier, so that operator's switch takes effect last.
        self.before_each_fetch(move || drop(switch_operator(Some(producer.clone()))))
    }
}
