//! Prefaults memory with huge or small pages, whichever is currently measured to be faster.
//!
//! Huge pages are normally several times faster. They are several times slower when the kernel must first compact
//! memory, or when a virtual machine has returned its free pages to the host.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use memmap2::MmapRaw;

use super::resources::MB;
use super::{lock, sys};

pub const HUGE_PAGE_BYTES: usize = 2 * MB;

/// While small pages are faster, a huge page is probed again after a number of ranges that starts at
/// `MIN_PROBE_INTERVAL` and doubles after each slow probe, up to `MAX_PROBE_INTERVAL`.
const MIN_PROBE_INTERVAL: u32 = 16;
const MAX_PROBE_INTERVAL: u32 = 128;

/// Recent times to prefault one range of `HUGE_PAGE_BYTES` with each page size, and the state of the huge page probe.
struct PrefaultCosts {
    small_page_cost: Duration,
    huge_page_cost: Duration,
    ranges_since_huge_page: u32,
    probe_interval: u32,
}

static COSTS: Mutex<PrefaultCosts> = Mutex::new(PrefaultCosts::INITIAL);

impl PrefaultCosts {
    const INITIAL: Self = Self {
        small_page_cost: Duration::from_micros(600),
        huge_page_cost: Duration::ZERO,
        ranges_since_huge_page: 0,
        probe_interval: MIN_PROBE_INTERVAL,
    };

    /// Whether `huge_page_cost` is below 1.5 times `small_page_cost`. The margin accounts for small pages also being
    /// slower to access and to free.
    fn is_huge_page_faster(&self, huge_page_cost: Duration) -> bool {
        huge_page_cost < self.small_page_cost * 3 / 2
    }

    fn choose_huge_page(&mut self) -> bool {
        let is_huge =
            self.is_huge_page_faster(self.huge_page_cost) || self.ranges_since_huge_page >= self.probe_interval;
        self.ranges_since_huge_page = if is_huge { 0 } else { self.ranges_since_huge_page + 1 };
        is_huge
    }

    fn record_cost(&mut self, is_huge: bool, cost: Duration) {
        if !is_huge {
            self.small_page_cost = (self.small_page_cost * 3 + cost) / 4;
        } else if self.is_huge_page_faster(cost) {
            self.huge_page_cost = cost;
            self.probe_interval = MIN_PROBE_INTERVAL;
        } else {
            // A single slow sample may only mean that the thread was descheduled.
            self.probe_interval = if self.is_huge_page_faster(self.huge_page_cost) {
                self.probe_interval
            } else {
                (self.probe_interval * 2).min(MAX_PROBE_INTERVAL)
            };
            self.huge_page_cost = (self.huge_page_cost * 3 + cost) / 4;
        }
    }
}

/// Prefaults ranges of one mapping, and tracks which page size the mapping is set to.
#[derive(Default)]
pub struct Prefaulter {
    uses_huge_pages: AtomicBool,
}

impl Prefaulter {
    pub fn prefault(&self, mapping: &MmapRaw, range: Range<usize>) {
        let is_huge = lock(&COSTS).choose_huge_page();
        if self.uses_huge_pages.swap(is_huge, Relaxed) != is_huge {
            sys::set_huge_pages(mapping, is_huge);
        }
        prefault_and_record_cost(mapping, range, is_huge);
    }
}

fn prefault_and_record_cost(mapping: &MmapRaw, range: Range<usize>, is_huge: bool) {
    let start = Instant::now();
    sys::prefault_range(mapping, range);
    lock(&COSTS).record_cost(is_huge, start.elapsed());
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::PrefaultCosts;

    /// Returns how many of `range_count` ranges use a huge page, if it costs `huge_micros` and small pages cost 600 µs.
    fn count_huge_pages(costs: &mut PrefaultCosts, range_count: usize, huge_micros: u64) -> usize {
        let simulate_prefault = |_: &usize| {
            let is_huge = costs.choose_huge_page();
            costs.record_cost(is_huge, Duration::from_micros(if is_huge { huge_micros } else { 600 }));
            is_huge
        };
        (0..range_count).filter(simulate_prefault).count()
    }

    #[test]
    fn huge_pages_are_disabled_while_slow_and_enabled_again_when_fast() {
        let mut costs = PrefaultCosts::INITIAL;
        assert_eq!(count_huge_pages(&mut costs, 100, 70), 100);
        assert!(count_huge_pages(&mut costs, 1000, 3000) < 15);
        assert!(count_huge_pages(&mut costs, 1000, 70) > 850);
    }
}
