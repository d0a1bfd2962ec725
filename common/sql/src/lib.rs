//! The HiveQL front end: each query becomes a `Plan`, and each write is committed by a `Transaction`.
//!
//! ```text
//! script ── grammar ──▶ Command ── resolve ──▶ LogicalPlan ── optimize, lower ──▶ Plan
//! ```

mod catalog;
mod ddl;
mod grammar;
mod hive_classes;
mod location;
mod properties;
mod resolve;
mod run;
mod script;
mod settings;
mod shell;
mod storage_format;
mod user_functions;
mod warehouse;

pub use grammar::parse_command;
pub use run::{Script, Session, SessionOptions};
pub use settings::Settings;
pub use shell::run_shell;
