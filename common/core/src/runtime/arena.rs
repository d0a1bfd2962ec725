//! A growable anonymous memory mapping that several threads fill concurrently.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{PoisonError, RwLock};

use memmap2::{MmapMut, MmapRaw};

use super::buffer::PADDING_BYTES;
use super::pages::{HUGE_PAGE_BYTES, Prefaulter};
use super::resources::KB;
use super::sys;
use crate::error::{Result, ResultExt};

/// The initial mapping is not prefaulted, so that a small job touches only the pages that it needs.
const INITIAL_BYTES: usize = 256 * KB;
const OUT_OF_MEMORY_MESSAGE: &str = "cannot allocate memory (a smaller -S spills to disk sooner)";

pub struct Arena {
    /// Threads hold the read lock while they write to their allocations. The write lock is held to remap.
    memory: RwLock<MmapRaw>,
    allocated_bytes: AtomicUsize,
    /// Length of the prefix that has been prefaulted, or is being prefaulted.
    prefaulted_bytes: AtomicUsize,
    /// Length of the already resident prefix that was reused from an earlier arena.
    recycled_bytes: usize,
    prefaulter: Prefaulter,
    min_growth_bytes: usize,
}

/// The memory of a finished arena. At least `PADDING_BYTES` bytes follow the allocated range.
pub struct ArenaMemory(MmapRaw);

impl std::ops::Deref for ArenaMemory {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is anonymous and exclusively owned, and no `Allocation` outlives its arena.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.0.len()) }
    }
}

impl std::ops::DerefMut for ArenaMemory {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is anonymous and exclusively owned, and `self` is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_mut_ptr(), self.0.len()) }
    }
}

/// Exclusive write access to a byte range of an arena.
pub struct Allocation<'a> {
    arena: &'a Arena,
    offset: usize,
    len: usize,
}

impl Arena {
    /// The mapping grows by at least `min_growth_bytes` at a time. Growing blocks every thread, so a caller with many
    /// arenas should pass a large value.
    pub fn new(min_growth_bytes: usize) -> Result<Self> {
        Ok(Self::from_mapping(
            MmapMut::map_anon(INITIAL_BYTES).context(OUT_OF_MEMORY_MESSAGE)?.into(),
            min_growth_bytes,
        ))
    }

    /// Reuses the memory of an arena that held `used_bytes`, which avoids faulting in and zeroing its pages again.
    pub fn from_recycled(ArenaMemory(mut mapping): ArenaMemory, used_bytes: usize) -> Result<Self> {
        let recycled_bytes = (used_bytes + PADDING_BYTES).next_multiple_of(HUGE_PAGE_BYTES).min(mapping.len());
        sys::resize_mapping(&mut mapping, recycled_bytes).context(OUT_OF_MEMORY_MESSAGE)?;
        sys::set_huge_pages(&mapping, false);
        Ok(Self {
            recycled_bytes,
            prefaulted_bytes: AtomicUsize::new(recycled_bytes / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES),
            ..Self::from_mapping(mapping, 0)
        })
    }

    fn from_mapping(mapping: MmapRaw, min_growth_bytes: usize) -> Self {
        Self {
            memory: RwLock::new(mapping),
            allocated_bytes: AtomicUsize::new(0),
            prefaulted_bytes: AtomicUsize::new(0),
            recycled_bytes: 0,
            prefaulter: Prefaulter::default(),
            min_growth_bytes,
        }
    }

    /// Bytes of reused memory that have not been allocated yet.
    pub fn unused_recycled_bytes(&self) -> usize {
        self.recycled_bytes.saturating_sub(self.allocated_bytes())
    }

    pub fn allocated_bytes(&self) -> usize {
        self.allocated_bytes.load(SeqCst)
    }

    pub fn allocate(&self, len: usize) -> Allocation<'_> {
        Allocation { arena: self, offset: self.allocated_bytes.fetch_add(len, SeqCst), len }
    }

    pub fn into_memory(self) -> ArenaMemory {
        ArenaMemory(self.memory.into_inner().unwrap_or_else(PoisonError::into_inner))
    }

    fn prefault_up_to(&self, required_len: usize, mapping: &MmapRaw) {
        let next_boundary = |prefaulted_bytes| {
            (prefaulted_bytes < required_len && mapping.len() > INITIAL_BYTES)
                .then_some(prefaulted_bytes + HUGE_PAGE_BYTES)
        };
        while let Ok(start) = self.prefaulted_bytes.try_update(SeqCst, SeqCst, next_boundary) {
            self.prefaulter.prefault(mapping, start..start + HUGE_PAGE_BYTES);
        }
    }

    fn grow_to(&self, required_len: usize) -> Result<()> {
        let mut memory = self.memory.write().unwrap_or_else(PoisonError::into_inner);
        if memory.len() < required_len {
            if memory.len() == INITIAL_BYTES {
                sys::trim_heap();
            }
            let new_len = required_len
                .max(memory.len() + self.min_growth_bytes.max(memory.len() / 2))
                .next_multiple_of(HUGE_PAGE_BYTES);
            sys::resize_mapping(&mut memory, new_len).context(OUT_OF_MEMORY_MESSAGE)?;
        }
        Ok(())
    }
}

impl Allocation<'_> {
    pub fn offset(&self) -> usize {
        self.offset
    }

    pub fn fill(self, write: impl FnOnce(&mut [u8])) -> Result<()> {
        let required_len = self.offset + self.len + PADDING_BYTES;
        loop {
            let memory = self.arena.memory.read().unwrap_or_else(PoisonError::into_inner);
            if required_len <= memory.len() {
                // Prefault ahead of the allocation, so that other threads do not stall on a slow page fault.
                let lookahead_bytes = (self.len * 32).min(self.offset / 4).min(HUGE_PAGE_BYTES);
                self.arena.prefault_up_to((required_len + lookahead_bytes).min(memory.len()), &memory);
                // SAFETY: the range lies inside the mapping, which cannot move while the read lock is held, and no
                // other allocation overlaps it.
                write(unsafe { std::slice::from_raw_parts_mut(memory.as_mut_ptr().add(self.offset), self.len) });
                return Ok(());
            }
            drop(memory);
            self.arena.grow_to(required_len)?;
        }
    }
}

/// Prefetches `items[index]` into the CPU cache. An out-of-bounds `index` is harmless.
#[inline(always)]
pub fn prefetch<T>(items: &[T], index: usize) {
    let address = items.as_ptr().wrapping_add(index);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint that cannot fault, whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch is a hint that cannot fault, whatever the address.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    let _ = address;
}
