//! Generates the splits of a scan whose scripts read whole files or byte ranges.

use hpipe_core::runtime::resources::Resources;
use hpipe_execution::script::{Split, Splits, Splitter, Task};
use hpipe_planner::PhysicalScan;
use hpipe_storage::input::SourceReader;

pub fn split_by_file(mut scan: PhysicalScan, may_retry: bool, task_template: Task) -> Splits {
    let mut splits = scan.input.create_source_readers().into_iter().zip(0..).map(move |(reader, task_id)| {
        let task = Task { label: reader.source.name(), ..task_template.for_split(task_id) };
        Split::from_source(reader, scan.select.clone(), may_retry, task)
    });
    Box::new(move || Ok(splits.next()))
}

pub fn split_by_range(
    scan: PhysicalScan,
    split_size: usize,
    may_retry: bool,
    task_template: Task,
    resources: &Resources,
) -> Splits {
    let PhysicalScan { mut input, select, splits, mut assigned_splits, .. } = scan;
    let resources = resources.clone();
    let mut sub_splits: Option<Splits> = None;
    // A pipe is already open and cannot be reopened, so its reader is retained.
    let mut open_pipes: Vec<_> = input
        .create_source_readers()
        .into_iter()
        .map(|reader| Some(reader).filter(|reader| !reader.source.is_rereadable()))
        .collect();
    Box::new(move || {
        loop {
            if let Some(next_split) = &mut sub_splits
                && let Some(split) = next_split()?
            {
                return Ok(Some(split));
            }
            sub_splits = None;
            let Some(split_index) = assigned_splits.next() else { return Ok(None) };
            let split = &splits[split_index];
            let task_id = split_index as u64;
            let reader = open_pipes.get_mut(split.source_index).and_then(Option::take);
            let reader = reader.unwrap_or_else(|| SourceReader::new(input.layout.clone(), split.source.clone()));
            if !split.is_split_on_read {
                return Ok(Some(Split::from_source(
                    reader,
                    select.clone(),
                    may_retry,
                    task_template.for_split(task_id),
                )));
            }
            let rows = select.clone().apply(reader.read(&resources)?, &resources);
            let task_template = task_template.clone();
            // Striding by the split count gives task IDs that are unique across splits and the same in every engine.
            let tasks = (task_id..).step_by(splits.len()).map(move |task_id| task_template.for_split(task_id));
            sub_splits =
                Some(Split::from_splitter(Splitter::new(rows, split_size, None, &resources), true, may_retry, tasks));
        }
    })
}
