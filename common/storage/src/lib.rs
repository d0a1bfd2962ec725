//! File systems, file formats, tables and commits.
//!
//! The modules are listed from the lowest layer up. Each imports only from those before it.

pub mod store;

pub mod codec;

pub mod format;

pub mod table;

pub mod input;

pub mod output;
