//! Behaviour that differs when a tool runs on a terminal, and the shell of hql.

use crate::sandbox::{Sandbox, quote_shell_word};

/// Runs `command` on a pseudo-terminal and returns its output, with CRLF converted to LF. Each pair of `dialogue` is
/// the text to wait for, and the keys to type then.
fn type_on_terminal(sandbox: &Sandbox, command: &str, dialogue: &[(&str, &str)]) -> String {
    let arguments = dialogue.iter().flat_map(|&(expected, keys)| [expected, keys]);
    let words: Vec<_> = std::iter::once(command).chain(arguments).map(quote_shell_word).collect();
    sandbox.run_checked(&format!("python3 \"$PROJECT/tests/suite/type_on_terminal.py\" {}", words.join(" ")))
}

fn run_on_terminal(sandbox: &Sandbox, command: &str) -> String {
    type_on_terminal(sandbox, &format!("stty cols 100; {command}; true"), &[])
}

#[test]
fn htop_delegates_to_the_process_viewer() {
    let sandbox = Sandbox::new();
    sandbox.run_checked(
        "mkdir viewer; printf '#!/bin/sh\\necho viewer \"$@\"\\n' > viewer/htop; chmod +x viewer/htop; seq 3 > in",
    );
    let path = "PATH=$(dirname \"$(command -v htopn)\"):$PWD/viewer:$PATH";
    let output = run_on_terminal(
        &sandbox,
        &format!(
            "{path}; htop; htop -d 5; htop -n 1 -k1:int:desc in; htop --version; htopn 2>&1 | cut -c 1-20; htop < in 2>&1 | cut -c 1-19"
        ),
    );
    assert_eq!(
        output,
        format!(
            "viewer\nviewer -d 5\n3\nhtop {}\nhtopn: the following\nhtop: the following\n",
            env!("CARGO_PKG_VERSION")
        )
    );
}

#[test]
fn htop_does_not_delegate_for_help_or_without_a_process_viewer() {
    let sandbox = Sandbox::new();
    let output = run_on_terminal(&sandbox, "PATH=$(dirname \"$(command -v htopn)\"); htop; echo $?");
    assert!(output.starts_with("htop: the following required arguments") && output.ends_with("\n2\n"), "{output}");
    sandbox.run_checked("mkdir viewer; printf '#!/bin/sh\\necho viewer\\n' > viewer/htop; chmod +x viewer/htop");
    assert!(
        run_on_terminal(&sandbox, "PATH=$(dirname \"$(command -v htopn)\"):$PWD/viewer; htop -h").contains("--per")
    );
}

#[test]
fn an_untyped_positional_key_prints_a_hint_on_a_terminal() {
    let hint = "hsort: hint: column 1 holds numbers but has no type, so \"10\" sorts before \"9\"; write 1:int for numbers, or 1:string for text\n";
    assert_eq!(run_on_terminal(&Sandbox::new(), "rows 9 10 | hsort -k 1"), format!("{hint}10\n9\n"));
}

#[test]
fn a_pipeline_shows_one_progress_bar_and_clears_it_before_printing_rows() {
    let output = run_on_terminal(&Sandbox::new(), "(seq 3; sleep 2) | hsort | hsort -k 1:int:desc");
    let (bars, rows) = output.rsplit_once("\x1b[2K").unwrap();
    assert!(bars.contains("hsort: read 6 B at ") && !bars.contains('\n'), "{bars:?}");
    assert_eq!(rows, "3\n2\n1\n");
}

#[test]
fn the_progress_bar_follows_mappers_and_reducers() {
    let sandbox = Sandbox::new();
    // Each script waits until its phase has been shown.
    let command = "stty cols 100; seq 9 > in; (read -r; touch mapped; read -r; touch reduced) < /dev/tty &
        hjob in -n 1 -o t --map 'until [ -e mapped ]; do sleep 0.1; done; cat' \
            --reduce 'until [ -e reduced ]; do sleep 0.1; done; cat'";
    type_on_terminal(&sandbox, command, &[("hjob: mapping [", "\n"), ("hjob: reducing [", "\n")]);
    assert_eq!(sandbox.run_checked("hagg t -a 'sum(c1)'"), "45\n");
}

#[test]
fn pretty_output_fits_the_terminal_and_shows_the_rows_of_a_pipe_at_once() {
    let command =
        "(printf '123456789012\\t%060d\\tend\\n' 0 | tr 0 x | sed s/9x/90/; read -r < /dev/tty) | hmap --to pretty";
    let output = type_on_terminal(&Sandbox::new(), command, &[("end", "\n")]);
    assert_eq!(output, format!("123456789012  {}…  end\n\n", "x".repeat(20)));
}

#[test]
fn the_shell_continues_after_an_error_and_completes_names() {
    let sandbox = Sandbox::new();
    let dialogue = [
        ("hql> ", "create table visits (country string, n int);\r"),
        ("0 rows in ", ""),
        ("hql> ", "insert into visits values ('a;b', 7); select oops;\r"),
        ("no column is called oops", ""),
        ("hql> ", "from vis\t\r"),
        ("   > ", "select countr\t, n;\r"),
        ("1 row in ", ""),
        ("hql> ", "quit\r"),
    ];
    let output = type_on_terminal(&sandbox, "hql", &dialogue);
    assert!(output.contains("country  n\n-------  -\na;b      7\n1 row in "), "{output}");
    let output = type_on_terminal(&sandbox, "hql", &[("hql> ", "\x1b[A\r"), ("1 row in ", ""), ("hql> ", "\x04")]);
    assert!(output.contains("a;b      7\n"), "the history must outlive the shell: {output}");
}

#[test]
fn ctrl_c_ends_only_the_statement_of_the_shell() {
    let sandbox = Sandbox::new();
    sandbox.write_file("slow", "echo started >&2; sleep 100");
    let dialogue = [
        ("hql> ", "set hivevar:n=42; create table t as select transform (1) using 'sh slow';\r"),
        ("started", "\x03"),
        ("interrupted", ""),
        ("hql> ", "select 'not finished\x03"),
        ("\n", ""),
        ("hql> ", "select ${hivevar:n} + 1 as answer; show tables;\r"),
        ("1 row in ", ""),
        ("hql> ", "\x04"),
    ];
    let output = type_on_terminal(&sandbox, "hql", &dialogue);
    assert!(output.contains("answer\n------\n    43\n"), "{output}");
    assert_eq!(sandbox.run_checked("hql -e 'show tables'"), "");
}
