//! Reorders inner joins. Builds a spanning tree over the equi-join graph, rooted at the largest table, which is the
//! probe side. Each other table is a child of the largest table that it has an equi-join predicate with, and is joined
//! with its own children before it becomes a build side.

use std::collections::BTreeSet;

use hpipe_core::error::Result;
use hpipe_execution::join::JoinType;
use hpipe_expr::Expr;

use super::Optimizer;
use super::disjunctions::find_common_conjuncts;
use crate::logical::{LogicalPlan, UnaryOperator, extract_equi_join_operands, is_row_deterministic, references_only};

/// The inputs of adjacent inner joins, and the conditions on them.
#[derive(Default)]
struct JoinGraph {
    tables: Vec<LogicalPlan>,
    conditions: Vec<Expr>,
}

impl Optimizer<'_> {
    pub(super) fn reorder_joins(&self, join: LogicalPlan, filters: Vec<Expr>) -> Result<LogicalPlan> {
        let mut graph = JoinGraph::default();
        self.flatten_inner_joins(join, &filters, &mut graph);
        let JoinGraph { tables, mut conditions } = graph;
        conditions.extend(filters);
        let mut common_equalities: Vec<Expr> = conditions.iter().flat_map(find_common_conjuncts).collect();
        common_equalities
            .retain(|conjunct| matches!(conjunct.call_name(), Some("=" | "<=>")) && !self.may_fail(conjunct));
        conditions.splice(..0, common_equalities.clone());
        let mut known_conditions = Vec::from_iter(&conditions);
        tables.iter().for_each(|table| table.collect_known_conditions(&mut known_conditions));
        let transitive_conditions = self.derive_transitive_conditions(&known_conditions)?;
        conditions.extend(transitive_conditions);
        let mut filtered_tables = Vec::new();
        let mut final_conditions = Vec::new();
        for table in tables {
            let table_conditions = self.extract_pushable_conditions(&mut conditions, &table.output_columns())?;
            filtered_tables.push(self.push_down_filters(table, table_conditions)?);
        }
        filtered_tables.sort_by_cached_key(|table| std::cmp::Reverse(table.estimate_size().input_rows.to_bits()));
        let table_columns = Vec::from_iter(filtered_tables.iter().map(LogicalPlan::output_columns));
        for condition in std::mem::take(&mut conditions) {
            let is_key = table_columns.iter().any(|columns| extract_equi_join_operands(&condition, columns).is_some());
            if is_key || !self.may_fail(&condition) {
                conditions.push(condition);
                continue;
            }
            if table_columns.len() > 2 && !table_columns.iter().any(|columns| references_only(&condition, columns)) {
                conditions.push(self.make_tolerant(condition.clone())?);
            }
            final_conditions.push(condition);
        }
        let parents = build_spanning_tree(&filtered_tables, &conditions, &common_equalities);
        let mut tables: Vec<_> = filtered_tables.into_iter().map(Some).collect();
        let joined = build_join_tree(0, &parents, &mut tables, &mut conditions);
        Ok(joined.then(UnaryOperator::Filter([conditions, final_conditions].concat())))
    }

    /// Adds the inputs of the inner `join` to `graph`. `filters` apply above `join`.
    fn flatten_inner_joins(&self, join: LogicalPlan, filters: &[Expr], graph: &mut JoinGraph) {
        let LogicalPlan::Join(_, sides, on) = join else { unreachable!("the caller has matched a join") };
        let filters = [filters, &on].concat();
        // A key is evaluated for every row of its side, so one that can fail keeps that side's conditions below it.
        let has_fallible_key = filters.iter().any(|condition| {
            matches!(condition.call_name(), Some("=" | "<=>"))
                && condition.children.iter().all(|operand| operand.column_indices().next().is_some())
                && self.may_fail(condition)
        });
        for mut side in *sides {
            if let LogicalPlan::Unary(input, UnaryOperator::Filter(conditions)) = &mut side
                && let LogicalPlan::Join(JoinType::Inner, _, side_on) = &mut **input
                && conditions.iter().all(|condition| is_row_deterministic(condition) && !self.may_fail(condition))
                && side_on.iter().all(is_row_deterministic)
            {
                side_on.append(conditions);
                side = input.take();
            }
            side.simplify_outer_join(&filters);
            match &side {
                LogicalPlan::Join(JoinType::Inner, _, side_on)
                    if side_on.iter().all(is_row_deterministic) && (side_on.is_empty() || !has_fallible_key) =>
                {
                    self.flatten_inner_joins(side, &filters, graph)
                }
                _ => graph.tables.push(side),
            }
        }
        graph.conditions.extend(on);
    }
}

