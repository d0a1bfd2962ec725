//! Stress tests with concurrent writers on one table, some of which are killed.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::time::Duration;

use fastrand::Rng;

use crate::sandbox::{Sandbox, send_signal};

const LAYOUT: &str = "-n 2 -k id --columns id:int,p --partition-by p";
const REWRITE_COMMANDS: [&str; 5] = [
    "exec hshuffle t LAYOUT -o t --overwrite",
    "exec hshuffle t LAYOUT -o t --overwrite=all",
    "exec hshuffle --from 'hmap t' LAYOUT -o t --overwrite",
    "hmap t | hsort | hshuffle LAYOUT -o t --overwrite",
    "exec hsort --each t -k id",
];

/// Runs `command` and returns whether it exited with status 0. A command that starts with `exec` is killed with
/// probability 1/5, after a random delay of up to 15 ms.
fn run_with_random_kill(sandbox: &Sandbox, command: &str, random: &mut Rng) -> bool {
    let mut writer = sandbox.build_command(&command.replace("LAYOUT", LAYOUT)).stderr(Stdio::null()).spawn().unwrap();
    if command.starts_with("exec") && random.u8(..5) == 0 {
        std::thread::sleep(Duration::from_micros(random.u64(..15_000)));
        writer.kill().unwrap();
    }
    writer.wait().unwrap().success()
}

#[test]
fn no_write_that_succeeded_is_lost() {
    const APPEND_COUNT: u32 = 40;
    for seed in 0..3 {
        let sandbox = Sandbox::new();
        sandbox.run_checked(&format!("rows '0 0' | hshuffle {LAYOUT} -o t"));
        let append_rows = |writer_index: u32| {
            let mut random = Rng::with_seed(seed * 10 + u64::from(writer_index));
            let try_append = |id: &u32| {
                // Each append writes two rows, to partitions that may be new.
                sandbox.write_file(
                    &format!("rows{id}"),
                    format!("{id}\t{}\n-{id}\t{}\n", random.u32(..=id % 9), random.u32(..3)),
                );
                run_with_random_kill(
                    &sandbox,
                    &format!("exec hshuffle rows{id} LAYOUT --sort-by id -o t --append"),
                    &mut random,
                )
            };
            (1..=APPEND_COUNT)
                .map(|sequence_number| writer_index * APPEND_COUNT + sequence_number)
                .filter(try_append)
                .collect::<Vec<_>>()
        };
        let rewrite_table = |writer_index: u64| {
            let mut random = Rng::with_seed(seed * 10 + writer_index);
            (0..APPEND_COUNT)
                .filter(|_| {
                    run_with_random_kill(
                        &sandbox,
                        REWRITE_COMMANDS[random.usize(..REWRITE_COMMANDS.len())],
                        &mut random,
                    )
                })
                .count()
        };
        let (appended_ids, rewrite_counts) = std::thread::scope(|scope| {
            let appenders = [0, 1].map(|writer_index| scope.spawn(move || append_rows(writer_index)));
            let rewriters = [2, 3].map(|writer_index| scope.spawn(move || rewrite_table(writer_index)));
            (appenders.map(|thread| thread.join().unwrap()).concat(), rewriters.map(|thread| thread.join().unwrap()))
        });
        let output = sandbox.run_checked("htable t --recover --verify > /dev/null; hmap t --select id");
        let ids: BTreeSet<i64> = output.lines().map(|id| id.parse().unwrap()).collect();
        assert_eq!(ids.len(), output.lines().count(), "seed {seed}: a row is duplicated");
        assert!(ids.iter().all(|id| ids.contains(&-id)), "seed {seed}: only one of an append's two rows was committed");
        let lost_ids: Vec<_> = appended_ids.iter().filter(|&&id| !ids.contains(&id.into())).collect();
        assert!(lost_ids.is_empty(), "seed {seed}: lost {lost_ids:?}");
        assert!(
            appended_ids.len() > APPEND_COUNT as usize,
            "seed {seed}: {} appends and {rewrite_counts:?} rewrites",
            appended_ids.len()
        );
    }
}

