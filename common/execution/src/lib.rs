//! The physical operators. Each consumes a stream of rows, and either produces another stream or writes a table.

pub mod aggregate;
pub mod buffered;
mod columns;
pub mod describe;
pub mod functions;
pub mod join;
mod key_vectors;
pub mod profile;
pub mod script;
pub mod select;
pub mod shuffle;
pub mod sort;
pub mod spool;
mod value_counts;
pub mod window;