/// Returns the parent index of each of `tables`, which are in descending order of size. A table that no equi-join
/// predicate connects to the tree becomes a child of the root, at index 0. The conditions in `derived`, which
/// come from inside an OR, often compare low-cardinality attributes, so they are used only where no other edge exists.
fn build_spanning_tree(tables: &[LogicalPlan], conditions: &[Expr], derived: &[Expr]) -> Vec<Option<usize>> {
    let columns: Vec<_> = tables.iter().map(LogicalPlan::output_columns).collect();
    let find_table = |side: &Expr| columns.iter().position(|table_columns| references_only(side, table_columns));
    let to_edge = |condition: &Expr| {
        let [left, right] =
            columns.iter().find_map(|table_columns| extract_equi_join_operands(condition, table_columns))?;
        find_table(left).zip(find_table(right))
    };
    let mut edges = BTreeSet::new();
    for condition in conditions {
        if let Some((a, b)) = to_edge(condition) {
            let is_derived = derived.contains(condition);
            edges.extend([(is_derived, a, b), (is_derived, b, a)]);
        }
    }
    let mut parents = vec![None; tables.len()];
    let is_in_tree = |parents: &[Option<usize>], table: usize| table == 0 || parents[table].is_some();
    while let Some(unattached) = (1..tables.len()).find(|&table| parents[table].is_none()) {
        let next_edge = edges
            .iter()
            .map(|&(_, parent, child)| (parent, child))
            .find(|&(parent, child)| is_in_tree(&parents, parent) && !is_in_tree(&parents, child));
        let (parent, child) = next_edge.unwrap_or((0, unattached));
        parents[child] = Some(parent);
    }
    parents
}

/// Moves each of `subtrees` ahead of any larger one with which it has an equi-join predicate. The larger one is then joined
/// on all of its keys, since a part of them may match many of its rows.
fn join_smaller_siblings_first(subtrees: &mut [LogicalPlan], conditions: &[Expr]) {
    let mut summaries =
        Vec::from_iter(subtrees.iter().map(|subtree| (subtree.output_columns(), subtree.estimate_size().input_rows)));
    for index in 1..subtrees.len() {
        let (columns, row_count) = &summaries[index];
        let operands = conditions.iter().filter_map(|condition| extract_equi_join_operands(condition, columns));
        let other_operands = Vec::from_iter(operands.map(|[_, other_operand]| other_operand));
        let larger_index = summaries[..index].iter().position(|(other_columns, other_row_count)| {
            other_row_count > row_count && other_operands.iter().any(|operand| references_only(operand, other_columns))
        });
        if let Some(larger_index) = larger_index {
            subtrees[larger_index..=index].rotate_right(1);
            summaries[larger_index..=index].rotate_right(1);
        }
    }
}

fn build_join_tree(
    root: usize,
    parents: &[Option<usize>],
    tables: &mut [Option<LogicalPlan>],
    conditions: &mut Vec<Expr>,
) -> LogicalPlan {
    let children = (0..parents.len()).filter(|&table| parents[table] == Some(root));
    let mut subtrees: Vec<LogicalPlan> =
        children.map(|child| build_join_tree(child, parents, tables, conditions)).collect();
    // Join the most selective subtrees first, and cross products last.
    subtrees.sort_by_cached_key(|subtree| subtree.estimate_size().compute_selectivity().to_bits());
    join_smaller_siblings_first(&mut subtrees, conditions);
    subtrees.sort_by_cached_key(|subtree| {
        let columns = subtree.output_columns();
        !conditions.iter().any(|condition| extract_equi_join_operands(condition, &columns).is_some())
    });
    let mut joined = tables[root].take().expect("each table occurs once in the spanning tree");
    for subtree in subtrees {
        let columns = &joined.output_columns() | &subtree.output_columns();
        let on = conditions.extract_if(.., |condition| references_only(condition, &columns)).collect();
        joined = if subtree.estimate_size().rows > joined.estimate_size().rows {
            subtree.join(JoinType::Inner, joined, on)
        } else {
            joined.join(JoinType::Inner, subtree, on)
        };
    }
    joined
}
