//! The hash table of a join's build side, filled and indexed on all threads.
//!
//! Records are stored in one arena in input order: a length-prefixed key, then a length-prefixed row. Slots are
//! partitioned by hash, so that one thread builds each partition within its CPU cache.
//!
//! ```text
//!  63            37     36     35                                        0
//! [ tag: hash bits   ] [list] [ 1 + a record's offset, or a list's start ]      0 is an empty slot
//! ```
//!
//! If several records have one key, its slot has the list flag set and refers to a list of their offsets.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hpipe_core::error::Result;
use hpipe_core::key::KeyHasher;
use hpipe_core::key::encoding::common_prefix_len;
use hpipe_core::row::{Batch, OperatorContext};
use hpipe_core::runtime::arena::{Arena, ArenaMemory, prefetch};
use hpipe_core::runtime::buffer::{MAX_VARINT_BYTES, copy_padded, encode_varint, read_varint};
use hpipe_core::runtime::parallel::{self, PerWorker};
use hpipe_core::runtime::resources::Resources;

const PARTITION_BITS: u32 = 8;
const PARTITION_COUNT: usize = 1 << PARTITION_BITS;
const TAG_SHIFT: u32 = 37;
const LIST_FLAG: u64 = 1 << 36;
const SLOTS_PER_ROW: usize = 2;
/// Slot offsets can address 64 GB. The limit is lower to allow for the batches in flight when it is reached.
pub const MAX_TABLE_BYTES: u64 = 48 << 30;

/// A slice that extends into readable padding, and the length without the padding.
pub type Padded<'a> = (&'a [u8], usize);

pub struct TableBuilder {
    hasher: KeyHasher,
    records: Arena,
    /// For each worker and partition, the slot values of the records added so far.
    entries: PerWorker<Vec<Vec<u64>>>,
    row_count: AtomicUsize,
    pub max_row_len: AtomicUsize,
}

impl TableBuilder {
    pub fn new(thread_count: usize) -> Result<Self> {
        let entries = PerWorker::new(thread_count, || vec![Vec::new(); PARTITION_COUNT]);
        Ok(Self {
            hasher: KeyHasher::default(),
            records: Arena::new(0)?,
            entries,
            row_count: 0.into(),
            max_row_len: 0.into(),
        })
    }

    /// The estimated size in bytes, including spare capacity in `entries` and the slots that `build` will allocate.
    pub fn memory_size(&self) -> usize {
        self.records.allocated_bytes() + self.row_count.load(Relaxed) * (2 + SLOTS_PER_ROW) * size_of::<u64>()
    }

    /// Adds the batch's rows under the batch's keys. A row with an empty key is stored but not indexed, so it never
    /// matches.
    pub fn add_batch(
        &self,
        Batch { block, keys, scratch_rows: records, .. }: &mut Batch,
        context: &mut OperatorContext<()>,
    ) -> Result<()> {
        records.clear();
        let mut max_row_len = 0;
        let max_bytes = keys.data.len() + block.rows.data.len() + block.len() * 2 * MAX_VARINT_BYTES;
        records.fill(
            max_bytes,
            keys.iter_padded().zip(block.rows.iter_padded()),
            |((key, key_len), (row, row_len)), buffer| {
                max_row_len = max_row_len.max(row_len);
                let mut len = encode_varint(key_len as u64, buffer);
                len += copy_padded(&mut buffer[len..], key, key_len);
                len += encode_varint(row_len as u64, &mut buffer[len..]);
                Some(len + copy_padded(&mut buffer[len..], row, row_len))
            },
        );
        self.row_count.fetch_add(records.len(), Relaxed);
        self.max_row_len.fetch_max(max_row_len, Relaxed);
        let allocation = context.in_order(|()| Ok(self.records.allocate(records.data.len())))?;
        let mut entries = self.entries.lock_for(context.task);
        for (key, &start) in keys.iter_padded().zip(&records.bounds[..records.len()]).filter(|(key, _)| key.1 > 0) {
            let hash = self.hasher.hash(key);
            entries[get_partition(hash)]
                .push(get_tag(hash) << TAG_SHIFT | (allocation.offset() + start as usize + 1) as u64);
        }
        allocation.fill(|buffer| buffer.copy_from_slice(&records.data))
    }

    pub fn into_records(self) -> BuildRecords {
        BuildRecords { len: self.records.allocated_bytes(), bytes: self.records.into_memory() }
    }

