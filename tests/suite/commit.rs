//! Crash tests: halts a commit at each of its steps, and checks the table state that later readers and writers see.

use std::process::{Child, Stdio};

use crate::sandbox::{CommandOutput, Sandbox, get_process_state, send_signal, wait_until};

/// Spawns `command` and waits until it stops itself at commit step `step`. Returns `None` if it exits before that step.
fn spawn_halted_at_step(sandbox: &Sandbox, command: &str, step: u32) -> Option<Child> {
    let mut writer = sandbox.build_command(command).env("HPIPE_HALT_AT_STEP", step.to_string()).spawn().unwrap();
    wait_until("the writer stops or exits", || matches!(get_process_state(writer.id()), Some('T') | None));
    if get_process_state(writer.id()).is_some() {
        return Some(writer);
    }
    assert!(writer.wait().unwrap().success());
    None
}

struct CommitCase<'a> {
    setup: &'a str,
    command: &'a str,
    /// Commands that each list one unit of atomic replacement: a partition or the table. Even without recovery, each
    /// must print either the old or the new content.
    snapshot_commands: &'a [&'a str],
    /// A failing write that changes no rows, but removes the files that the killed writer left.
    next_writer: &'a str,
}

/// Kills the writer at each commit step in turn. Returns the step count, and the number of steps at which the kill left
/// a journal that the next reader had to recover.
fn kill_at_every_step(case: &CommitCase) -> (u32, u32) {
    let take_snapshots = |sandbox: &Sandbox| {
        case.snapshot_commands
            .iter()
            .map(|snapshot_command| sandbox.run(&format!("{snapshot_command} | grep -v /[.]replaced")).stdout)
            .collect::<Vec<_>>()
    };
    let read_table = |sandbox: &Sandbox| sandbox.run("hmap t");
    let reference = Sandbox::new();
    reference.run_checked(case.setup);
    let (old_snapshots, old) = (take_snapshots(&reference), read_table(&reference));
    reference.run_checked(case.command);
    let (new_snapshots, new) = (take_snapshots(&reference), read_table(&reference));
    assert_ne!(old, new);
    let mut recovery_count = 0;
    for step in 1.. {
        let sandbox = Sandbox::new();
        sandbox.run_checked(case.setup);
        let Some(mut writer) = spawn_halted_at_step(&sandbox, case.command, step) else {
            return (step - 1, recovery_count);
        };
        writer.kill().unwrap();
        writer.wait().unwrap();
        for (index, snapshot) in take_snapshots(&sandbox).iter().enumerate() {
            assert!(
                *snapshot == old_snapshots[index] || *snapshot == new_snapshots[index],
                "step {step}: {}",
                case.snapshot_commands[index]
            );
        }
        let is_committed = !sandbox.run_checked("find . -path ./t/_commit.json").is_empty();
        let actual = read_table(&sandbox);
        assert!(actual == new || (actual == old && !is_committed), "step {step}: {actual:?}");
        recovery_count += u32::from(is_committed);
        sandbox.run(case.next_writer);
        assert_eq!(read_table(&sandbox), actual, "step {step}");
        assert_eq!(
            sandbox.list_leftover_files() + &sandbox.run_checked("find . -name _commit.json"),
            "",
            "step {step}"
        );
    }
    unreachable!()
}

const PARTITIONED_SETUP: &str = "rows 'a 1' 'b 1' 'c 2' 'd 2' 'e 3' | hshuffle -n 2 -k 1 --partition-by '2 as day' -o t; rows 'v 2' 'w 2' 'x 3' 'y 4' > new";
const SHOW_EACH_PARTITION: &[&str] = &["show t/day=1", "show t/day=2", "show t/day=3", "show t/day=4"];
const FAILING_WRITER: &str =
    "hshuffle --from 'rows \"z 9\"; yes | head -c 99999; exit 1' --partition-by '2 as day' -o t --append";
const UNPARTITIONED_SETUP: &str = "seq 5 | hshuffle -n 3 -o t; seq 7 9 > new";
const FAILING_UNPARTITIONED_WRITER: &str = "hshuffle --from 'seq 9999; exit 1' -o t --append -n 1";

#[test]
fn partition_overwrite_recovers_from_a_kill_at_every_step() {
    let command = "exec hshuffle new --partition-by '2 as day' -o t --overwrite";
    assert_eq!(
        kill_at_every_step(&CommitCase {
            setup: PARTITIONED_SETUP,
            command,
            snapshot_commands: SHOW_EACH_PARTITION,
            next_writer: FAILING_WRITER
        }),
        (8, 6)
    );
}

#[test]
fn partition_append_recovers_from_a_kill_at_every_step() {
    let command = "exec hshuffle new --partition-by '2 as day' -o t --append";
    assert_eq!(
        kill_at_every_step(&CommitCase {
            setup: PARTITIONED_SETUP,
            command,
            snapshot_commands: SHOW_EACH_PARTITION,
            next_writer: FAILING_WRITER
        }),
        (8, 6)
    );
}

