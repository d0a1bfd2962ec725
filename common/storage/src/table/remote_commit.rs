//! Commits a transaction that changes directories in an object store. Concurrency control is optimistic: if another
//! writer takes a record number first, the transaction is validated and planned again, and its uploads are reused.

use std::path::Path;
use std::time::Duration;

use hpipe_core::error::Result;
use hpipe_core::failure;
use hpipe_core::runtime::cleanup;

use super::commit_log::{self, Decision, Record, Version};
use super::edit::{Action, Edit};
use super::journal::warn_after_commit;
use super::local_commit::LocalCommit;
use super::remote_plan::plan_record;
use super::uploads::Uploads;
use super::{Staging, Transaction};
use crate::store::generate_random_number;

const MAX_ATTEMPTS: u64 = 1000;
const MAX_BACKOFF_MILLISECONDS: u64 = 500;

/// The part of a transaction that is in an object store, with one participant per directory. The first participant is
/// the primary: the creation of its record is the commit point.
pub(super) struct RemoteCommit<'a> {
    participants: Vec<Participant<'a>>,
}

struct Participant<'a> {
    edit: &'a Edit<'a>,
    uploads: Uploads<'a>,
    /// The version that `record` was planned against.
    version: Version,
    record: Record,
}

impl<'a> RemoteCommit<'a> {
    pub fn new(edits: &[&'a Edit<'a>]) -> Result<Self> {
        let mut participants = Vec::new();
        for &edit in edits {
            let uploads = Uploads::new(&edit.staging)?;
            participants.push(Participant { edit, uploads, version: Version::default(), record: Record::default() });
        }
        participants.sort_by_key(|participant| !matches!(participant.edit.action, Action::MoveFrom(_)));
        Ok(Self { participants })
    }

    /// Commits the remote edits together with `local_edits`, whose directories the caller must have locked.
    pub fn commit(mut self, check_preconditions: &dyn Fn() -> Result<()>, local_edits: &[&Edit]) -> Result<()> {
        let mut local_commit = None;
        for attempt in 1..=MAX_ATTEMPTS {
            for participant in &mut self.participants {
                participant.version = commit_log::recover(participant.get_directory())?;
            }
            if let Err(error) = check_preconditions().and_then(|()| self.plan_records()) {
                // If another commit has started, the error may come from reading its partially applied steps, so retry.
                if self.are_versions_current()? {
                    return Err(error);
                }
                continue;
            }
            let local_commit = match &mut local_commit {
                Some(prepared) => prepared,
                unprepared => unprepared.insert(LocalCommit::prepare(local_edits, true)?),
            };
            if cleanup::try_publish_result(|| self.try_commit(local_commit))? {
                return Ok(());
            }
            let max_backoff_milliseconds = (10 * attempt).min(MAX_BACKOFF_MILLISECONDS);
            std::thread::sleep(Duration::from_millis(generate_random_number() % max_backoff_milliseconds));
        }
        let name = &self.participants[0].edit.staging.name;
        Err(failure!("{name}: other writers committed first in all {MAX_ATTEMPTS} attempts, so nothing was published"))
    }

    fn plan_records(&mut self) -> Result<()> {
        for participant in &mut self.participants {
            participant.record = plan_record(participant.edit, participant.version, &mut participant.uploads)?;
        }
        Ok(())
    }

    /// Whether no participant's directory has a record newer than the participant's `version`.
    fn are_versions_current(&self) -> Result<bool> {
        for participant in &self.participants {
            if commit_log::find_latest_record_number(participant.get_directory())? != participant.version.number {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns `false` if another writer has taken one of the record numbers.
    fn try_commit(&mut self, local_commit: &mut LocalCommit) -> Result<bool> {
        let decision = Decision {
            directory: self.participants[0].get_directory().into(),
            version: self.participants[0].version,
            transaction_id: format!("{:016x}{:016x}", generate_random_number(), generate_random_number()),
        };
        for (index, participant) in self.participants.iter_mut().enumerate() {
            participant.record.transaction_id.clone_from(&decision.transaction_id);
            participant.record.primary = (index > 0).then(|| decision.clone());
        }
        let mut recorded_secondary_count = 0;
        let are_secondaries_recorded = local_commit.record_as_secondaries(&decision).and_then(|()| {
            for secondary in &self.participants[1..] {
                if !secondary.try_create_record()? {
                    return Ok(false);
                }
                recorded_secondary_count += 1;
            }
            Ok(true)
        });
        let is_committed = match are_secondaries_recorded {
            Ok(true) => Ok(self.commit_primary(&decision)?),
            other => other,
        };
        if matches!(is_committed, Ok(true)) {
            warn_after_commit(self.finish().and_then(|()| local_commit.finish()));
        } else {
            local_commit.abort();
            for secondary in &self.participants[1..=recorded_secondary_count] {
                // If this fails, the next process that uses the directory discards the record.
                drop(commit_log::discard_record(
                    secondary.get_directory(),
                    secondary.get_record_number(),
                    &secondary.record,
                ));
            }
        }
        is_committed
    }

    /// Creates the primary record, and returns whether the transaction is committed. After an error the outcome is
    /// unknown, so the uploads and scratch files are retained for recovery.
    fn commit_primary(&self, decision: &Decision) -> Result<bool> {
        self.set_files_retained(true);
        // A failed create request may still reach the store. `resolve` determines the outcome by creating an abort
        // record with the same number.
        let is_committed = self.participants[0].try_create_record().or_else(|error| {
            decision.resolve().map_err(|_| {
                error.hint("the store did not answer the commit request; check the table before you write again")
            })
        })?;
        self.set_files_retained(is_committed);
        Ok(is_committed)
    }

    fn set_files_retained(&self, are_retained: bool) {
        for participant in &self.participants {
            participant.uploads.set_retained(are_retained);
            participant.edit.staging.set_scratch_retained(are_retained);
        }
    }

    /// Applies the records of a committed transaction.
    fn finish(&self) -> Result<()> {
        for participant in &self.participants {
            let record = participant.record.clone();
            commit_log::apply_record(participant.get_directory(), participant.get_record_number(), record)?;
            participant.edit.staging.set_scratch_retained(false);
        }
        Ok(())
    }
}

impl Participant<'_> {
    fn get_directory(&self) -> &Path {
        &self.edit.staging.table
    }

    fn get_record_number(&self) -> u64 {
        self.version.number + 1
    }

    /// Returns `false` if another transaction has created the record with this number.
    fn try_create_record(&self) -> Result<bool> {
        let stored_record = commit_log::create_record(self.get_directory(), self.get_record_number(), &self.record)?;
        Ok(stored_record.transaction_id == self.record.transaction_id)
    }
}

/// Deletes the uploads of all writers that have not reached their commit point, regardless of age. If such a writer is
/// still running, its commit fails.
pub fn remove_abandoned_uploads(table: &Path) -> Result<()> {
    if crate::store::is_remote(table)
        && !crate::store::list_entries(&table.join(commit_log::get_upload_directory()))?.is_empty()
    {
        let mut transaction = Transaction::default();
        transaction.add_edit(Staging::begin_inside(table)?, Action::RemoveUploads)?;
        transaction.commit()?;
    }
    Ok(())
}
