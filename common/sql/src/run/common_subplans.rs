//! Finds the subplans that several inserts of one statement share, and executes each once, into a scratch file.

use std::collections::BTreeMap;

use hpipe_core::error::Result;
use hpipe_planner::{Plan, Scan, Statement, UnaryPlan};
use hpipe_storage::input::{Location, ReadOptions};
use hpipe_storage::output::{OutputFormat, WriteOptions};

use super::Session;

/// Equal plans have equal fingerprints. Returns `None` unless `plan` is a join, a TRANSFORM or an aggregate, since
/// rescanning a table costs less than materializing its rows.
fn compute_fingerprint(plan: &Plan) -> Option<String> {
    let is_expensive =
        matches!(plan, Plan::Join(..) | Plan::Unary(UnaryPlan::Transform { .. } | UnaryPlan::Aggregate(_), _));
    is_expensive.then(|| serde_json::to_string(plan).expect("a plan is always serializable"))
}

fn count_subplans(plan: &mut Plan, occurrence_counts: &mut BTreeMap<String, usize>) {
    if let Some(fingerprint) = compute_fingerprint(plan) {
        *occurrence_counts.entry(fingerprint).or_default() += 1;
    }
    for input in plan.inputs_mut() {
        count_subplans(input, occurrence_counts);
    }
}

/// For each fingerprint: its number of occurrences, and the file with its rows once it has been materialized.
struct Subplans {
    occurrence_counts: BTreeMap<String, usize>,
    files: BTreeMap<String, Location>,
}

impl Session<'_> {
    pub(super) fn materialize_common_subplans(&self, statements: &mut [Statement]) -> Result<()> {
        let mut subplans = Subplans { occurrence_counts: BTreeMap::new(), files: BTreeMap::new() };
        for statement in statements.iter_mut() {
            count_subplans(&mut statement.plan, &mut subplans.occurrence_counts);
        }
        for statement in statements {
            self.replace_common_subplans(&mut statement.plan, &mut subplans)?;
        }
        Ok(())
    }

    fn replace_common_subplans(&self, plan: &mut Plan, subplans: &mut Subplans) -> Result<()> {
        let Some(fingerprint) =
            compute_fingerprint(plan).filter(|fingerprint| subplans.occurrence_counts[fingerprint] > 1)
        else {
            for input in plan.inputs_mut() {
                self.replace_common_subplans(input, subplans)?;
            }
            return Ok(());
        };
        let subplan = std::mem::replace(plan, Plan::Union(Vec::new()));
        if !subplans.files.contains_key(&fingerprint) {
            let path = self.scratch.allocate_file()?;
            let write_options =
                WriteOptions { path: Some(path.clone()), format: Some(OutputFormat::Typed), ..WriteOptions::default() };
            self.execute_statement(self.build_statement(subplan, write_options))?.publish()?;
            subplans.files.insert(fingerprint.clone(), Location::Path(path));
        }
        let options = ReadOptions { lenient: self.settings.lenient, ..ReadOptions::default().for_sql() };
        *plan = Scan::new(vec![subplans.files[&fingerprint].clone()], options).into();
        Ok(())
    }
}