#[test]
fn overwrite_all_is_atomic() {
    let command = "exec hshuffle new --partition-by '2 as day' -o t --overwrite=all";
    assert_eq!(
        kill_at_every_step(&CommitCase {
            setup: PARTITIONED_SETUP,
            command,
            snapshot_commands: &["show t"],
            next_writer: FAILING_WRITER
        }),
        (2, 0)
    );
}

#[test]
fn unpartitioned_overwrite_is_atomic() {
    let command = "exec hshuffle new -n 2 -o t --overwrite";
    assert_eq!(
        kill_at_every_step(&CommitCase {
            setup: UNPARTITIONED_SETUP,
            command,
            snapshot_commands: &["show t"],
            next_writer: FAILING_UNPARTITIONED_WRITER
        }),
        (2, 0)
    );
}

#[test]
fn overwrite_without_directory_exchange_recovers_from_a_kill_at_every_step() {
    let command = "cd t; exec hshuffle ../new -n 2 -o . --overwrite";
    assert_eq!(
        kill_at_every_step(&CommitCase {
            setup: UNPARTITIONED_SETUP,
            command,
            snapshot_commands: &[],
            next_writer: FAILING_UNPARTITIONED_WRITER
        }),
        (9, 6)
    );
}

#[test]
fn table_creation_is_atomic() {
    let command = "exec hshuffle new -n 2 -o t";
    assert_eq!(
        kill_at_every_step(&CommitCase {
            setup: "seq 3 > new",
            command,
            snapshot_commands: &["show t"],
            next_writer: FAILING_UNPARTITIONED_WRITER
        }),
        (1, 0)
    );
}

#[test]
fn readers_wait_for_a_running_commit_and_recover_a_killed_one() {
    let sandbox = Sandbox::new();
    sandbox.run_checked(PARTITIONED_SETUP);
    let command = "exec hshuffle new --partition-by '2 as day' -o t --overwrite";
    let mut writer = spawn_halted_at_step(&sandbox, command, 4).unwrap();
    let reader = sandbox.build_command("exec hsort t").stdout(Stdio::piped()).spawn().unwrap();
    let is_waiting =
        |locks: String| locks.lines().any(|lock| lock.contains("->") && lock.contains(&format!(" {} ", reader.id())));
    wait_until("the reader waits for the lock", || is_waiting(std::fs::read_to_string("/proc/locks").unwrap()));
    send_signal("CONT", writer.id());
    assert!(writer.wait().unwrap().success());
    assert_eq!(reader.wait_with_output().unwrap().stdout, b"a\t1\nb\t1\nv\t2\nw\t2\nx\t3\ny\t4\n");

    let mut writer = spawn_halted_at_step(&sandbox, command, 4).unwrap();
    writer.kill().unwrap();
    writer.wait().unwrap();
    assert_eq!(sandbox.run_checked("hmap t --where 'day = 1' | hsort; hsort t/day=1"), "a\t1\nb\t1\na\nb\n");
    assert_eq!(sandbox.run_checked("hmap t --where 'day = 3'"), "x\t3\n");
    assert_eq!(sandbox.run_checked("htable t --recover --partitions | wc -l") + &sandbox.list_leftover_files(), "4\n");
}

#[test]
fn a_reader_never_mixes_old_and_new_files() {
    let sandbox = Sandbox::new();
    sandbox.run_checked("seq 2 | hshuffle -n 2 --partition-by day=1 -o t; seq 3 4 > new");
    let rewrite = "hshuffle new -n 2 --partition-by day=1 -o t --overwrite; cat";
    // Under a low open-file limit, the second input file is opened only after the first has been processed.
    let actual = sandbox.run(&format!("ulimit -n 30; hmap t --each -j 1 -S 1M --using '{rewrite}' -o out"));
    let expected_error =
        "hmap: t/day=1/000001_0: the table was overwritten while it was being read; run the command again\n";
    assert_eq!(actual, CommandOutput::failure(expected_error));
}

#[test]
fn make_reads_and_writes_sibling_partitions_in_parallel() {
    let sandbox = Sandbox::new();
    let makefile = "all: $(patsubst %,sum%,$(shell seq 24))\n.SECONDARY:\n\
        t/day=%/_SUCCESS: ; hshuffle --from 'seq $*' -n 2 -k 1 --partition-by day=$* -o t --overwrite\n\
        sum%: t/day=%/_SUCCESS ; hmap t --where 'day = $*' | hagg -a 'sum(c1)' -o $@\n";
    sandbox.write_file("Makefile", makefile.replace("day=%", "day$(EQUALS)%").replacen("all:", "EQUALS := =\nall:", 1));
    let expected: u32 = (1..=24).map(|day| day * (day + 1) / 2).sum();
    for flags in ["", "-B"] {
        assert_eq!(
            sandbox.run_checked(&format!("make -s -j 12 {flags} && hagg -a 'sum(c1)' sum*")),
            format!("{expected}\n")
        );
    }
    assert_eq!(sandbox.list_leftover_files(), "");
}

