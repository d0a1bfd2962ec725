//! Integration tests that run the built binaries. They form one test executable, so that it is linked only once.

mod adaptive_paths;
mod commit;
mod faults;
mod functions;
mod golden;
mod manual;
mod model;
mod partitioned_aggregation;
mod properties;
mod random_queries;
mod sandbox;
mod script_vectors;
mod sql;
mod terminal;
mod transcript;
mod vectors;
mod windows;
mod writers;
