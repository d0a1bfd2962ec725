//! Help, man pages and completions, all generated from a tool's clap definition.

use clap::{Arg, ArgAction, ArgMatches, Command};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

/// A sample invocation, shown in the help and the man page.
pub struct Example {
    pub description: &'static str,
    pub command: &'static str,
}

const SHARED_OPTIONS_SUMMARY: &str = "Shared: -o PATH, -H (header), -d , (CSV), --columns, --rejects, --lenient; more in --help\n\
                       KEYS:   COLUMN[:TYPE][:desc][:nulls-first|nulls-last],...";

const KEYS_HELP: &str = "A key is COLUMN[:TYPE][:asc|desc][:nulls-first|nulls-last], or as in SQL: 'date DESC, id NULLS LAST'. \
                    Refer to a column by name, or by number from 1. The types are string (the default), tinyint, smallint, int, \
                    bigint, float, double, decimal, decimal(p,s), boolean, date and timestamp. NULL is the smallest value.";

const EXIT_STATUSES: [(&str, &str); 3] = [
    ("0", "Success, including when the reader closes standard output early."),
    ("1", "Bad data, a failed script or a system error. Nothing was published."),
    ("2", "Bad usage."),
];

/// Adds the name, version, help footer and informational options that every tool has.
pub fn add_standard_options(
    command: Command,
    name: &'static str,
    examples: &[Example],
    is_like_gnu_sort: bool,
) -> Command {
    let has_keys =
        command.get_arguments().any(|argument| argument.get_value_names().is_some_and(|names| names[0] == "KEYS"));
    let example_text: String =
        examples.iter().map(|Example { description, command }| format!("\n  # {description}\n  {command}\n")).collect();
    let create_option = |id: &'static str, help: &'static str| {
        Arg::new(id).long(id).help(help).help_heading("About").hide_short_help(true)
    };
    command
        .name(name)
        .bin_name(name)
        .version(env!("CARGO_PKG_VERSION"))
        .args_override_self(true)
        .max_term_width(100)
        .after_help(format!(
            "{}Example: {}",
            if has_keys { format!("{SHARED_OPTIONS_SUMMARY}\n") } else { String::new() },
            examples[0].command
        ))
        .after_long_help(format!(
            "{}Examples:{example_text}",
            if has_keys { format!("{KEYS_HELP}\n\n") } else { String::new() }
        ))
        .disable_help_flag(true)
        .disable_version_flag(true)
        .arg(create_option("help", "Print help; -h prints less").short('h').action(ArgAction::Help))
        .arg(
            create_option("version", "Print the version")
                .short((!is_like_gnu_sort).then_some('V'))
                .action(ArgAction::Version),
        )
        .arg(create_option("man", "Print the man page").action(ArgAction::SetTrue).exclusive(true))
        .arg(
            create_option("completions", "Print completions for a shell")
                .value_name("SHELL")
                .value_parser(clap::value_parser!(Shell))
                .exclusive(true),
        )
}

/// Renders the man page or the shell completions, if `matches` has `--man` or `--completions`.
pub fn render_requested_document(
    matches: &ArgMatches,
    build_command: impl Fn() -> Command,
    examples: &[Example],
) -> Option<std::io::Result<Vec<u8>>> {
    if let Some(&shell) = matches.get_one::<Shell>("completions") {
        let mut command = build_command();
        let mut script = Vec::new();
        let name = command.get_name().to_owned();
        clap_complete::generate(shell, &mut command, name, &mut script);
        return Some(Ok(script));
    }
    matches.get_flag("man").then(|| render_man_page(build_command(), examples))
}

fn render_man_page(command: Command, examples: &[Example]) -> std::io::Result<Vec<u8>> {
    // The process viewer already has a man page named `htop`, so this page is named `htopn`.
    let command = if command.get_name() == "htop" { command.name("htopn").bin_name("htopn") } else { command };
    let has_keys = command.get_after_long_help().is_some_and(|help| help.to_string().starts_with(KEYS_HELP));
    let name = command.get_name().to_owned();
    let usage = command.clone().render_usage().to_string();
    // clap_mangen omits the description of an option that is hidden from `-h`.
    let man = Man::new(command.mut_args(|argument| argument.hide_short_help(false)));
    let mut description_and_options = Vec::new();
    man.render_description_section(&mut description_and_options)?;
    man.render_options_section(&mut description_and_options)?;
    let mut name_section = Vec::new();
    man.render_name_section(&mut name_section)?;

    let mut title = Roff::new();
    title.control(
        "TH",
        [&*name.to_uppercase(), "1", "2027-01-08", concat!("hpipe ", env!("CARGO_PKG_VERSION")), "hpipe manual"],
    );
    let mut synopsis = Roff::new();
    synopsis.control("SH", ["SYNOPSIS"]).text([roman(usage.trim_start_matches("Usage: "))]);
    let mut closing_sections = Roff::new();
    if has_keys {
        closing_sections.control("SH", ["KEYS"]).text([roman(KEYS_HELP)]);
    }
    closing_sections.control("SH", ["EXIT STATUS"]);
    for (status, meaning) in EXIT_STATUSES {
        closing_sections.control("TP", []).text([roman(status)]).text([roman(meaning)]);
    }
    closing_sections.control("SH", ["EXAMPLES"]);
    for Example { description, command } in examples {
        closing_sections
            .control("TP", [])
            .text([roman(format!("{description}:"))])
            .control("nf", [])
            .text([roman(*command)])
            .control("fi", []);
    }
    closing_sections.control("SH", ["SEE ALSO"]).control("BR", ["hpipe", "(7)"]);
    let sections = [
        title.render(),
        String::from_utf8_lossy(&name_section).into(),
        synopsis.render(),
        String::from_utf8_lossy(&description_and_options).into(),
        closing_sections.render(),
    ];
    Ok(normalize_roff(&sections.concat()).into_bytes())
}

/// Removes each section's repeated preamble and empty requests, and wraps long lines. mandoc warns about all three.
fn normalize_roff(page: &str) -> String {
    const MAX_LINE_WIDTH: usize = 78;
    let lines = page
        .lines()
        .map(str::trim_end)
        .filter(|line| !line.starts_with(".ie \\n(.g") && !line.starts_with(".el .ds") && *line != ".br");
    let mut normalized = String::new();
    let mut is_verbatim = false;
    for line in lines.filter(|line| !line.is_empty()).map(|line| line.replace("\\*(Aq", "\\(aq")) {
        is_verbatim = line == ".nf" || (is_verbatim && line != ".fi");
        let is_unbreakable = is_verbatim || line.starts_with('.') || normalized.ends_with(".TP\n");
        let mut width = 0;
        for word in line.split(' ') {
            let must_break = !is_unbreakable && width + word.len() >= MAX_LINE_WIDTH && !word.starts_with(['.', '\'']);
            if width > 0 {
                normalized.push(if must_break { '\n' } else { ' ' });
            }
            normalized += word;
            width = if must_break { 0 } else { width } + word.len() + 1;
        }
        normalized.push('\n');
    }
    normalized
}