#[test]
fn concurrent_appends_all_commit() {
    let sandbox = Sandbox::new();
    let actual = sandbox.run_checked(
        "for n in $(seq 20); do echo $n | hshuffle -n 1 -o t --append & done; wait; hagg t -a 'sum(c1), count(*)'",
    );
    assert_eq!(actual + &sandbox.list_leftover_files(), "210\t20\n");
}

const WAREHOUSE_SETUP: &str = "rows 7 8 > landing; hql -e \"CREATE TABLE t (n INT) PARTITIONED BY (p INT);
    INSERT INTO t PARTITION (p) VALUES (1, 1), (2, 2), (3, 3); CREATE TABLE s AS SELECT 0 n;
    CREATE EXTERNAL TABLE e (n INT); INSERT INTO e VALUES (4); CREATE DATABASE d; CREATE TABLE d.a AS SELECT 5 n;
    CREATE TABLE d.b (n INT) LOCATION 'elsewhere'; INSERT INTO d.b VALUES (6); CREATE VIEW d.v AS SELECT 1 n\"";
/// Tables are read in reverse order, so that a secondary is often recovered before its primary.
const READ_WAREHOUSE: &str = "for table in u t s e d.v d.b d.a; do hql -e \"SELECT * FROM $table\" 2>&1; done
    hql -e 'SHOW TABLES; SHOW DATABASES; SHOW PARTITIONS t' 2>&1
    hql -e \"LOAD DATA INPATH 'landing' INTO TABLE d.a\" 2>&1; ls landing elsewhere/0* 2>&1";

fn assert_atomic_when_killed(statement: &str) {
    let command = format!("exec hql -e \"{statement}\"");
    let [old, new] = ["true", &command].map(|command| {
        let sandbox = Sandbox::new();
        sandbox.run_checked(WAREHOUSE_SETUP);
        sandbox.run_checked(command);
        sandbox.run(READ_WAREHOUSE)
    });
    assert_ne!(old, new);
    let mut has_seen_new = false;
    for step in 1.. {
        let sandbox = Sandbox::new();
        sandbox.run_checked(WAREHOUSE_SETUP);
        let Some(mut writer) = spawn_halted_at_step(&sandbox, &command, step) else {
            assert!(step > 1 && has_seen_new, "{statement} was never halted after its commit point");
            break;
        };
        writer.kill().unwrap();
        writer.wait().unwrap();
        let actual = sandbox.run(READ_WAREHOUSE);
        assert!(actual == new || (actual == old && !has_seen_new), "{statement}, step {step}: {actual:?}");
        has_seen_new |= actual == new;
    }
}

#[test]
fn killed_ddl_statements_are_atomic() {
    for statement in [
        "CREATE TABLE u AS SELECT n FROM t",
        "ALTER TABLE t ADD COLUMNS (m INT)",
        "ALTER TABLE t DROP PARTITION (p < 3)",
        "ALTER TABLE t RENAME TO u",
        "ALTER TABLE e RENAME TO u",
        "DROP TABLE t",
    ] {
        assert_atomic_when_killed(statement);
    }
}

#[test]
fn a_killed_statement_changes_all_of_its_tables_or_none() {
    for statement in [
        "FROM t INSERT OVERWRITE TABLE s SELECT n INSERT INTO e SELECT n INSERT OVERWRITE TABLE t PARTITION (p = 1) SELECT 9",
        "LOAD DATA INPATH 'landing' INTO TABLE s",
        "DROP DATABASE d CASCADE",
    ] {
        assert_atomic_when_killed(statement);
    }
}

#[test]
fn a_signal_after_the_commit_point_still_reports_the_commit() {
    let run_signalled = |script: &str| {
        let sandbox = Sandbox::new();
        sandbox.run_checked("hql -e 'CREATE TABLE t AS SELECT 1 n'");
        let writer = spawn_halted_at_step(&sandbox, &format!("exec hql -e '{script}' 2> stderr"), 1).unwrap();
        send_signal("TERM", writer.id());
        send_signal("CONT", writer.id());
        let status = writer.wait_with_output().unwrap().status;
        (status.success(), sandbox.run_checked("cat stderr; hql -e 'SELECT * FROM t'"))
    };
    assert_eq!(run_signalled("INSERT INTO t VALUES (2)"), (true, "1\n2\n".into()));
    assert_eq!(
        run_signalled("INSERT INTO t VALUES (2); SELECT TRANSFORM (n) USING \"sleep 60\" FROM t"),
        (false, "hql: statement 1 was committed, at -e:1\n1\n2\n".into())
    );
}
