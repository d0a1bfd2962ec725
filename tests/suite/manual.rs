//! Help, man pages and completions.

use crate::sandbox::{Sandbox, TOOLS, get_project_path, quote_shell_word};
use crate::transcript::bless_or_assert;

#[test]
fn man_pages_are_up_to_date() {
    let sandbox = Sandbox::new();
    for tool in TOOLS {
        let page = if tool == "htop" { "htopn" } else { tool };
        let text = sandbox.run_checked(&format!("{tool} --man"));
        assert!(
            text.contains("Each file starts with column names"),
            "man page {page} lacks the help text of the shared options"
        );
        bless_or_assert(&get_project_path(&format!("man/{page}.1")), &text);
    }
}

#[test]
fn short_help_fits_a_screen_and_shows_an_example() {
    let sandbox = Sandbox::new();
    for tool in TOOLS {
        let help = sandbox.run_checked(&format!("{tool} -h"));
        assert!(help.lines().count() <= 24 && help.lines().all(|line| line.len() <= 100), "{help}");
        assert!(help.contains(&format!("\nExample: {tool}")), "{help}");
    }
}

#[test]
fn bash_completes_options() {
    let script = "source <(hsort --completions bash); COMP_WORDS=(hsort --uni); COMP_CWORD=1; _hsort hsort --uni hsort; echo $COMPREPLY";
    assert_eq!(Sandbox::new().run_checked(script), "--unique\n");
}

/// Parses each line of `hmap --functions` into its fields: names, description, example, result and family.
fn list_functions(sandbox: &Sandbox) -> Vec<[String; 5]> {
    let split_fields = |line: &str| line.split('\t').map(String::from).collect::<Vec<_>>().try_into().unwrap();
    sandbox.run_checked("hmap --functions").lines().map(split_fields).collect()
}

#[test]
fn every_function_example_returns_its_documented_result() {
    let sandbox = Sandbox::new();
    sandbox.write_file("one", "1\t9\n");
    sandbox.write_file("three", "1\t9\n2\t3\n6\t3\n");
    let mut mismatches = Vec::new();
    for [_, _, example, result, family] in list_functions(&sandbox) {
        let command = match family.as_str() {
            "Aggregates" => "hagg three -a",
            "Windows" => "hmap three --select",
            _ => "hmap one --select",
        };
        let output = sandbox.run(&format!("{command} {} --columns x,y", quote_shell_word(&example)));
        let rows = String::from_utf8(output.stdout).unwrap().lines().collect::<Vec<_>>().join("; ").replace('\t', " ");
        if rows != result {
            mismatches.push(format!("{example}: {rows} {}", output.stderr));
        }
    }
    assert!(mismatches.is_empty(), "{mismatches:#?}");
}

#[test]
fn the_function_reference_is_up_to_date() {
    let path = get_project_path("docs/functions.md");
    let mut page = std::fs::read_to_string(&path).unwrap().split("\n## ").next().unwrap().to_owned();
    for family in list_functions(&Sandbox::new()).chunk_by(|left, right| left[4] == right[4]) {
        page += &format!("\n## {}\n\n| function | gives | example | result |\n|---|---|---|---|\n", family[0][4]);
        for cells in family {
            let [names, description, example, result, _] = cells.each_ref().map(|cell| cell.replace('|', "\\|"));
            page += &format!("| `{}` | {description} | `{example}` | `{result}` |\n", names.replace(", ", "`, `"));
        }
    }
    bless_or_assert(&path, &page);
}