/// Each row has a unique id. The partitioned table is concurrently renamed between `a` and `b`, and the external table
/// `archive` is dropped and recreated.
#[test]
fn no_statement_that_succeeded_is_lost() {
    const INSERT_COUNT: u64 = 30;
    let sandbox = Sandbox::new();
    sandbox.run_checked(
        "hql -e 'CREATE TABLE a (id INT) PARTITIONED BY (p INT); CREATE TABLE copies (id INT);
        CREATE EXTERNAL TABLE archive (id INT)'",
    );
    // Returns `None` if the statement was killed with SIGKILL, in which case it may or may not have committed.
    let run_statement = |statement: &str, random: &mut Rng| {
        let mut writer =
            sandbox.build_command(&format!("exec hql -e \"{statement}\"")).stderr(Stdio::null()).spawn().unwrap();
        let signal_name = ["KILL", "TERM", "INT"].get(random.usize(..12));
        if let Some(name) = signal_name {
            std::thread::sleep(Duration::from_micros(random.u64(..20_000)));
            send_signal(name, writer.id());
        }
        let is_success = writer.wait().unwrap().success();
        (is_success || signal_name != Some(&"KILL")).then_some(is_success)
    };
    let insert_rows = |writer_index: u64| {
        let mut random = Rng::with_seed(writer_index);
        let mut outcomes = Vec::new();
        for id in writer_index * INSERT_COUNT..(writer_index + 1) * INSERT_COUNT {
            for name in ["a", "b"] {
                let id = 2 * id + u64::from(name == "b");
                let statement = format!(
                    "FROM (SELECT {id} id) one INSERT INTO {name} PARTITION (p = {}) SELECT id \
                     INSERT INTO copies SELECT id INSERT INTO archive SELECT id",
                    id % 3
                );
                outcomes.push((id, run_statement(&statement, &mut random)));
            }
        }
        outcomes
    };
    let change_definitions = |seed: u64| {
        let mut random = Rng::with_seed(seed);
        for _ in 0..INSERT_COUNT {
            let statement = [
                "ALTER TABLE a RENAME TO b",
                "ALTER TABLE b RENAME TO a",
                "INSERT OVERWRITE TABLE a PARTITION (p) SELECT * FROM a",
                "INSERT OVERWRITE TABLE copies SELECT * FROM copies",
                "DROP TABLE archive; DROP TABLE IF EXISTS archive; CREATE EXTERNAL TABLE archive (id INT)",
                "CREATE TABLE IF NOT EXISTS temporary AS SELECT 1 n; DROP TABLE temporary",
            ];
            run_statement(statement[random.usize(..statement.len())], &mut random);
            run_statement("CREATE EXTERNAL TABLE IF NOT EXISTS archive (id INT)", &mut random);
        }
    };
    let outcomes: Vec<(u64, Option<bool>)> = std::thread::scope(|scope| {
        let inserters = [0, 1].map(|index| scope.spawn(move || insert_rows(index)));
        for seed in [10, 11] {
            scope.spawn(move || change_definitions(seed));
        }
        inserters.into_iter().flat_map(|inserter| inserter.join().unwrap()).collect()
    });
    let name =
        sandbox.run_checked("hql -e \"CREATE EXTERNAL TABLE IF NOT EXISTS archive (id INT); SHOW TABLES 'a|b'\"");
    let read_ids = |table: &str| sandbox.run_checked(&format!("hql -e 'SELECT id FROM {table} ORDER BY id'"));
    let ids = read_ids(name.trim());
    assert_eq!([read_ids("copies"), read_ids("archive")], [ids.clone(), ids.clone()]);
    assert!(outcomes.iter().any(|(_, outcome)| *outcome == Some(true)));
    for (id, outcome) in outcomes {
        let row_count = ids.lines().filter(|line| *line == id.to_string()).count();
        assert!(
            outcome.map_or(row_count <= 1, |is_success| row_count == usize::from(is_success)),
            "{id}: {outcome:?}, {row_count}"
        );
    }
}
