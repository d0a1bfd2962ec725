//! The map phase: pipes each input split through separate mapper and combiner processes.

use std::sync::{Arc, Mutex};

use hpipe_core::error::Result;
use hpipe_core::key::{Key, KeyEncoder};
use hpipe_core::row::{Format, Stream};
use hpipe_core::runtime::lock;
use hpipe_core::runtime::resources::Resources;
use hpipe_core::usage;
use hpipe_storage::input::SourceReader;

use super::ordered_tasks::{TaskFn, run_tasks_ordered};
use super::spec::Script;
use super::splits::Splitter;
use super::task::Task;
use crate::select::Select;
use crate::sort::sort_rows;
use crate::spool::{InputFactory, Spool, create_input_factory};

/// An input split: the rows of one map task. All input reaches a map script in this form.
pub struct Split {
    task: Task,
    /// Opens the split's rows. It is called with the task's resources when the task starts.
    open_input: OpenSplit,
}

type OpenSplit = Box<dyn FnOnce(&Resources) -> Result<InputFactory> + Send>;

/// Yields the next split on each call, or `None` at the end.
pub type Splits = Box<dyn FnMut() -> Result<Option<Split>> + Send>;

impl Split {
    /// Creates a split that can be read only once, so it cannot be retried.
    pub fn from_stream(rows: Stream, task: Task) -> Self {
        Self { task, open_input: Box::new(|_| Ok(create_single_use_factory(rows))) }
    }

    /// Creates a split from one source. A file is re-read for each attempt. A pipe cannot be re-read, so it is spooled
    /// if `may_retry`.
    pub fn from_source(reader: SourceReader, select: Arc<Select>, may_retry: bool, task: Task) -> Self {
        let task = Task { file: reader.source.path().map(Into::into), byte_range: reader.source.byte_range(), ..task };
        let open_input = move |resources: &Resources| -> Result<InputFactory> {
            if may_retry && reader.source.is_rereadable() {
                let resources = resources.clone();
                let reopen_source = move || SourceReader::new(reader.layout.clone(), reader.source.clone());
                return Ok(Box::new(move || Ok(select.clone().apply(reopen_source().read(&resources)?, &resources))));
            }
            let rows = select.apply(reader.read(resources)?, resources);
            if !may_retry {
                return Ok(create_single_use_factory(rows));
            }
            let spool = Spool::new(resources);
            let mut spooled = Vec::new();
            rows.for_each_in_order(resources, |block| {
                spooled.push(spool.store_block(block)?);
                Ok(())
            })?;
            Ok(create_input_factory(spooled, true))
        };
        Self { task, open_input: Box::new(open_input) }
    }

    /// Yields the splits of `splitter` as its rows are read. `tasks` supplies one task per split. If
    /// `is_single_source`, each task also gets its split's byte range.
    pub fn from_splitter(
        mut splitter: Splitter,
        is_single_source: bool,
        may_retry: bool,
        mut tasks: impl Iterator<Item = Task> + Send + 'static,
    ) -> Splits {
        Box::new(move || {
            Ok(splitter.next_split()?.zip(tasks.next()).map(|(split, task)| Self {
                task: Task {
                    file: split.find_source_file(),
                    byte_range: is_single_source.then(|| split.byte_range.clone()),
                    ..task
                },
                open_input: Box::new(move |_| Ok(create_input_factory(split.rows, may_retry))),
            }))
        })
    }
}

fn create_single_use_factory(rows: Stream) -> InputFactory {
    let mut rows = Some(rows);
    Box::new(move || rows.take().ok_or_else(|| usage!("--retries needs --split, --split-by or --each")))
}

/// The scripts that each split is piped through.
#[derive(Clone)]
pub struct Transform {
    pub mapper: Option<Arc<Script>>,
    /// The combiner script, and the keys that its input is sorted by.
    pub combiner: Option<(Arc<Script>, Vec<Key>)>,
}

impl Transform {
    pub fn scripts(&self) -> impl Iterator<Item = &Arc<Script>> {
        self.mapper.iter().chain(self.combiner.iter().map(|(combiner, _)| combiner))
    }

    /// Whether a split may be read more than once.
    pub fn may_retry(&self) -> bool {
        self.scripts().any(|script| script.spec.retries > 0 || script.function_result_format.is_some())
    }

    pub fn output_format(&self) -> Option<&Format> {
        self.scripts().last().map(|script| script.function_result_format.as_ref().unwrap_or(&script.output_format))
    }

    /// Runs the splits in parallel, and concatenates their rows in split order.
    pub fn run_splits(self, mut splits: Splits, resources: &Resources) -> Result<Stream> {
        let next_task = move || {
            let transform = self.clone();
            Ok(splits()?.map(|split| -> TaskFn { Box::new(move |resources| transform.run_split(split, resources)) }))
        };
        run_tasks_ordered(next_task, resources)
    }

    pub fn run_split(&self, Split { task, open_input }: Split, resources: &Resources) -> Result<Stream> {
        let input_factory = open_input(resources)?;
        if let Some(function) = self.mapper.as_ref().filter(|mapper| mapper.function_result_format.is_some()) {
            return function.run_as_function(input_factory, task, resources);
        }
        let input_factory = Arc::new(Mutex::new(input_factory));
        let mapper = self.mapper.clone();
        let map_task = task.clone();
        let mapper_resources = resources.clone();
        let run_mapper = move || {
            let input_factory = input_factory.clone();
            match &mapper {
                Some(mapper) => {
                    mapper.run(Box::new(move || lock(&input_factory)()), map_task.clone(), &mapper_resources)
                }
                None => lock(&input_factory)(),
            }
        };
        let Some((combiner, keys)) = &self.combiner else { return run_mapper() };
        let sort_key_encoder = Arc::new(KeyEncoder::for_sort(&combiner.input_format, keys));
        let sort_resources = resources.clone();
        combiner.run(
            Box::new(move || sort_rows(run_mapper()?, sort_key_encoder.clone(), &sort_resources)),
            task,
            resources,
        )
    }
}
