//! Writes `docs/reference/api.md` and `docs/reference/commands.md` (`make generate`), and fails when they have drifted.

use std::{fs, path::Path};

use clap::{Arg, Command, CommandFactory};
use serde_json::Value;
use vpc_cli::Plugin;
use vpc_command_line::output::list;

use super::crds::definitions;
use crate::{Dataplane, Manager};

#[test]
fn generated_files_match_the_kinds_and_the_flags() {
    for (name, text) in [("docs/reference/api.md", api_page()), ("docs/reference/commands.md", commands_page())] {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(name);
        if std::env::var_os("REGENERATE").is_some() {
            fs::write(&path, &text).unwrap();
        }
        assert!(fs::read_to_string(path).is_ok_and(|found| found == text), "{name}: run `make generate`");
    }
}

fn api_page() -> String {
    let mut index =
        heading("API reference", "src/api") + "| Kind | apiVersion | Scope | Short name |\n|---|---|---|---|\n";
    let mut sections = String::new();
    for definition in definitions() {
        let (spec, version) = (&definition["spec"], &definition["spec"]["versions"][0]);
        let (kind, schema) = (text(&spec["names"]["kind"]), &version["schema"]["openAPIV3Schema"]);
        index += &format!(
            "| [{kind}](#{}) | `{}/{}` | {} | `{}` |\n",
            kind.to_lowercase(),
            text(&spec["group"]),
            text(&version["name"]),
            text(&spec["scope"]),
            text(&spec["names"]["shortNames"][0]),
        );
        sections += &format!("\n## {kind}\n\n{}\n", prose(text(&schema["description"])));
        let rules: String = rules(schema).map(|rule| format!("- {}\n", prose(rule))).collect();
        if !rules.is_empty() {
            sections += &format!("\n{rules}");
        }
        sections += "\n| Field | Type | Description | Checks |\n|---|---|---|---|\n";
        field_rows(schema, "", &mut sections);
    }
    index + &sections
}

fn field_rows(schema: &Value, parent: &str, rows: &mut String) {
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let path = format!("{parent}{name}");
        let is_required = items(&schema["required"]).any(|required| required == name);
        let default = field.get("default").filter(|default| !default.is_object());
        let traits = is_required
            .then(|| "required".to_owned())
            .into_iter()
            .chain(default.map(|value| format!("default `{value}`")));
        let kind = list([type_of(field)].into_iter().chain(traits));
        let mut checks: Vec<_> = bounds(field).chain(rules(field).chain(rules(&field["items"])).map(prose)).collect();
        checks.dedup();
        *rows += &format!("| `{path}` | {kind} | {} | {} |\n", prose(text(&field["description"])), checks.join("; "));
        match field.get("items") {
            Some(item) => field_rows(item, &format!("{path}[]."), rows),
            None => field_rows(field, &format!("{path}."), rows),
        }
    }
}

fn type_of(field: &Value) -> String {
    match (text(&field["type"]), &field["additionalProperties"]) {
        ("array", _) => format!("list of {}", type_of(&field["items"])),
        ("object", values) if values.is_object() => format!("map to {}", type_of(values)),
        ("string", _) if field["format"] == "date-time" => "time".to_owned(),
        _ if field["x-kubernetes-int-or-string"] == true => "integer or string".to_owned(),
        ("", _) => "any".to_owned(),
        (plain, _) => plain.to_owned(),
    }
}

fn bounds(field: &Value) -> impl Iterator<Item = String> {
    let wordings = [
        ("minimum", "at least", ""),
        ("maximum", "at most", ""),
        ("minItems", "entries: at least", ""),
        ("maxItems", "at most", " entries"),
        ("maxProperties", "at most", " entries"),
        ("maxLength", "at most", " characters"),
    ];
    wordings.into_iter().filter_map(|(key, before, after)| Some(format!("{before} {}{after}", field[key].as_f64()?)))
}

fn rules(schema: &Value) -> impl Iterator<Item = &str> {
    items(&schema["x-kubernetes-validations"]).map(|rule| text(&rule["message"]))
}

fn commands_page() -> String {
    let programs = [Plugin::command(), Dataplane::command(), Manager::command()];
    let mut page = heading("Command reference", "the programs' flags");
    page += "A flag overrides its environment variable. Durations are written `40s` or `1m30s`.\n";
    for mut program in programs.map(|program| program.disable_help_subcommand(true)) {
        program.build();
        command_section(&mut program, 2, &mut page);
    }
    page
}

fn command_section(command: &mut Command, level: usize, page: &mut String) {
    let name = command.get_bin_name().unwrap_or(command.get_name()).to_owned();
    let about = command.get_long_about().or(command.get_about()).map(ToString::to_string).unwrap_or_default();
    let usage = command.render_usage().to_string().replace("Usage: ", "").replace("\n       ", "\n");
    *page += &format!(
        "\n{} {name}\n\n{}.\n\n```text\n{usage}\n```\n",
        "#".repeat(level),
        prose(about.trim_end_matches('.'))
    );
    // A program's global flags are listed once, with the program.
    let is_listed = |argument: &&Arg| {
        !["help", "version"].contains(&argument.get_id().as_str()) && (level == 2 || !argument.is_global_set())
    };
    let rows: String = command.get_arguments().filter(is_listed).map(argument_row).collect();
    if !rows.is_empty() {
        *page += &format!("\n| Argument | Variable | Default | Meaning |\n|---|---|---|---|\n{rows}");
    }
    command.get_subcommands_mut().for_each(|subcommand| command_section(subcommand, level + 1, page));
}

fn argument_row(argument: &Arg) -> String {
    let code = |text: &str| if text.is_empty() { String::new() } else { format!("`{}`", text.replace('|', "\\|")) };
    let help = argument.get_help().unwrap_or_else(|| panic!("{argument} has no help")).to_string();
    let (help, described_default) = help.split_once(" [default: ").unwrap_or((&help, ""));
    let takes_values = argument.get_action().takes_values();
    let default = match argument.get_default_values() {
        _ if argument.is_required_set() => "required".to_owned(),
        [value] if takes_values => code(&value.to_string_lossy()),
        _ => prose(described_default.trim_end_matches(']')),
    };
    let choices =
        list(argument.get_possible_values().iter().filter(|_| takes_values).map(|value| code(value.get_name())));
    let choices = if choices.is_empty() { choices } else { format!(". One of {choices}") };
    let short = argument.get_short().map(|short| format!("-{short}, ")).unwrap_or_default();
    let variable = code(&argument.get_env().unwrap_or_default().to_string_lossy());
    format!("| {} | {variable} | {default} | {}{choices} |\n", code(&format!("{short}{argument}")), prose(help))
}

fn heading(title: &str, source: &str) -> String {
    format!("# {title}\n\n<!-- Generated from {source} by `make generate`. Do not edit. -->\n\n")
}

/// On one line, and with nothing that Markdown would take for a cell's end, a tag or emphasis.
fn prose(text: &str) -> String {
    let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    line.replace('|', "\\|").replace('<', "&lt;").replace('*', "\\*")
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
