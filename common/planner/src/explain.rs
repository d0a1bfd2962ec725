//! `--explain`: describes a bound statement as a tree of operators. An operator's inputs are indented below it, and
//! its details start with `|`.

use hpipe_core::runtime::lock;
use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::sync::Arc;

use hpipe_core::error::pluralize;
use hpipe_core::key::{Key, describe_keys};
use hpipe_core::row::Schema;
use hpipe_core::runtime::metrics::OperatorMetrics;
use hpipe_execution::aggregate::Aggregation;
use hpipe_execution::join::{Join, JoinStrategy, LEFT, RIGHT};
use hpipe_execution::script::Transform;
use hpipe_execution::select::Query;
use hpipe_execution::shuffle::{Routing, Shuffle};
use hpipe_execution::sort::{RowLimit, TiePolicy};
use hpipe_storage::table::describe_columns;

use crate::physical::{BoundStatement, PhysicalOperator, PhysicalPlan, PhysicalScan};
use crate::tree::StatementKind;

/// The description of an operator. It outlives the plan, so that it can be printed with its metrics after a run.
#[derive(Default)]
pub struct ExplainNode {
    title: String,
    details: Vec<String>,
    metrics: Option<Arc<OperatorMetrics>>,
    inputs: Vec<ExplainNode>,
}

impl BoundStatement {
    pub fn explain(&self) -> ExplainNode {
        let title = match (self.kind, &self.write_options.path, &self.plan.operator) {
            (StatementKind::CheckOrder, ..) => "Check the order".into(),
            (StatementKind::SortEachFile, ..) => "Commit each file, sorted by itself".into(),
            (_, Some(table), PhysicalOperator::Shuffle(..)) => format!("Commit {}", table.display()),
            (_, Some(file), _) => format!("Output {}", file.display()),
            (_, None, _) => "Output stdout".into(),
        };
        ExplainNode { title, inputs: vec![self.plan.explain(&mut BTreeSet::new())], ..ExplainNode::default() }
    }
}

impl PhysicalPlan {
    /// Makes the engine measure every operator.
    pub fn enable_metrics(&mut self) {
        self.metrics = Some(Arc::default());
        self.inputs_mut().iter_mut().for_each(Self::enable_metrics);
    }

    /// The input of a shared result is described only once: where it runs, which `seen_results` tracks.
    fn explain(&self, seen_results: &mut BTreeSet<usize>) -> ExplainNode {
        let schema = &self.inputs().first().unwrap_or(self).format.schema;
        let (mut title, details) = match &self.operator {
            PhysicalOperator::Scan(scan) => describe_scan(scan, self.input_size_bytes),
            PhysicalOperator::Select(_, select) => ("Select".into(), describe_query(&select.query)),
            PhysicalOperator::Transform { transform, .. } => ("Transform".into(), describe_transform(transform)),
            PhysicalOperator::Sort { keys, row_limit, .. } => {
                (format!("Sort by {}", format_sort_keys(keys, schema)), describe_row_limit(*row_limit, "the"))
            }
            PhysicalOperator::Merge { scan, keys, row_limit } => {
                let (title, mut details) = describe_scan(scan, self.input_size_bytes);
                details.push(format!("merge by {}", format_sort_keys(keys, schema)));
                (title, [details, describe_row_limit(*row_limit, "the")].concat())
            }
            PhysicalOperator::TopPerGroup { group_keys, keys, row_limit, .. } => (
                format!("Sort by {}", format_sort_keys(&[&group_keys[..], keys].concat(), schema)),
                describe_row_limit(Some(*row_limit), if group_keys.is_empty() { "the" } else { "each group's" }),
            ),
            PhysicalOperator::ExternalInput(_) => ("Rows of an earlier stage".into(), Vec::new()),
            PhysicalOperator::OneRow => ("One row".into(), Vec::new()),
            PhysicalOperator::Union(_) => ("Union all".into(), Vec::new()),
            PhysicalOperator::Shared(_, result) => (format!("Shared result {}", result.number), Vec::new()),
            PhysicalOperator::Skip(_, row_count) => (format!("Skip {}", pluralize(row_count, "row")), Vec::new()),
            PhysicalOperator::Limit(_, row_count) => (format!("Limit {}", pluralize(row_count, "row")), Vec::new()),
            PhysicalOperator::DropColumns(..) => ("Drop the computed keys".into(), Vec::new()),
            PhysicalOperator::Window { windows, is_input_sorted, .. } => {
                let keys = describe_keys(&[&windows.partition_keys[..], &windows.order_keys].concat(), schema);
                let title = if *is_input_sorted { "Window".into() } else { format!("Window, sorted by {keys}") };
                (title, windows.source_texts.clone())
            }
            PhysicalOperator::Aggregate { aggregation, is_input_sorted, .. } => {
                describe_aggregation(aggregation, *is_input_sorted)
            }
            PhysicalOperator::Join(inputs, join) => describe_join(join, inputs),
            PhysicalOperator::Shuffle(_, shuffle) => {
                (format!("Shuffle to {}", pluralize(shuffle.reducer_count, "reducer")), describe_shuffle(shuffle))
            }
        };
        if self.is_typed {
            title.push_str(" -> columns");
        }
        let inputs = match &self.operator {
            PhysicalOperator::Shared(_, result) if !seen_results.insert(result.number) => Vec::new(),
            PhysicalOperator::Join(sides, join) if join.strategy != JoinStrategy::ColumnsLeftFirst => {
                let right = sides[RIGHT].explain(seen_results);
                vec![sides[LEFT].explain(seen_results), right]
            }
            _ => self.inputs().iter().map(|input| input.explain(seen_results)).collect(),
        };
        ExplainNode { title, details, metrics: self.metrics.clone(), inputs }
    }
}

