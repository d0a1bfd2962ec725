//! The index of a build side, which maps a key code to the chain of rows that have it.
//!
//! A `Link` is a row index plus 1, so that zeroed memory is an empty index. Each chain is in ascending order of rows.

use std::hash::BuildHasher;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::fast::RandomState;
use hpipe_core::error::Result;
use hpipe_core::runtime::arena::prefetch;
use hpipe_core::runtime::metrics::record_code_path;
use hpipe_core::runtime::parallel;
use hpipe_core::runtime::tuning::get_tuning;
use hpipe_core::value::find_true_indices;

use super::key_codes::NO_MATCH_CODE;

pub type Link = u32;
pub const END_OF_CHAIN: Link = 0;

/// Two slots, a link, and the row's code while the index is built.
pub const MAX_INDEX_BYTES_PER_ROW: usize = SLOTS_PER_ROW * size_of::<Slot>() + size_of::<Link>() + size_of::<u64>();
const SLOTS_PER_ROW: usize = 2;
/// A direct index may have this many entries for each row, since it is then no larger than a hash table.
const DIRECT_ENTRIES_PER_ROW: usize = SLOTS_PER_ROW * size_of::<Slot>() / size_of::<Link>();
/// Every thread that builds a partition reads all codes, so more partitions would gain little.
const MAX_PARTITIONS: usize = 8;

#[derive(Clone, Copy)]
struct Slot {
    code: u64,
    first_link: Link,
}

pub struct JoinIndex {
    heads: Heads,
    /// For each row, the link to the next row with the same code. Empty if all codes are distinct.
    next_links: Vec<Link>,
}

enum Heads {
    /// Indexed by code. The last entry is `END_OF_CHAIN`, and stands for every code out of range.
    Direct(Vec<Link>),
    /// Open addressing with linear probing, in partitions that are built in parallel.
    Hashed { hasher: RandomState, partitions: Vec<Vec<Slot>> },
}

/// Maps `hash` to an index below `len`.
#[inline(always)]
fn reduce_hash(hash: u32, len: usize) -> usize {
    ((u64::from(hash) * len as u64) >> 32) as usize
}

/// Returns the index of the slot that has `code`, or of the empty slot where it belongs.
#[inline(always)]
fn find_slot(slots: &[Slot], hash: u64, code: u64) -> usize {
    let mut index = reduce_hash(hash as u32, slots.len());
    while slots[index].code != code && slots[index].first_link != END_OF_CHAIN {
        index = if index + 1 == slots.len() { 0 } else { index + 1 };
    }
    index
}

impl JoinIndex {
    /// `code_count` is an upper bound on the codes, if there is one. Up to `spare_bytes` may be used beyond
    /// `MAX_INDEX_BYTES_PER_ROW` for each row.
    pub fn build(codes: &[u64], code_count: Option<u64>, spare_bytes: usize, thread_count: usize) -> Result<Self> {
        let next_links = Vec::from_iter(codes.iter().map(|_| AtomicU32::new(END_OF_CHAIN)));
        let max_direct_entries = codes.len() * DIRECT_ENTRIES_PER_ROW + spare_bytes / size_of::<Link>();
        let count = thread_count.min(MAX_PARTITIONS).min(1 + codes.len() / get_tuning().join_rows_per_thread);
        let heads = match code_count {
            Some(code_count) if code_count < max_direct_entries as u64 && get_tuning().uses_direct_index => {
                record_code_path("a direct index");
                let mut heads = vec![END_OF_CHAIN; code_count as usize + 1];
                let partition_len = heads.len().div_ceil(count);
                let partitions = (0..).step_by(partition_len).zip(heads.chunks_mut(partition_len)).collect();
                parallel::for_each(count, partitions, |_, (first_code, heads)| {
                    build_direct_partition(codes, first_code, heads, &next_links);
                    Ok(())
                })?;
                Heads::Direct(heads)
            }
            _ => {
                let hasher = RandomState::default();
                record_code_path(if count > 1 { "a partitioned hash table" } else { "a hash table" });
                let partitions = parallel::map(count, (0..count).collect(), |partition| {
                    Ok(build_partition(codes, &hasher, (partition, count), &next_links))
                })?;
                Heads::Hashed { hasher, partitions }
            }
        };
        let next_links: Vec<Link> = next_links.into_iter().map(AtomicU32::into_inner).collect();
        let has_duplicates = next_links.iter().any(|&link| link != END_OF_CHAIN);
        Ok(Self { heads, next_links: if has_duplicates { next_links } else { Vec::new() } })
    }

    pub fn has_duplicates(&self) -> bool {
        !self.next_links.is_empty()
    }

    #[inline(always)]
    pub fn get_next_link(&self, row: u32) -> Link {
        self.next_links.get(row as usize).copied().unwrap_or(END_OF_CHAIN)
    }

    /// Appends the first link of each code's chain to `links`.
    pub fn look_up(&self, codes: &[u64], links: &mut Vec<Link>) {
        match &self.heads {
            Heads::Direct(heads) => {
                let last_index = heads.len() as u64 - 1;
                links.extend(codes.iter().map(|&code| heads[code.min(last_index) as usize]));
            }
            Heads::Hashed { hasher, partitions } => {
                let get_slots = |hash: u64| &partitions[reduce_hash((hash >> 32) as u32, partitions.len())][..];
                let hashes = Vec::from_iter(codes.iter().map(|&code| hasher.hash_one(code)));
                // This pass reads only each code's first slot, and has no branch that depends on it, so its cache misses overlap.
                let start = links.len();
                let mut is_collision = vec![false; codes.len()];
                links.extend(codes.iter().zip(&hashes).zip(&mut is_collision).map(|((&code, &hash), is_collision)| {
                    let slots = get_slots(hash);
                    let slot = slots[reduce_hash(hash as u32, slots.len())];
                    *is_collision = (slot.code != code) & (slot.first_link != END_OF_CHAIN);
                    slot.first_link
                }));
                for index in find_true_indices(&is_collision).into_iter().map(|index| index as usize) {
                    let slots = get_slots(hashes[index]);
                    links[start + index] = slots[find_slot(slots, hashes[index], codes[index])].first_link;
                }
            }
        }
    }
}

