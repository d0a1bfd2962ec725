//! Relays a script's stderr. Hadoop streaming's `reporter:` lines are parsed. All other lines are forwarded to this
//! process's stderr as complete lines.

use std::io::{BufRead, BufReader, Read};

use bstr::ByteSlice;
use hpipe_core::runtime::clock::Clock;
use hpipe_core::runtime::lock;
use hpipe_core::runtime::resources::{KB, MB};
use hpipe_core::runtime::stats::{STATS, ScriptCounters, write_stderr};

/// Reads `stderr` to its end, and returns the counters that the script reported.
pub fn relay_stderr(stderr: impl Read, clock: &Clock) -> ScriptCounters {
    let mut stderr = BufReader::with_capacity(64 * KB, stderr);
    let mut counters = ScriptCounters::new();
    let mut pending_output = Vec::new();
    loop {
        let line_start = pending_output.len();
        // A line longer than 1 MB is forwarded in 1 MB chunks, to bound the buffer.
        let bytes_read = stderr.by_ref().take(MB as u64).read_until(b'\n', &mut pending_output).unwrap_or(0);
        if pending_output[line_start..]
            .strip_prefix(b"reporter:")
            .is_some_and(|report| apply_report(&report.to_str_lossy(), &mut counters))
        {
            pending_output.truncate(line_start);
        } else if (1..MB).contains(&bytes_read) && !pending_output.ends_with(b"\n") {
            pending_output.push(b'\n');
        }
        if !pending_output.is_empty() && !stderr.buffer().contains(&b'\n') {
            clock.pause_during(|| write_stderr(&pending_output));
            pending_output.clear();
        }
        if bytes_read == 0 {
            return counters;
        }
    }
}

/// Applies a `status:` or `counter:` report. Returns `false` for a malformed counter, so that the caller forwards the
/// line.
fn apply_report(report: &str, counters: &mut ScriptCounters) -> bool {
    if let Some(status) = report.strip_prefix("status:") {
        *lock(&STATS.status) = status.trim().into();
    }
    let Some(counter) = report.strip_prefix("counter:") else { return true };
    let fields: Vec<&str> = counter.split(',').map(str::trim).collect();
    let [group, name, amount] = fields[..] else { return false };
    let Ok(amount) = amount.parse::<i64>() else { return false };
    *counters.entry(group.into()).or_default().entry(name.into()).or_default() += i128::from(amount);
    true
}
