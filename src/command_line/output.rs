//! Prints a command's output, as a tree for people or as JSON or YAML for programs.

use std::{
    env,
    io::{self, IsTerminal, Write},
    process::ExitCode,
    time::Duration,
};

use serde::Serialize;

/// The exit code for an error. As with `grep` and `diff`, code 1 is reserved for the answer "no".
const TROUBLE: u8 = 2;

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Json,
    Yaml,
}

pub trait Report: Serialize {
    fn lines(&self) -> Vec<Line>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mark {
    Good,
    Doubtful,
    Bad,
}

/// One line of the output tree, with its children. The text may be untrusted, since `render` escapes it.
pub struct Line {
    mark: Option<Mark>,
    text: String,
    children: Vec<Line>,
}

impl Line {
    pub fn new(text: impl Into<String>) -> Self {
        Self { mark: None, text: text.into(), children: Vec::new() }
    }

    pub fn marked(mark: Mark, text: impl Into<String>) -> Self {
        Self { mark: Some(mark), ..Self::new(text) }
    }

    /// Joins the non-empty columns into one line.
    pub fn columns(mark: Mark, columns: &[&str]) -> Self {
        Self::marked(mark, columns.iter().copied().filter(|column| !column.is_empty()).collect::<Vec<_>>().join("  "))
    }

    pub fn with(mut self, children: impl IntoIterator<Item = Self>) -> Self {
        self.children.extend(children);
        self
    }

    /// Returns a heading with its children, or `None` if there are no children.
    pub fn section(heading: &str, children: impl IntoIterator<Item = Self>) -> Option<Self> {
        Some(Self::new(heading).with(children)).filter(|section| !section.children.is_empty())
    }

    fn write(&self, branch: &str, indent: &str, colour: bool, out: &mut String) {
        let mark = self.mark.map_or_else(String::new, |mark| {
            let (sign, code) = match mark {
                Mark::Good => ('✓', 32),
                Mark::Doubtful => ('!', 33),
                Mark::Bad => ('✗', 31),
            };
            if colour { format!("\x1b[{code}m{sign}\x1b[0m ") } else { format!("{sign} ") }
        });
        out.push_str(&format!("{branch}{mark}{}\n", harmless(&self.text)));
        for (number, child) in (1..).zip(&self.children) {
            let (branch, stem) = if number == self.children.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            child.write(&format!("{indent}{branch}"), &format!("{indent}{stem}"), colour, out);
        }
    }
}

impl Mark {
    pub fn of(is_good: bool) -> Self {
        if is_good { Self::Good } else { Self::Bad }
    }
}

/// Runs a command that answers yes or no, which become the exit codes 0 and 1.
pub fn run(command: impl Future<Output = anyhow::Result<bool>>) -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let answer = runtime.map_err(anyhow::Error::from).and_then(|runtime| {
        let answer = runtime.block_on(command);
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        answer
    });
    match answer {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            if !error.is::<ReaderGone>() {
                note(&super::variables::name_sources(&format!("error: {error:#}")));
            }
            TROUBLE.into()
        }
    }
}

pub fn print(report: &impl Report, format: Option<Format>) -> anyhow::Result<()> {
    write(&render(report, format)?)
}

pub fn render(report: &impl Report, format: Option<Format>) -> anyhow::Result<String> {
    Ok(match format {
        Some(Format::Json) => serde_json::to_string_pretty(report)? + "\n",
        Some(Format::Yaml) => format!("---\n{}", yaml(report)?),
        None => tree(&report.lines(), is_terminal() && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())),
    })
}

pub fn yaml(value: &impl Serialize) -> anyhow::Result<String> {
    Ok(serde_saphyr::to_string(value)?)
}

pub fn write(text: &str) -> anyhow::Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ReaderGone.into()),
        result => Ok(result?),
    }
}

/// Writes an escaped line to standard error.
pub fn note(text: &str) {
    writeln!(io::stderr(), "{}", harmless(text)).ok();
}

/// Returns whether standard output is a terminal that supports escape sequences.
pub fn is_terminal() -> bool {
    takes_escapes(&io::stdout())
}

/// Returns whether the stream is a terminal that acts on ANSI escape codes. A Windows console must first be asked to.
pub fn takes_escapes(stream: &impl IsTerminal) -> bool {
    let is_dumb = env::var_os("TERM").is_some_and(|name| name == "dumb");
    stream.is_terminal() && !is_dumb && anstyle_query::windows::enable_ansi_colors() != Some(false)
}

/// Escapes the characters that could control a terminal, start a new line, or reorder the text.
pub fn harmless(text: &str) -> String {
    let steers = |c: char| {
        c.is_control()
            || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars().map(|c| if steers(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

pub fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Returns the duration in milliseconds, with microsecond precision.
pub fn millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}

/// The reader closed the pipe, as `| head` does. No message is printed for this error.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
struct ReaderGone;

fn tree(lines: &[Line], colour: bool) -> String {
    let mut out = String::new();
    lines.iter().for_each(|line| line.write("", "", colour, &mut out));
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_has_branches_and_its_text_cannot_steer_the_terminal() {
        let hostile = Line::marked(Mark::Bad, "a\x1b[2J\n\u{9b}\u{202e}é").with([Line::new("why")]);
        let lines = [Line::new("root").with([hostile, Line::columns(Mark::Good, &["b", "", "c"])])];
        assert_eq!(tree(&lines, false), "root\n├─ ✗ a\\u{1b}[2J\\n\\u{9b}\\u{202e}é\n│  └─ why\n└─ ✓ b  c\n");
        assert!(tree(&lines, true).ends_with("└─ \x1b[32m✓\x1b[0m b  c\n"));
    }
}
