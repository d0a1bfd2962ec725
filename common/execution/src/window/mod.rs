//! Window functions, over rows that are sorted by their PARTITION BY and ORDER BY keys.
//!
//! A partition that is contained in one batch is computed by that batch's worker. A partition that spans batches is
//! spooled. The worker whose batch ends that partition computes it, reading the rows through a small page cache, so a
//! partition does not have to fit in memory.

mod bind;
mod frames;
mod operator;
mod pages;
mod sliding;

pub use bind::{WINDOW_FUNCTIONS, Windows, infer_window_type};