impl ExplainNode {
    fn write_indented(&self, depth: usize, formatter: &mut fmt::Formatter) -> fmt::Result {
        let indent = "  ".repeat(depth);
        write!(formatter, "{indent}{}", self.title)?;
        if let Some(metrics) = &self.metrics {
            write!(
                formatter,
                "  [rows={} cpu={:.1}ms memory={}KB spilled={}KB]",
                metrics.output_rows.get(),
                metrics.cpu_nanos.get() as f64 / 1e6,
                metrics.get_peak_reserved_bytes().div_ceil(1024),
                metrics.spilled_bytes.get().div_ceil(1024),
            )?;
        }
        writeln!(formatter)?;
        for detail in &self.details {
            writeln!(formatter, "{indent}| {detail}")?;
        }
        if let Some(metrics) = &self.metrics {
            lock(&metrics.paths).iter().try_for_each(|path| writeln!(formatter, "{indent}| used {path}"))?;
        }
        self.inputs.iter().try_for_each(|input| input.write_indented(depth + 1, formatter))
    }
}

impl Display for ExplainNode {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.write_indented(0, formatter)
    }
}

fn describe_scan(scan: &PhysicalScan, size_bytes: Option<u64>) -> (String, Vec<String>) {
    let PhysicalScan { input, select, delegated_conditions, merge_keys, splits, .. } = scan;
    let mut title = match (&input.catalog.tables[..], &input.catalog.sources[..]) {
        ([table], _) => format!("Scan {}: ", table.directory.display()),
        (_, [source]) => format!("Scan {}: ", source.name()),
        _ => "Scan ".into(),
    };
    let size_text = size_bytes.map_or("of unknown size".into(), |size| pluralize(size, "byte"));
    title += &format!("{}, {size_text}", pluralize(input.catalog.sources.len(), "file"));
    if !splits.is_empty() {
        let count_prefix = if splits.iter().any(|split| split.is_split_on_read) { "at least " } else { "" };
        title += &format!(", {count_prefix}{}", pluralize(splits.len(), "split"));
    }
    let mut details = Vec::new();
    for table in input.catalog.tables.iter().filter(|_| !input.catalog.partition_columns.is_empty()) {
        let total_partitions = pluralize(table.total_partition_count, "partition");
        details.push(format!("{}: {} of {total_partitions}", table.directory.display(), table.partitions_read.len()));
        details.extend(table.partitions_read.iter().map(|partition| format!("  {}", partition.path.display())));
    }
    if merge_keys.is_some() {
        details.push("merge the sorted files".into());
    }
    details.extend(describe_query(&Query::from_conditions(delegated_conditions.clone())));
    details.extend(describe_query(&select.query));
    (title, details)
}

