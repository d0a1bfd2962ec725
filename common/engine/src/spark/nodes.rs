//! A physical plan flattened into a list of nodes, so that a task can run any operator on any input streams.

use hpipe_core::row::Stream;
use hpipe_planner::{PhysicalOperator, PhysicalPlan, PhysicalScan, SplitStrategy};

pub struct StageNode {
    /// The operator, with placeholders for its inputs.
    pub plan: PhysicalPlan,
    /// The indices of the input nodes in the flattened plan.
    pub input_indices: Vec<usize>,
}

/// Appends the operators of `plan` to `nodes` in post-order, and returns the root's index. The indices are the same in
/// every process.
pub fn flatten_plan(mut plan: PhysicalPlan, nodes: &mut Vec<StageNode>) -> usize {
    // Each copy of a shared subquery is partitioned among the tasks in its own way, so each has to run.
    if let PhysicalOperator::Shared(input, _) = plan.operator {
        return flatten_plan(*input, nodes);
    }
    let mut inputs = Vec::new();
    if find_scan(&mut plan).is_none() {
        inputs.extend(plan.inputs_mut().iter_mut().map(|input| flatten_plan(input.take(), nodes)));
    }
    nodes.push(StageNode { plan, input_indices: inputs });
    nodes.len() - 1
}

/// Returns the scan of a leaf node. A scan and the scripts that read its splits form a single node.
pub fn find_scan(plan: &mut PhysicalPlan) -> Option<&mut PhysicalScan> {
    match &mut plan.operator {
        PhysicalOperator::Scan(scan) | PhysicalOperator::Merge { scan, .. } => Some(scan),
        PhysicalOperator::Transform {
            input,
            split_strategy: SplitStrategy::ByByteRange { .. } | SplitStrategy::ByFile,
            ..
        } => {
            if let PhysicalOperator::Scan(scan) = &mut input.operator {
                Some(scan)
            } else {
                None
            }
        }
        _ => None,
    }
}

impl StageNode {
    /// Moves the operator out of this node, with `streams` as its inputs. Call it at most once.
    pub fn take_with_inputs(&mut self, streams: Vec<Stream>) -> PhysicalPlan {
        let mut plan = self.plan.take();
        for (input, stream) in plan.inputs_mut().iter_mut().zip(streams) {
            input.operator = PhysicalOperator::ExternalInput(stream);
        }
        plan
    }
}