    pub fn build(self, resources: &Resources) -> Result<JoinTable> {
        /// Indexing this many rows takes less time than starting another thread.
        const ROWS_PER_THREAD: usize = 4096;
        let Self { hasher, records, entries, row_count, .. } = self;
        let records = BuildRecords { len: records.allocated_bytes(), bytes: records.into_memory() };
        let row_count = row_count.into_inner();
        let slots = Arena::new((row_count * SLOTS_PER_ROW + PARTITION_COUNT) * size_of::<u64>())?;
        let mut entries_by_partition = vec![Vec::new(); PARTITION_COUNT];
        for mut worker_entries in entries.lock_all() {
            entries_by_partition
                .iter_mut()
                .zip(worker_entries.drain(..))
                .for_each(|(partition_entries, entries)| partition_entries.push(entries));
        }
        let thread_count = resources.thread_count.min(1 + row_count / ROWS_PER_THREAD);
        let partitions = parallel::map(thread_count, entries_by_partition, |entries| {
            let slot_count = entries.iter().map(Vec::len).sum::<usize>() * SLOTS_PER_ROW + 1;
            let allocation = slots.allocate(slot_count * size_of::<u64>());
            let mut partition =
                Partition { first_slot: allocation.offset() / size_of::<u64>(), slot_count, offset_lists: Vec::new() };
            allocation.fill(|buffer| {
                partition.offset_lists = insert_entries(&entries, bytemuck::cast_slice_mut(buffer), &records)
            })?;
            Ok(partition)
        })?;
        Ok(JoinTable { hasher, records, slots: slots.into_memory(), partitions })
    }
}

#[inline(always)]
fn get_partition(hash: u64) -> usize {
    hash as usize % PARTITION_COUNT
}

#[inline(always)]
fn get_tag(hash: u64) -> u64 {
    hash >> TAG_SHIFT
}

/// Returns the index at which linear probing for `tag` starts.
#[inline(always)]
fn get_home_slot(tag: u64, slot_count: usize) -> usize {
    ((tag * slot_count as u64) >> (u64::BITS - TAG_SHIFT)) as usize
}

#[inline(always)]
fn get_offset(slot: u64) -> usize {
    (slot % LIST_FLAG) as usize - 1
}

/// Inserts `entries` into `slots`. Returns the concatenated lists of the keys that have several records. Each list is
/// its length, followed by the record offsets in ascending order.
fn insert_entries(entries: &[Vec<u64>], slots: &mut [u64], records: &BuildRecords) -> Vec<usize> {
    let get_key = |slot| {
        let (key, len) = records.get_record(get_offset(slot)).0;
        &key[..len]
    };
    let mut duplicates = Vec::new();
    for &entry in entries.iter().flatten() {
        let mut slot_index = get_home_slot(entry >> TAG_SHIFT, slots.len());
        while slots[slot_index] != 0
            && (slots[slot_index] >> TAG_SHIFT != entry >> TAG_SHIFT || get_key(slots[slot_index]) != get_key(entry))
        {
            slot_index = if slot_index + 1 == slots.len() { 0 } else { slot_index + 1 };
        }
        if slots[slot_index] == 0 {
            slots[slot_index] = entry;
        } else {
            duplicates.push((slot_index, get_offset(entry)));
        }
    }
    duplicates.sort_unstable();
    let mut offset_lists = Vec::new();
    for same_key in duplicates.chunk_by(|a, b| a.0 == b.0) {
        let slot = &mut slots[same_key[0].0];
        let start = offset_lists.len();
        offset_lists.extend(
            [same_key.len() + 1, get_offset(*slot)].into_iter().chain(same_key.iter().map(|&(_, offset)| offset)),
        );
        offset_lists[start + 1..].sort();
        *slot = *slot >> TAG_SHIFT << TAG_SHIFT | LIST_FLAG | (start + 1) as u64;
    }
    offset_lists
}

pub struct BuildRecords {
    bytes: ArenaMemory,
    /// The total size of the records in bytes, which is also the offset after the last record.
    pub len: usize,
}

impl BuildRecords {
    #[inline(always)]
    fn has_key(&self, offset: usize, (key, len): Padded) -> bool {
        let mut stored_key = &self.bytes[offset..];
        read_varint(&mut stored_key) == len as u64 && common_prefix_len(stored_key, key, len) == len
    }