fn describe_query(query: &Query) -> Vec<String> {
    let mut details = Vec::new();
    if let Some(sample) = query.sample {
        details.push(format!("bucket {} of {}", sample.bucket + 1, sample.bucket_count));
    }
    details.extend(query.conditions.iter().map(|condition| format!("where {}", condition.source_text)));
    for select_list in &query.select_lists {
        let format_items = || select_list.items.iter().map(|item| &*item.source_text).collect::<Vec<_>>().join(", ");
        details.push(format!("select {}", select_list.source_text.clone().unwrap_or_else(format_items)));
    }
    details
}

fn describe_transform(transform: &Transform) -> Vec<String> {
    let mut details = Vec::from_iter(transform.mapper.as_ref().map(|mapper| format!("map {}", mapper.spec.command)));
    if let Some((combiner, keys)) = &transform.combiner {
        details.push(format!("sort by {}", format_sort_keys(keys, &combiner.input_format.schema)));
        details.push(format!("combine {}", combiner.spec.command));
    }
    details
}

fn describe_aggregation(aggregation: &Aggregation, is_input_sorted: bool) -> (String, Vec<String>) {
    let mut title = String::from("Aggregate");
    if !aggregation.keys.is_empty() {
        title += &format!(" by {}", aggregation.key_texts.join(","));
    }
    if !aggregation.grouping_sets.is_empty() {
        title += &format!(", in {}", pluralize(aggregation.grouping_sets.len(), "grouping set"));
    }
    if is_input_sorted {
        title += ", in the table's order";
    }
    (title, aggregation.aggregates.iter().map(|aggregate| aggregate.signature.source_text.clone()).collect())
}

fn describe_join(join: &Join, inputs: &[PhysicalPlan; 2]) -> (String, Vec<String>) {
    let [left_keys, right_keys] =
        [LEFT, RIGHT].map(|side| describe_keys(&join.keys[side], &inputs[side].format.schema));
    let mut details = Vec::new();
    if let Some(residual) = &join.residual {
        details.extend(residual.source_texts.iter().map(|source_text| format!("and {source_text}")));
    }
    if join.strategy == JoinStrategy::ColumnsLeftFirst {
        details.push("read the left side first".into());
    }
    (format!("{:?} join on {left_keys} = {right_keys}", join.kind), details)
}

fn describe_row_limit(row_limit: Option<RowLimit>, scope: &str) -> Vec<String> {
    let mut details = Vec::new();
    let Some(row_limit) = row_limit else { return details };
    if row_limit.ties == TiePolicy::Distinct {
        details.push("keep each key's first row".into());
    }
    if row_limit.has_limit() {
        let ties_text = if row_limit.ties == TiePolicy::WithTies { ", with ties" } else { "" };
        details.push(format!("keep {scope} first {}{ties_text}", row_limit.count));
    }
    details
}

fn describe_shuffle(shuffle: &Shuffle) -> Vec<String> {
    let mut details = Vec::new();
    if !shuffle.partitioning.columns.is_empty() {
        details.push(format!("partition by {}", describe_columns(&shuffle.partitioning.columns)));
    }
    match &shuffle.routing {
        Routing::Hash(buckets) => details.push(format!(
            "distribute by {} (--hash {})",
            describe_keys(&buckets.keys, &shuffle.input_format.schema),
            buckets.hash
        )),
        _ if shuffle.reducer_count == 1 => {}
        Routing::Ranges => details.push("distribute by key range".into()),
        _ => details.push("distribute round-robin".into()),
    }
    if !shuffle.sort_keys.is_empty() {
        details.push(format!("sort by {}", describe_keys(&shuffle.sort_keys, &shuffle.stored_format.schema)));
    }
    details.extend(describe_row_limit(RowLimit::from_flags(false, shuffle.limit), "each reducer's"));
    details.extend(describe_query(&shuffle.script_input.query));
    if let Some(script) = &shuffle.script {
        details.push(format!("reduce {}", script.spec.command));
    }
    details
}

fn format_sort_keys(keys: &[Key], schema: &Schema) -> String {
    if keys.is_empty() { "whole line".into() } else { describe_keys(keys, schema) }
}
