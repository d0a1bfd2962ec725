//! Signal handling.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use crate::sandbox::{Sandbox, get_process_state, send_signal, wait_until};

const SIGNALS: [(&str, i32); 3] = [("INT", 2), ("TERM", 15), ("KILL", 9)];

#[test]
fn a_signal_during_a_spill_leaves_no_temporary_files() {
    for (signal_name, signal_number) in SIGNALS {
        for command in ["hsort -o out", "hshuffle --sort-by 1 -o t --overwrite --trust-pipe"] {
            let sandbox = Sandbox::new();
            sandbox.run_checked("echo old > out; hshuffle out -o t");
            let mut tool =
                sandbox.build_command(&format!("exec {command} -S 100K")).stdin(Stdio::piped()).spawn().unwrap();
            let mut input = tool.stdin.take().unwrap();
            // The input exceeds the pipe buffer plus the `-S` budget, so the tool has spilled when this write returns.
            input.write_all("a row\n".repeat(400_000).as_bytes()).unwrap();
            let spill_file_count = sandbox.run_checked(&format!("ls -l /proc/{}/fd | grep -c \"$TMPDIR\"", tool.id()));
            assert!((1..=8).contains(&spill_file_count.trim().parse().unwrap()), "{spill_file_count}");
            send_signal(signal_name, tool.id());
            assert_eq!(tool.wait().unwrap().signal(), Some(signal_number));
            assert_eq!(sandbox.run_checked("cat out; hmap t"), "old\nold\n");
            if signal_name == "KILL" {
                // After SIGKILL only the table's staging directory remains, and the next write removes it.
                assert_eq!(
                    sandbox.run_checked(
                        "find \"$TMPDIR\" -mindepth 1; ls -A | grep -v '^.t.hpipe-'; hshuffle out -o t --append"
                    ),
                    "out\nt\n"
                );
            }
            assert_eq!(sandbox.list_leftover_files(), "", "{signal_name} {command}");
        }
    }
}

/// Starts a child, a grandchild that ignores SIGTERM, and a child in a new session. Appends their PIDs to `pids`.
const PROCESS_TREE_SCRIPT: &str = "sleep 300 & echo $! >> pids; (trap \"\" TERM; sleep 300 & echo $! >> pids; wait) & setsid sleep 300 & echo $! >> pids; wait";

fn read_process_ids(sandbox: &Sandbox) -> Vec<u32> {
    std::fs::read_to_string(sandbox.resolve_path("pids")).unwrap_or_default().lines().flat_map(str::parse).collect()
}

fn assert_all_processes_exit(sandbox: &Sandbox) {
    assert!(!read_process_ids(sandbox).is_empty());
    wait_until("every script process has exited", || {
        read_process_ids(sandbox).into_iter().all(|process_id| get_process_state(process_id).is_none())
    });
    assert_eq!(sandbox.list_leftover_files() + &sandbox.run_checked("ls"), "in\npids\n");
}

#[test]
fn a_signal_terminates_the_process_tree_of_every_script() {
    for (signal_name, signal_number) in &SIGNALS[..2] {
        for (command, script_count) in [
            ("hmap in --split-size 2 --using", 2),
            ("hshuffle in -n 2 --using", 2),
            ("hjob in --map", 1),
            ("hsort --from", 1),
        ] {
            let sandbox = Sandbox::new();
            sandbox.write_file("in", "a\nb\n");
            let mut tool =
                sandbox.build_command(&format!("exec {command} '{PROCESS_TREE_SCRIPT}' -j 2 -o out")).spawn().unwrap();
            wait_until("the scripts have started", || read_process_ids(&sandbox).len() == 3 * script_count);
            send_signal(signal_name, tool.id());
            assert_eq!(tool.wait().unwrap().signal(), Some(*signal_number));
            assert_all_processes_exit(&sandbox);
        }
    }
}

#[test]
fn one_failed_script_terminates_the_others() {
    for command in ["hmap in --split-size 2", "hshuffle in -n 2"] {
        let sandbox = Sandbox::new();
        sandbox.write_file("in", "a\nb\n");
        let script = format!(
            "if grep -q a; then {PROCESS_TREE_SCRIPT}; else until [ \"$(wc -l < pids)\" = 3 ]; do sleep 0.01; done; exit 3; fi"
        );
        assert_eq!(sandbox.run(&format!("touch pids; {command} -j 2 --using '{script}' -o out")).status, 1);
        assert_all_processes_exit(&sandbox);
    }
}

#[test]
fn sigtstp_suspends_scripts_and_their_timeout() {
    let sandbox = Sandbox::new();
    let script = "echo $$ > pids; until test -e resumed; do sleep 0.01; done; cat";
    let command = format!("echo a > in; exec hmap in --timeout 2 --using '{script}'");
    let tool = sandbox.build_command(&command).stdout(Stdio::piped()).spawn().unwrap();
    wait_until("the script has started", || read_process_ids(&sandbox).len() == 1);
    send_signal("TSTP", tool.id());
    wait_until("the tool and its script are stopped", || {
        [tool.id(), read_process_ids(&sandbox)[0]].map(get_process_state) == [Some('T'); 2]
    });
    std::thread::sleep(std::time::Duration::from_millis(2200));
    sandbox.write_file("resumed", "");
    send_signal("CONT", tool.id());
    let output = tool.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(0), &b"a\n"[..]));
}
