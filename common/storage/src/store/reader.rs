//! Random-access reads of an object. A byte range that will be read sequentially is prefetched with concurrent
//! requests.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex};

use bytes::Bytes;
use hpipe_core::error::Result;
use hpipe_core::runtime::lock;
use hpipe_core::runtime::resources::{KB, MB};

use super::FileIdentity;
use super::objects::MAX_CONCURRENT_REQUESTS;
use super::remote::{PendingRead, RemotePath, connect};

/// A file that several threads can read concurrently. A read fails if the file has changed.
pub trait ByteSource: Send + Sync {
    fn size(&self) -> u64;

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;

    /// Returns a handle for a caller that will read all of `range` in roughly ascending order. It prefetches using
    /// about `memory_limit` bytes. `None` if the source does not benefit from prefetching.
    fn with_prefetch(&self, _range: Range<u64>, _memory_limit: usize) -> Option<Arc<dyn ByteSource>> {
        None
    }
}

/// Does not detect changes, so it is only for files that hpipe wrote and that no process modifies.
impl ByteSource for File {
    fn size(&self) -> u64 {
        self.metadata().map_or(0, |metadata| metadata.len())
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }
}

/// Reads `source` sequentially, starting at `offset`.
pub struct SequentialReader {
    pub source: Arc<dyn ByteSource>,
    pub offset: u64,
}

impl Read for SequentialReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self { source, offset } = self;
        let len = (buffer.len() as u64).min(source.size().saturating_sub(*offset));
        source.read_at(&mut buffer[..len as usize], *offset)?;
        *offset += len;
        Ok(len as usize)
    }
}

/// Latency dominates below this size, so a smaller request would be no faster.
const MIN_REQUEST_BYTES: u64 = 64 * KB as u64;
const MAX_WINDOW_BYTES: usize = 4 * MB;
const MAX_RECENT_FETCHES: usize = 4;

/// A ranged GET request, in flight or complete. Its result is the chunks of the response body.
#[derive(Clone)]
struct Fetch {
    range: Range<u64>,
    chunks: Arc<LazyLock<Result<Vec<Bytes>>, PendingRead>>,
}

#[derive(Clone)]
pub struct RemoteFile {
    location: Arc<dyn RemotePath>,
    identity: FileIdentity,
    /// A cache of the latest small reads that no prefetch window served.
    recent_fetches: Arc<Mutex<VecDeque<Fetch>>>,
    prefetcher: Option<Arc<Prefetcher>>,
}

struct Prefetcher {
    range: Range<u64>,
    window_bytes: u64,
    /// The number of windows that are prefetched after the current one. The same number is retained at or before it.
    prefetch_depth: u64,
    /// Keyed by window index, counted from `range.start`.
    windows: Mutex<BTreeMap<u64, Fetch>>,
}

impl RemoteFile {
    pub fn new(path: &Path, identity: FileIdentity) -> Result<Self> {
        Ok(Self { location: connect(path)?, identity, recent_fetches: Arc::default(), prefetcher: None })
    }

    /// Starts to fetch the first `MIN_REQUEST_BYTES`, which cover a small object entirely.
    pub fn prefetch_first_bytes(&self) {
        if self.size() > 0 {
            self.get_or_start_fetch(0, 1);
        }
    }

    /// Returns a sequential reader that starts prefetching only after the first `MIN_REQUEST_BYTES`.
    pub fn create_reader(&self, memory_limit: usize) -> SequentialReader {
        SequentialReader {
            source: Arc::new(self.with_prefetcher(MIN_REQUEST_BYTES..self.size(), memory_limit)),
            offset: 0,
        }
    }

    fn with_prefetcher(&self, range: Range<u64>, memory_limit: usize) -> Self {
        let window_bytes = (memory_limit / 8).clamp(MIN_REQUEST_BYTES as usize, MAX_WINDOW_BYTES);
        let prefetch_depth = (memory_limit / window_bytes / 2).clamp(1, MAX_CONCURRENT_REQUESTS) as u64;
        Self {
            prefetcher: Some(Arc::new(Prefetcher {
                range,
                window_bytes: window_bytes as u64,
                prefetch_depth,
                windows: Mutex::default(),
            })),
            ..self.clone()
        }
    }

    fn start_fetch(&self, range: Range<u64>) -> Fetch {
        let pending_read = self.location.start_read(range.clone(), self.identity);
        Fetch { range, chunks: Arc::new(LazyLock::new(pending_read)) }
    }

    /// Returns a fetch that contains the byte at `offset`, for a read of `len` bytes.
    fn get_or_start_fetch(&self, offset: u64, len: u64) -> Fetch {
        if let Some(fetch) = lock(&self.recent_fetches).iter().find(|fetch| fetch.range.contains(&offset)) {
            return fetch.clone();
        }
        if let Some(fetch) = self.get_window(offset) {
            return fetch;
        }
        // A short read at the end of the object is usually of a footer, whose preceding bytes are read next, so the
        // request is extended backwards.
        let end = self.size().min(offset + len.max(MIN_REQUEST_BYTES));
        let fetch = self.start_fetch(offset.min(end.saturating_sub(MIN_REQUEST_BYTES))..end);
        let mut recent_fetches = lock(&self.recent_fetches);
        if len <= MIN_REQUEST_BYTES {
            recent_fetches.push_back(fetch.clone());
        }
        if recent_fetches.len() > MAX_RECENT_FETCHES {
            recent_fetches.pop_front();
        }
        fetch
    }

    /// Returns the window that contains `offset`, and starts fetching the next ones. `None` if `offset` is outside the
    /// prefetch range, or if its window was evicted because other readers are further ahead.
    fn get_window(&self, offset: u64) -> Option<Fetch> {
        let Prefetcher { range, window_bytes, prefetch_depth, windows } =
            &**self.prefetcher.as_ref().filter(|prefetcher| prefetcher.range.contains(&offset))?;
        let window_index = (offset - range.start) / window_bytes;
        let mut windows = lock(windows);
        let first_unfetched_index =
            windows.last_key_value().map_or(window_index, |(last_index, _)| window_index.max(last_index + 1));
        for index in first_unfetched_index..=window_index + prefetch_depth {
            let start = range.start + index * window_bytes;
            if start < range.end {
                windows.insert(index, self.start_fetch(start..range.end.min(start + window_bytes)));
            }
        }
        windows.retain(|&index, _| index + prefetch_depth > window_index);
        windows.get(&window_index).cloned()
    }
}

impl ByteSource for RemoteFile {
    fn size(&self) -> u64 {
        self.identity.size
    }

    fn read_at(&self, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
        if offset + buffer.len() as u64 > self.size() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        while !buffer.is_empty() {
            let Fetch { range, chunks } = self.get_or_start_fetch(offset, buffer.len() as u64);
            let mut chunk_start = range.start;
            for chunk in (**chunks).as_ref().map_err(|error| io::Error::other(error.clone()))? {
                let len = chunk.get((offset - chunk_start) as usize..).unwrap_or_default().read(buffer)?;
                buffer = &mut buffer[len..];
                offset += len as u64;
                chunk_start += chunk.len() as u64;
                if buffer.is_empty() {
                    return Ok(());
                }
            }
            if chunk_start != range.end {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }

    fn with_prefetch(&self, range: Range<u64>, memory_limit: usize) -> Option<Arc<dyn ByteSource>> {
        let file = self.with_prefetcher(range.start..range.end.min(self.size()), memory_limit);
        if !range.is_empty() && range.start < self.size() {
            file.get_or_start_fetch(range.start, 1);
        }
        Some(Arc::new(file))
    }
}
