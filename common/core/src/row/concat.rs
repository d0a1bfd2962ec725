//! Concatenates streams.

use std::sync::atomic::Ordering::Relaxed;

use super::stream::{Expansion, LoadKind, LoadTask, SharedStages, Source, Stream, is_cancelled_by_limit};
use crate::error::Result;
use crate::runtime::parallel::TaskQueue;

/// The nested stream that a concatenation is currently reading.
struct NestedStream {
    source: Source,
    stages: SharedStages,
    queue: TaskQueue,
}

impl Stream {
    /// Concatenates the streams that `next_stream` returns. Each stream has separate task sequence numbers and a
    /// separate last batch.
    pub fn concat_lazily(mut next_stream: impl FnMut() -> Result<Option<Self>> + Send + 'static) -> Self {
        let mut current_stream: Option<NestedStream> = None;
        Self::new(move |batch, outer_task| {
            loop {
                if let Some(NestedStream { source, stages, queue }) = &mut current_stream
                    && !queue.is_stopped()
                {
                    let stages = stages.clone();
                    let task = queue.create_nested_task(outer_task);
                    let load = match source(batch, &task) {
                        Err(error) if is_cancelled_by_limit(&error, &task) => None,
                        load => load?.map(Box::new),
                    };
                    if load.is_none() {
                        current_stream = None;
                    }
                    return Ok(Some(LoadTask(LoadKind::Nested { load, stages, task })));
                }
                current_stream = None;
                let Some(Self { source, stages, queue, .. }) = next_stream()? else { return Ok(None) };
                current_stream = source.map(|source| NestedStream { source, stages: stages.into(), queue });
            }
        })
    }

    pub fn chain(self, next_stream: Self) -> Self {
        Self::concat(vec![self, next_stream])
    }

    pub fn concat(streams: Vec<Self>) -> Self {
        let expansion = streams.iter().find_map(Self::get_outer_expansion);
        let mut streams = streams.into_iter();
        let mut rows = Self::concat_lazily(move || Ok(streams.next()));
        rows.expansion = expansion;
        rows
    }

    /// Appends the stream that `open_next` returns. `open_next` is called once every task of `self` has been claimed,
    /// and may block until they have finished.
    #[must_use]
    pub fn chain_lazily(self, open_next: impl FnOnce() -> Option<Self> + Send + 'static) -> Self {
        let expansion = self.get_outer_expansion();
        let (size_hint, loaded_bytes) = (self.size_hint, self.loaded_bytes.load(Relaxed));
        let (mut first, mut open_next) = (Some(self), Some(open_next));
        let mut rows = Self::concat_lazily(move || Ok(first.take().or_else(|| open_next.take()?())));
        (rows.expansion, rows.size_hint, rows.loaded_bytes) = (expansion, size_hint, loaded_bytes.into());
        rows
    }

    /// The expansion of a stream whose source contains `self`.
    fn get_outer_expansion(&self) -> Option<Expansion> {
        self.expansion.as_ref().map(|expansion| Expansion { stage_count: 0, resources: expansion.resources.clone() })
    }
}
