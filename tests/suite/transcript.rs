//! Shell transcripts: commands with their exact output, which are replayed and compared.
//!
//! ```text
//! == a case, which starts in an empty directory
//! $ a command
//! > its second line
//! a line of stdout, with → for a tab; ¶ is an empty line
//! ! a line of stderr
//! ? the exit status, unless it is 0
//! ```
//!
//! `HPIPE_BLESS=1 cargo test` overwrites the expected output in the files with the actual output; review the diff.

use std::fmt::Write;
use std::path::Path;

use crate::sandbox::{CommandOutput, Sandbox, TOOLS};

#[derive(Default)]
struct TranscriptCommand {
    /// The command's lines in the transcript, with their `$ ` and `> ` prompts.
    source_text: String,
    /// The command without prompts, as it is passed to the shell.
    script: String,
}

fn parse_commands(transcript: &str) -> Vec<TranscriptCommand> {
    let mut commands: Vec<TranscriptCommand> = Vec::new();
    for line in transcript.lines() {
        if line.starts_with("$ ") {
            commands.push(TranscriptCommand::default());
        } else if !line.starts_with("> ") {
            continue;
        }
        let TranscriptCommand { source_text, script } = commands.last_mut().unwrap();
        writeln!(source_text, "{line}").unwrap();
        writeln!(script, "{}", &line[2..]).unwrap();
    }
    commands
}

fn render_output(CommandOutput { stdout, stderr, status }: &CommandOutput) -> String {
    let mut text = String::new();
    for line in stdout.split_inclusive(|&byte| byte == b'\n') {
        for chunk in line.strip_suffix(b"\n").unwrap_or(line).utf8_chunks() {
            let escape_character = |character: char| match character {
                '\t' => "→".into(),
                _ if character.is_control() || character == '\u{FEFF}' => format!("‹{:02x}›", u32::from(character)),
                _ => character.to_string(),
            };
            text.extend(
                chunk
                    .valid()
                    .chars()
                    .map(escape_character)
                    .chain(chunk.invalid().iter().map(|byte| format!("‹{byte:02x}›"))),
            );
        }
        text += if line == b"\n" {
            "¶\n"
        } else if line.ends_with(b"\n") {
            "\n"
        } else {
            "‹no line end›\n"
        };
    }
    text.extend(stderr.split_inclusive('\n').map(|line| format!("! {line}")));
    if *status != 0 {
        writeln!(text, "? {status}").unwrap();
    }
    text
}

/// Runs each case in `transcript`, passing `options` to every tool, and returns the transcript with the actual output.
pub fn replay_cases(transcript: &str, options: &str) -> String {
    let replay_case = |case: &str| {
        let sandbox = Sandbox::with_options(options);
        let steps = parse_commands(case)
            .into_iter()
            .map(|TranscriptCommand { source_text, script }| source_text + &render_output(&sandbox.run(&script)));
        let steps: String = steps.collect();
        assert_eq!(
            sandbox.run_checked("find . -name '*.hpipe-*'; find \"$TMPDIR\" -mindepth 1"),
            "",
            "leftover files after case {case}"
        );
        format!("== {}\n{steps}", case.lines().next().unwrap())
    };
    format!("\n{transcript}").split("\n== ").skip(1).map(replay_case).collect::<Vec<_>>().join("\n")
}

/// Runs the `console` blocks of a Markdown `page`, and returns the page with their actual stdout and stderr.
pub fn replay_page(page: &str) -> String {
    let sandbox = Sandbox::new();
    let mut parts = page.split("```console\n");
    let mut replayed = parts.next().unwrap().to_owned();
    for part in parts {
        let (block, remainder) = part.split_once("```\n").unwrap();
        replayed += "```console\n";
        for TranscriptCommand { source_text, script } in parse_commands(block) {
            let output = sandbox.run(&format!("exec 2>&1\n{script}"));
            let output_text = String::from_utf8(output.stdout).unwrap();
            // Pages omit exit statuses, so a command may fail only if its output contains a tool's diagnostic.
            let has_diagnostic =
                output_text.lines().any(|line| TOOLS.iter().any(|tool| line.starts_with(&format!("{tool}: "))));
            assert!(output.status == 0 || has_diagnostic, "status {} from {script}", output.status);
            replayed += &(source_text + &output_text);
        }
        replayed = replayed + "```\n" + remainder;
    }
    replayed
}

pub fn is_blessing() -> bool {
    std::env::var_os("HPIPE_BLESS").is_some()
}

/// Panics, showing the first differing line, unless the content of the file at `path` equals `actual`.
pub fn assert_file_content(path: &Path, actual: &str) {
    let expected = std::fs::read_to_string(path).unwrap_or_default();
    if expected == actual {
        return;
    }
    let matching_line_count = expected.lines().zip(actual.lines()).take_while(|(left, right)| left == right).count();
    let format_context =
        |text: &str| text.lines().skip(matching_line_count.saturating_sub(3)).take(9).collect::<Vec<_>>().join("\n");
    panic!(
        "{}:{} differs\n--- expected\n{}\n--- actual\n{}",
        path.display(),
        matching_line_count + 1,
        format_context(&expected),
        format_context(actual)
    );
}

pub fn bless_or_assert(path: &Path, actual: &str) {
    if is_blessing() {
        std::fs::write(path, actual).unwrap();
    }
    assert_file_content(path, actual);
}