    /// Returns the key and row of the record at `offset`, and the offset of the next record.
    #[inline(always)]
    pub fn get_record(&self, offset: usize) -> (Padded<'_>, Padded<'_>, usize) {
        let mut key = &self.bytes[offset..];
        let key_len = read_varint(&mut key) as usize;
        let mut row = &key[key_len..];
        let row_len = read_varint(&mut row) as usize;
        ((key, key_len), (row, row_len), self.bytes.len() - row.len() + row_len)
    }
}

struct Partition {
    first_slot: usize,
    slot_count: usize,
    /// The record offsets of the duplicate keys, in the format that `insert_entries` returns.
    offset_lists: Vec<usize>,
}

pub struct JoinTable {
    pub hasher: KeyHasher,
    pub records: BuildRecords,
    slots: ArenaMemory,
    partitions: Vec<Partition>,
}

impl JoinTable {
    /// Returns the record offset in `slot`, or `None` if the slot is empty or refers to a list of records.
    #[inline(always)]
    pub fn get_single_offset(slot: u64) -> Option<usize> {
        (slot != 0 && slot & LIST_FLAG == 0).then(|| get_offset(slot))
    }

    pub fn has_duplicate_keys(&self) -> bool {
        self.partitions.iter().any(|partition| !partition.offset_lists.is_empty())
    }

    /// Iterates over the slots in the probe sequence of `hash` whose tag matches.
    #[inline(always)]
    fn iter_candidate_slots(&self, hash: u64) -> impl Iterator<Item = u64> {
        let Partition { first_slot, slot_count, .. } = self.partitions[get_partition(hash)];
        let slots: &[u64] = bytemuck::cast_slice(&self.slots);
        let mut slot_index = get_home_slot(get_tag(hash), slot_count);
        let occupied_slots = std::iter::from_fn(move || {
            let slot = slots[first_slot + slot_index];
            slot_index = if slot_index + 1 == slot_count { 0 } else { slot_index + 1 };
            (slot != 0).then_some(slot)
        });
        occupied_slots.filter(move |slot| slot >> TAG_SHIFT == get_tag(hash))
    }

    /// Replaces `slots` with the first slot whose tag matches each of `hashes`, or 0, and prefetches its record.
    /// Looking up a batch of keys in stages lets their cache misses overlap.
    pub fn look_up(&self, hashes: &[u64], slots: &mut Vec<u64>) {
        for &hash in hashes {
            let Partition { first_slot, slot_count, .. } = self.partitions[get_partition(hash)];
            prefetch(&self.slots, (first_slot + get_home_slot(get_tag(hash), slot_count)) * size_of::<u64>());
        }
        slots.clear();
        slots.extend(hashes.iter().map(|&hash| {
            let slot = self.iter_candidate_slots(hash).next().unwrap_or(0);
            if slot & LIST_FLAG != 0 {
                prefetch(&self.partitions[get_partition(hash)].offset_lists, get_offset(slot));
            } else if slot != 0 {
                prefetch(&self.records.bytes, get_offset(slot));
                prefetch(&self.records.bytes, get_offset(slot) + 40);
            }
            slot
        }));
    }

    /// Returns the offsets of the records with `key`, in input order. `candidate_slot` comes from `look_up`. If exactly
    /// one record matches, the result borrows `single_offset` as its storage.
    #[inline(always)]
    pub fn find_matches<'a>(
        &'a self,
        candidate_slot: u64,
        hash: u64,
        key: Padded,
        single_offset: &'a mut usize,
    ) -> &'a [usize] {
        let get_list = |slot: u64| {
            let list = &self.partitions[get_partition(hash)].offset_lists[get_offset(slot)..];
            &list[1..=list[0]]
        };
        let get_first_offset = |slot: u64| if slot & LIST_FLAG == 0 { get_offset(slot) } else { get_list(slot)[0] };
        let slot = match candidate_slot {
            0 => None,
            _ if self.records.has_key(get_first_offset(candidate_slot), key) => Some(candidate_slot),
            _ => self.iter_candidate_slots(hash).find(|&slot| self.records.has_key(get_first_offset(slot), key)),
        };
        match slot {
            Some(slot) if slot & LIST_FLAG == 0 => {
                *single_offset = get_offset(slot);
                std::slice::from_ref(single_offset)
            }
            slot => slot.map_or(&[], get_list),
        }
    }
}
