//! Errors, threads, memory, values, rows and keys.
//!
//! The modules are listed from the lowest layer up. Each imports only from those before it.

pub mod error;

pub mod runtime;

pub mod syntax;

pub mod value;

pub mod row;

pub mod key;
