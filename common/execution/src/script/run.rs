//! Runs a script for one task, with retries.

use std::sync::Arc;

use hpipe_core::error::{Error, Result};
use hpipe_core::row::{Batch, Block, BlockSender, Stream};
use hpipe_core::runtime::lock;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::runtime::stats::{STATS, print_diagnostic};

use super::attempt::{Attempt, Failure};
use super::input::ScriptInput;
use super::spec::Script;
use super::task::Task;
use crate::spool::{InputFactory, Spool};

impl Script {
    /// Pipes `input` through the script, and returns its output. No process is started if `input` has no rows.
    pub fn run(self: &Arc<Self>, input: InputFactory, task: Task, resources: &Resources) -> Result<Stream> {
        let script = self.clone();
        let resources = resources.clone();
        Stream::from_producer(1, move |sender| {
            let result = script.run_attempts(input, &task, &resources, sender);
            if let Err(error) = &result
                && error.kind() != hpipe_core::error::Kind::Cancelled
            {
                return Err(lock(&script.first_failure).get_or_insert_with(|| error.clone()).clone());
            }
            result
        })
    }

    fn run_attempts(
        self: &Arc<Self>,
        mut input_factory: InputFactory,
        task: &Task,
        resources: &Resources,
        sender: &BlockSender,
    ) -> Result<()> {
        let mut open_input =
            || ScriptInput::new(input_factory()?, &self.input_format, self.stdin_dialect.clone(), resources);
        if self.spec.retries == 0 {
            let attempt = Attempt { script: self, task, index: 0, resources };
            let sender = sender.clone();
            let Some(input) = open_input()? else { return Ok(()) };
            return attempt.run(input, move |block| sender.send(block)).map_err(Failure::into_error);
        }
        // The rows of a failed attempt must never be emitted, so output is spooled until the attempt succeeds.
        let spool = Spool::new(resources);
        for attempt_index in 0.. {
            let Some(input) = open_input()? else { break };
            let (spool_sender, spool_receiver) = crossbeam_channel::unbounded();
            let spool = spool.clone();
            let spool_block =
                move |block: &mut Block| spool_sender.send(spool.store_block(block)?).map_err(|_| Error::cancelled());
            match (Attempt { script: self, task, index: attempt_index, resources }).run(input, spool_block) {
                Err(Failure::Retryable(error)) if attempt_index < self.spec.retries => {
                    STATS.retries.add(1);
                    if std::io::IsTerminal::is_terminal(&std::io::stderr()) {
                        print_diagnostic(format_args!("{error}; retrying"));
                    }
                }
                Err(failure) => return Err(failure.into_error()),
                Ok(()) => {
                    let mut batch = Batch::default();
                    for rows in spool_receiver.try_iter() {
                        rows.move_to_batch(&mut batch)?;
                        sender.send(&mut batch.block)?;
                    }
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}
