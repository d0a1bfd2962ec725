//! The threads on which the clients of remote file systems run. They start with the first request.

use std::sync::OnceLock;

use tokio::runtime::{Builder, Runtime};

use super::transfer_limits::get_resources;

pub(super) fn get_runtime() -> &'static Runtime {
    static RUNTIME: OnceLock<Runtime> = OnceLock::new();
    RUNTIME.get_or_init(|| {
        let runtime =
            Builder::new_multi_thread().worker_threads(get_resources().thread_count.min(16)).enable_all().build();
        runtime.expect("cannot start the threads for remote storage")
    })
}
