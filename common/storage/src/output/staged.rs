//! Output that is completely written but not yet visible.

use hpipe_core::error::Result;

use super::Sink;
use crate::table::{Change, Staging, Transaction};

/// Publishing is a tool's last action, so a nonzero exit status means that nothing was published.
#[must_use]
pub enum StagedOutput {
    /// The result was already printed, or there is no result.
    Empty,
    File(Sink),
    Table(Box<(Staging, Change)>),
}

impl StagedOutput {
    pub fn from_table(staging: Staging, change: Change) -> Self {
        Self::Table(Box::new((staging, change)))
    }

    pub fn publish(self) -> Result<()> {
        if let Self::File(sink) = self {
            return sink.publish();
        }
        let mut transaction = Transaction::default();
        self.add_to_transaction(&mut transaction)?;
        transaction.commit()
    }

    /// Adds a staged table write to `transaction`. A file cannot be part of a transaction.
    pub fn add_to_transaction(self, transaction: &mut Transaction) -> Result<()> {
        match self {
            Self::Empty => Ok(()),
            Self::File(_) => unreachable!("a file is not part of a transaction"),
            Self::Table(write) => transaction.write_rows(write.0, write.1),
        }
    }
}
