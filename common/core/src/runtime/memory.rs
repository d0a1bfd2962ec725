//! The memory pool, from which operators, decoders and buffers reserve.
//!
//! A fixed reservation is for a consumer that cannot spill, such as a decoder's window. A spillable reservation is for
//! an operator that can spill. The operator queries its capacity, reports its usage, and makes the reservation fixed
//! when it has stopped growing. Memory that one spillable reservation leaves unused is available to the others.

use std::sync::{Arc, Mutex};

use super::lock;
use super::metrics::{CurrentOperator, get_current_operator};

/// The maximum number of shares into which available memory is divided. No more than this many operators of one
/// pipeline grow concurrently, however many are registered.
const MAX_CONCURRENT_CONSUMERS: usize = 4;
/// A spillable reservation's capacity is at least `limit_bytes / MIN_CAPACITY_DIVISOR`, so that its operator can make
/// progress.
const MIN_CAPACITY_DIVISOR: usize = 16;

#[derive(Clone)]
pub struct MemoryPool(Arc<Mutex<PoolState>>);

struct PoolState {
    limit_bytes: usize,
    /// Total of the fixed reservations, including those that were spillable before.
    fixed_bytes: usize,
    /// Total of the spillable reservations, which may still grow.
    spillable_bytes: usize,
    spillable_count: usize,
}

/// Bytes reserved from a `MemoryPool`. They are released when the reservation is dropped.
pub struct Reservation {
    pool: MemoryPool,
    /// Updated only while the pool is locked.
    reserved_bytes: Mutex<usize>,
    is_fixed: bool,
    owner: CurrentOperator,
}

impl MemoryPool {
    pub fn new(limit_bytes: usize) -> Self {
        Self(Arc::new(Mutex::new(PoolState { limit_bytes, fixed_bytes: 0, spillable_bytes: 0, spillable_count: 0 })))
    }

    /// Registers an empty spillable reservation. Even if unused, it sets capacity aside for a downstream operator.
    pub fn reserve_spillable(&self) -> Reservation {
        lock(&self.0).spillable_count += 1;
        Reservation {
            pool: self.clone(),
            reserved_bytes: Mutex::new(0),
            is_fixed: false,
            owner: get_current_operator(),
        }
    }

    /// Makes a fixed reservation of `bytes`. It always succeeds, and reduces the capacity of spillable reservations.
    pub fn reserve(&self, bytes: usize) -> Reservation {
        self.reserve_spillable().into_fixed(bytes)
    }

    pub fn fixed_bytes(&self) -> usize {
        lock(&self.0).fixed_bytes
    }
}

impl PoolState {
    fn compute_capacity(&self, reserved_bytes: usize) -> usize {
        let available_bytes = self.limit_bytes.saturating_sub(self.fixed_bytes);
        let fair_share = available_bytes / self.spillable_count.clamp(1, MAX_CONCURRENT_CONSUMERS);
        fair_share
            .min(available_bytes.saturating_sub(self.spillable_bytes - reserved_bytes))
            .max(self.limit_bytes / MIN_CAPACITY_DIVISOR)
            .max(1)
    }
}

impl Reservation {
    /// Number of bytes that this spillable reservation may currently hold.
    pub fn capacity(&self) -> usize {
        debug_assert!(!self.is_fixed);
        lock(&self.pool.0).compute_capacity(*lock(&self.reserved_bytes))
    }

    pub fn reserved_bytes(&self) -> usize {
        *lock(&self.reserved_bytes)
    }

    /// Sets the reservation's size to `bytes`, and returns whether that is below its capacity.
    pub fn resize(&self, bytes: usize) -> bool {
        self.update_size(|_, _| bytes) < self.capacity()
    }

    /// Grows the reservation by `bytes` and returns true, unless that would exceed its capacity.
    pub fn try_grow(&self, bytes: usize) -> bool {
        let mut is_within_capacity = false;
        self.update_size(|reserved_bytes, capacity| {
            is_within_capacity = reserved_bytes + bytes <= capacity;
            if is_within_capacity { reserved_bytes + bytes } else { reserved_bytes }
        });
        is_within_capacity
    }

    pub fn adjust_size(&self, released_bytes: usize, acquired_bytes: usize) {
        self.update_size(|reserved_bytes, _| reserved_bytes - released_bytes + acquired_bytes);
    }

    fn update_size(&self, compute_size: impl FnOnce(usize, usize) -> usize) -> usize {
        debug_assert!(!self.is_fixed);
        let mut state = lock(&self.pool.0);
        let mut reserved_bytes = lock(&self.reserved_bytes);
        let bytes = compute_size(*reserved_bytes, state.compute_capacity(*reserved_bytes));
        self.record_change(*reserved_bytes, bytes);
        state.spillable_bytes = state.spillable_bytes - std::mem::replace(&mut *reserved_bytes, bytes) + bytes;
        bytes
    }

    fn record_change(&self, old_bytes: usize, new_bytes: usize) {
        if let Some(owner) = &self.owner {
            owner.record_reservation(old_bytes, new_bytes);
        }
    }

    /// Converts this spillable reservation into a fixed one of `bytes`.
    #[must_use]
    pub fn into_fixed(self, bytes: usize) -> Self {
        lock(&self.pool.0).fixed_bytes += bytes;
        let fixed = Self {
            pool: self.pool.clone(),
            reserved_bytes: Mutex::new(bytes),
            is_fixed: true,
            owner: self.owner.clone(),
        };
        drop(self);
        fixed.record_change(0, bytes);
        fixed
    }

    /// Converts this reservation into a fixed one of its whole capacity, for a consumer that plans its memory in
    /// advance.
    #[must_use]
    pub fn into_fixed_at_capacity(self) -> Self {
        let capacity = self.capacity();
        self.into_fixed(capacity)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut state = lock(&self.pool.0);
        let reserved_bytes = self.reserved_bytes();
        self.record_change(reserved_bytes, 0);
        if self.is_fixed {
            state.fixed_bytes -= reserved_bytes;
        } else {
            state.spillable_bytes -= reserved_bytes;
            state.spillable_count -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::MemoryPool;
    use crate::runtime::parallel;

    #[test]
    fn spillable_reservations_split_available_memory_and_release_unused_capacity() {
        let pool = MemoryPool::new(1000);
        let (decoder, first, second) = (pool.reserve(200), pool.reserve_spillable(), pool.reserve_spillable());
        assert_eq!([first.capacity(), second.capacity()], [400, 400]);
        let first = first.into_fixed(100);
        assert_eq!(second.capacity(), 700);
        drop((decoder, first));
        assert_eq!(second.capacity(), 1000);
    }

    #[test]
    fn concurrent_growth_never_exceeds_capacity() {
        let reservation = MemoryPool::new(1000).reserve_spillable();
        let granted = parallel::map(8, vec![7; 500], |bytes| Ok(reservation.try_grow(bytes))).unwrap();
        assert_eq!(
            (granted.iter().filter(|&&is_granted| is_granted).count(), reservation.reserved_bytes()),
            (142, 994)
        );
    }
}
