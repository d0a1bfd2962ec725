//! The global allocator: the system's, with a request for huge pages once the heap is large.
//!
//! Hash tables and aggregate states are accessed at random. With small pages, most of those accesses miss the TLB, and
//! the page faults take a fifth of a query's time.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::pages::HUGE_PAGE_BYTES;
use super::resources::KB;
use super::sys;

/// Smaller allocations are not examined. They benefit when they share a page with a large one.
const MIN_LARGE_ALLOCATION_BYTES: usize = 64 * KB;
/// A range gets a huge page only if it is advised before its first use, so the advice extends past the allocation.
const ADVISED_PAGES_AHEAD: usize = 3;

static USES_HUGE_PAGES: AtomicBool = AtomicBool::new(false);
/// A direct-mapped cache of the indices of the huge pages in which an advised allocation has ended.
static ADVISED_PAGES: [AtomicUsize; 509] = [const { AtomicUsize::new(0) }; _];

/// Huge pages round up the memory in use by several megabytes for each thread, which a small budget cannot cover.
pub fn enable_huge_pages() {
    USES_HUGE_PAGES.store(true, Relaxed);
}

pub struct HugePageAllocator;

#[inline(always)]
fn advise_if_large(start: *mut u8, size: usize) -> *mut u8 {
    if size >= MIN_LARGE_ALLOCATION_BYTES && !start.is_null() && USES_HUGE_PAGES.load(Relaxed) {
        advise_allocation(start.addr(), size);
    }
    start
}

#[inline(never)]
fn advise_allocation(address: usize, size: usize) {
    // An allocation of this size is a mapping of its own, which has no advice even if an earlier one had its address.
    if size >= sys::MMAP_THRESHOLD_BYTES {
        return sys::request_huge_pages(address..address + size);
    }
    let last_page = (address + size) / HUGE_PAGE_BYTES;
    if ADVISED_PAGES[last_page % ADVISED_PAGES.len()].swap(last_page, Relaxed) != last_page {
        sys::request_huge_pages(address..(last_page + ADVISED_PAGES_AHEAD) * HUGE_PAGE_BYTES);
    }
}

#[expect(unsafe_code, reason = "GlobalAlloc is an unsafe trait")]
// SAFETY: every method returns the result of `System`, and the advice changes no memory.
unsafe impl GlobalAlloc for HugePageAllocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller upholds the contract of `GlobalAlloc::alloc`.
        advise_if_large(unsafe { System.alloc(layout) }, layout.size())
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller upholds the contract of `GlobalAlloc::alloc_zeroed`.
        advise_if_large(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    #[inline]
    unsafe fn realloc(&self, start: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller upholds the contract of `GlobalAlloc::realloc`.
        advise_if_large(unsafe { System.realloc(start, layout, new_size) }, new_size)
    }

    #[inline]
    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller upholds the contract of `GlobalAlloc::dealloc`.
        unsafe { System.dealloc(start, layout) }
    }
}
