//! Collects runs of bytes for many groups, and returns each group's bytes as one slice.

use std::sync::OnceLock;

use hpipe_core::runtime::buffer::{Buffer, copy_unpadded};

/// The number of consecutive groups that share a segment. A segment is sorted within the CPU cache.
const SEGMENT_GROUPS: usize = 4096;

#[derive(Default)]
pub struct ElementLog {
    segments: Vec<Segment>,
    byte_count: usize,
    run_count: usize,
}

#[derive(Default)]
struct Segment {
    bytes: Buffer,
    /// The group's offset in the segment, and the size in bytes, of each run in `bytes`.
    runs: Vec<(u32, u32)>,
    /// Computed when a group is first read, and cleared whenever a run is appended.
    sorted: OnceLock<SortedSegment>,
}

/// The runs of the group with offset `i` are `bytes[bounds[i]..bounds[i + 1]]`.
struct SortedSegment {
    /// `None` if the segment's bytes are in the order of the groups already.
    bytes: Option<Vec<u8>>,
    bounds: Vec<usize>,
}

impl ElementLog {
    pub fn byte_count(&self) -> usize {
        self.byte_count
    }

    /// Includes the sorted copy.
    pub fn memory_size(&self) -> usize {
        2 * self.byte_count + self.run_count * size_of::<(u32, u32)>()
    }

    /// Retains the first segment's memory.
    pub fn clear(&mut self) {
        self.segments.truncate(1);
        for Segment { bytes, runs, sorted } in &mut self.segments {
            bytes.clear();
            runs.clear();
            sorted.take();
        }
        (self.byte_count, self.run_count) = (0, 0);
    }

    /// Adds the bytes that `write_run` appends to `group`, and returns them.
    #[inline(always)]
    pub fn append_run(&mut self, group: usize, write_run: impl FnOnce(&mut Buffer)) -> &[u8] {
        let (segment_index, group_offset) = (group / SEGMENT_GROUPS, (group % SEGMENT_GROUPS) as u32);
        if self.segments.len() <= segment_index {
            self.segments.resize_with(segment_index + 1, Segment::default);
        }
        let Segment { bytes, runs, sorted } = &mut self.segments[segment_index];
        sorted.take();
        let start = bytes.len();
        write_run(bytes);
        runs.push((group_offset, (bytes.len() - start) as u32));
        self.byte_count += bytes.len() - start;
        self.run_count += 1;
        &bytes[start..]
    }

    pub fn get_group_bytes(&self, group: usize) -> &[u8] {
        let Some(segment) = self.segments.get(group / SEGMENT_GROUPS) else { return &[] };
        let SortedSegment { bytes, bounds } = segment.sorted.get_or_init(|| segment.sort_by_group());
        match bounds.get(group % SEGMENT_GROUPS..) {
            Some(&[start, end, ..]) => &bytes.as_deref().unwrap_or(&segment.bytes)[start..end],
            _ => &[],
        }
    }
}

impl Segment {
    /// A counting sort.
    fn sort_by_group(&self) -> SortedSegment {
        let group_count = self.runs.iter().map(|&(group, _)| group as usize + 1).max().unwrap_or(0);
        let mut bounds = vec![0; group_count + 1];
        self.runs.iter().for_each(|&(group, len)| bounds[group as usize + 1] += len as usize);
        (0..group_count).for_each(|group| bounds[group + 1] += bounds[group]);
        if self.runs.is_sorted_by_key(|&(group, _)| group) {
            return SortedSegment { bytes: None, bounds };
        }
        let (mut bytes, mut ends, mut source) = (vec![0; self.bytes.len()], bounds.clone(), &self.bytes[..]);
        for &(group, len) in &self.runs {
            let (run, rest) = source.split_at(len as usize);
            ends[group as usize] += copy_unpadded(&mut bytes[ends[group as usize]..], run);
            source = rest;
        }
        SortedSegment { bytes: Some(bytes), bounds }
    }
}
