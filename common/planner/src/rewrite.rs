//! Rewrite rules, which make a plan cheaper without changing its result.

use hpipe_execution::select::Query;
use hpipe_execution::shuffle::ShuffleSpec;
use hpipe_execution::sort::{RowLimit, TiePolicy};

use crate::tree::{Plan, SplitStrategy, UnaryPlan};

impl Plan {
    #[must_use]
    pub fn apply_rewrites(self) -> Self {
        match self {
            Self::Scan(_) | Self::OneRow(_) => self,
            Self::Union(branches) => Self::Union(branches.into_iter().map(Self::apply_rewrites).collect()),
            Self::Unary(operator, input) => input.apply_rewrites().fuse_operator(operator),
            Self::Join(inputs, spec) => Self::Join(Box::new(inputs.map(Self::apply_rewrites)), spec),
        }
    }

    /// Adds `operator` above `self`, or fuses the two where a rule applies.
    fn fuse_operator(mut self, operator: UnaryPlan) -> Self {
        match (operator, &mut self) {
            (UnaryPlan::Select(query), _) if query.is_empty() => {}
            (UnaryPlan::Select(query), _)
                if query.has_windows() && !(query.conditions.is_empty() && query.sample.is_none()) =>
            {
                let Query { conditions, select_lists: lists, sample, .. } = query;
                return self
                    .fuse_operator(UnaryPlan::Select(Query { conditions, sample, ..Query::default() }))
                    .then(UnaryPlan::Select(Query { select_lists: lists, ..Query::default() }));
            }
            (UnaryPlan::Select(query), Self::Scan(scan)) if scan.query.can_merge(&query) => scan.query.merge(query),
            (UnaryPlan::Select(query), Self::Unary(UnaryPlan::Select(input_query), _))
                if input_query.can_merge(&query) =>
            {
                input_query.merge(query)
            }
            (
                UnaryPlan::Limit(count),
                Self::Unary(UnaryPlan::Sort { row_limit, .. } | UnaryPlan::Merge { row_limit, .. }, _),
            ) if row_limit.is_none_or(|limit| limit.ties != TiePolicy::WithTies) => {
                let RowLimit { count: previous_count, ties } =
                    row_limit.unwrap_or(RowLimit { count, ties: TiePolicy::CountRows });
                *row_limit = Some(RowLimit { count: count.min(previous_count), ties });
            }
            (
                UnaryPlan::Transform { mapper: Some(script), combiner: None, split_strategy: SplitStrategy::Single },
                Self::Unary(UnaryPlan::Select(query), input),
            ) if matches!(&**input, Self::Unary(UnaryPlan::Shuffle(spec), _) if spec.script.is_none())
                && !query.has_windows()
                && !query.needs_row_ordinals() =>
            {
                // As in Hive, each reducer runs a separate script process.
                let script_input = std::mem::take(query);
                let Self::Unary(UnaryPlan::Shuffle(spec), shuffle_input) =
                    std::mem::replace(&mut **input, Self::Union(Vec::new()))
                else {
                    unreachable!()
                };
                return shuffle_input.then(UnaryPlan::Shuffle(Box::new(ShuffleSpec {
                    script: Some(script),
                    script_input,
                    ..*spec
                })));
            }
            (operator, _) => return self.then(operator),
        }
        self
    }

    /// Adds a shuffle whose `spec.limit` applies to the whole sorted output. Each reducer computes a partial top-N, and
    /// a single reducer computes the final top-N from the partial results.
    #[must_use]
    pub fn add_shuffle_with_global_limit(self, spec: ShuffleSpec) -> Self {
        if spec.limit.is_none() || spec.sort_keys.is_empty() {
            return self.then(UnaryPlan::Shuffle(Box::new(spec)));
        }
        let reducer_count = if spec.is_range_partitioned { Some(1) } else { spec.reducer_count };
        let partial_shuffle = ShuffleSpec {
            reducer_count,
            is_range_partitioned: false,
            partition_by: Vec::new(),
            script: None,
            ..spec.clone()
        };
        let global_sort = UnaryPlan::Sort {
            keys: spec.sort_keys.clone(),
            row_limit: RowLimit::from_flags(false, spec.limit),
            check_untyped_keys: false,
        };
        let final_shuffle = ShuffleSpec {
            reducer_count: Some(1),
            hash_keys: Vec::new(),
            scheme: None,
            limit: None,
            check_untyped_keys: false,
            ..spec
        };
        self.then(UnaryPlan::Shuffle(Box::new(partial_shuffle)))
            .then(global_sort)
            .then(UnaryPlan::Shuffle(Box::new(final_shuffle)))
    }
}