/// Calls `insert` with each row whose code `is_member`, from the last row to the first. `prefetch_code` is called some
/// rows earlier.
#[inline(always)]
fn insert_members<T>(
    codes: &[u64],
    table: &mut [T],
    is_member: impl Fn(u64) -> bool,
    prefetch_code: impl Fn(&[T], u64),
    insert: impl Fn(&mut [T], usize, u64),
) {
    /// Rows are selected and prefetched in groups of this size.
    const GROUP_ROWS: usize = 64;
    for (group_index, group) in codes.chunks(GROUP_ROWS).enumerate().rev() {
        let mut offsets = [0; GROUP_ROWS + 1];
        let mut selected_count = 0;
        for (offset, &code) in group.iter().enumerate() {
            offsets[selected_count] = offset;
            selected_count += usize::from(is_member(code));
        }
        for &offset in &offsets[..selected_count] {
            prefetch_code(table, group[offset]);
        }
        for &offset in offsets[..selected_count].iter().rev() {
            insert(table, group_index * GROUP_ROWS + offset, group[offset]);
        }
    }
}

/// Makes `row` the first of the chain at `head`.
#[inline(always)]
fn push_link(head: &mut Link, row: usize, next_links: &[AtomicU32]) {
    // The threads' rows are interleaved, so a needless store would move cache lines between them.
    if *head != END_OF_CHAIN {
        next_links[row].store(*head, Relaxed);
    }
    *head = row as Link + 1;
}

/// Indexes the rows whose codes are among the `heads.len()` from `first_code`, and sets their `next_links`.
fn build_direct_partition(codes: &[u64], first_code: u64, heads: &mut [Link], next_links: &[AtomicU32]) {
    let len = heads.len() as u64;
    insert_members(
        codes,
        heads,
        |code| code.wrapping_sub(first_code) < len,
        |heads, code| prefetch(heads, (code - first_code) as usize),
        |heads, row, code| push_link(&mut heads[(code - first_code) as usize], row, next_links),
    );
}

/// Indexes the rows whose hash selects `partition`, and sets their `next_links`.
fn build_partition(
    codes: &[u64],
    hasher: &RandomState,
    (partition, partition_count): (usize, usize),
    next_links: &[AtomicU32],
) -> Vec<Slot> {
    let is_member = |code: u64| {
        (code != NO_MATCH_CODE) & (reduce_hash((hasher.hash_one(code) >> 32) as u32, partition_count) == partition)
    };
    let member_count = codes.iter().filter(|&&code| is_member(code)).count();
    let mut slots = Vec::new();
    // Write the zeros explicitly: lazily zeroed pages that are read before they are written would fault twice.
    slots.resize(member_count * SLOTS_PER_ROW + 1, std::hint::black_box(Slot { code: 0, first_link: END_OF_CHAIN }));
    insert_members(
        codes,
        &mut slots,
        is_member,
        |slots, code| prefetch(slots, reduce_hash(hasher.hash_one(code) as u32, slots.len())),
        |slots, row, code| {
            let slot = &mut slots[find_slot(slots, hasher.hash_one(code), code)];
            slot.code = code;
            push_link(&mut slot.first_link, row, next_links);
        },
    );
    slots
}

#[cfg(test)]
mod tests {
    use super::{END_OF_CHAIN, Heads, JoinIndex, NO_MATCH_CODE, get_tuning};

    #[test]
    fn direct_and_partitioned_indexes_list_each_codes_rows_in_order() {
        const CODE_COUNT: u64 = 5000;
        let mut random = fastrand::Rng::with_seed(2);
        let generate_code = |_| if random.u8(..10) == 0 { NO_MATCH_CODE } else { random.u64(..CODE_COUNT) };
        let codes: Vec<u64> = (0..3 * get_tuning().join_rows_per_thread).map(generate_code).collect();
        let mut expected = vec![Vec::new(); CODE_COUNT as usize + 1];
        for (row, &code) in codes.iter().enumerate().filter(|(_, code)| **code != NO_MATCH_CODE) {
            expected[code as usize].push(row as u32);
        }
        for (code_count, expected_partition_count) in [(Some(CODE_COUNT), 0), (None, 3)] {
            let index = JoinIndex::build(&codes, code_count, 0, 3).unwrap();
            let partition_count =
                if let Heads::Hashed { partitions, .. } = &index.heads { partitions.len() } else { 0 };
            assert_eq!(partition_count, expected_partition_count);
            let mut links = Vec::new();
            index.look_up(&Vec::from_iter((0..CODE_COUNT).chain([NO_MATCH_CODE])), &mut links);
            let list_rows = |&head: &u32| {
                let to_row = |link: u32| (link != END_OF_CHAIN).then(|| link - 1);
                Vec::from_iter(std::iter::successors(to_row(head), |&row| to_row(index.get_next_link(row))))
            };
            assert_eq!(Vec::from_iter(links.iter().map(list_rows)), expected);
        }
    }
}
