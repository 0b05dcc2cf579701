//! Parses flags that are set through environment variables, and names those variables in error messages.

use std::{env, ffi::OsString, sync::OnceLock};

use clap::{Arg, ArgAction, Command, Parser, builder::BoolishValueParser, builder::TypedValueParser, error::ErrorKind};

/// Pairs each flag that was set by an environment variable with that variable's name.
type Sources = Vec<(String, String)>;

static SOURCES: OnceLock<Sources> = OnceLock::new();

/// Parses like `Parser::parse`, but errors name the variables involved. A variable counts as unset if it is empty, or
/// if it gives a switch a false value.
pub fn parse<P: Parser>() -> P {
    parse_from(env::args_os().collect())
}

pub fn parse_from<P: Parser>(words: Vec<OsString>) -> P {
    let mut sources = Sources::new();
    let mut command = with_variables(P::command(), &words, &mut sources);
    SOURCES.get_or_init(|| sources);
    let parsed = command.try_get_matches_from_mut(words).and_then(|matches| P::from_arg_matches(&matches));
    parsed.unwrap_or_else(|error| {
        let text = error.to_string();
        // Only the first paragraph is searched, because the usage text below it lists unrelated flags.
        let (complaint, rest) = text.split_once("\n\n").unwrap_or((&text, ""));
        let named = name_sources(complaint);
        if named == complaint
            || !error.use_stderr()
            || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
        {
            error.exit();
        }
        eprint!("{named}\n\n{rest}");
        std::process::exit(error.exit_code())
    })
}

/// Appends to `message` the environment variables that set the flags it mentions.
pub fn name_sources(message: &str) -> String {
    name_among(message, SOURCES.get().map_or(&[], Vec::as_slice))
}

fn name_among(message: &str, sources: &[(String, String)]) -> String {
    let words: Vec<_> = message.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '-').collect();
    let named = sources.iter().filter(|(flag, _)| words.contains(&flag.as_str()));
    let notes: Vec<_> = named.map(|(flag, variable)| format!("{variable} sets {flag}")).collect();
    if notes.is_empty() { message.to_owned() } else { format!("{message} ({})", notes.join(", ")) }
}

fn with_variables(mut command: Command, words: &[OsString], sources: &mut Sources) -> Command {
    command = command.mut_args(|flag| with_variable(flag, words, sources));
    let names: Vec<_> = command.get_subcommands().map(|below| below.get_name().to_owned()).collect();
    let chosen = names.iter().filter(|name| words.iter().any(|word| word == name.as_str()));
    chosen.fold(command, |command, name| command.mut_subcommand(name, |below| with_variables(below, words, sources)))
}

fn with_variable(flag: Arg, words: &[OsString], sources: &mut Sources) -> Arg {
    let (Some(variable), Some(long)) = (flag.get_env(), flag.get_long()) else { return flag };
    let (Some(value), long) = (env::var_os(variable), format!("--{long}")) else { return flag };
    let (is_switch, boolish) = (matches!(flag.get_action(), ArgAction::SetTrue), BoolishValueParser::new());
    let says_no = is_switch && boolish.parse_ref(&Command::default(), None, &value).is_ok_and(|is_on| !is_on);
    if says_no || value.as_encoded_bytes().trim_ascii().is_empty() {
        return flag.env(None);
    }
    let is_typed = words.iter().any(|word| word.to_string_lossy().split('=').next() == Some(&long));
    let source = (long, variable.to_string_lossy().into_owned());
    sources.extend(Some(source).filter(|source| !is_typed && !sources.contains(source)));
    if is_switch { flag.value_parser(boolish) } else { flag }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_flag_is_traced_to_its_variable() {
        let sources = [("--route".to_owned(), "VPC_ROUTE".to_owned())];
        assert_eq!(name_among("bad '--route <CIDR>'", &sources), "bad '--route <CIDR>' (VPC_ROUTE sets --route)");
        assert_eq!(name_among("pass --route-domain", &sources), "pass --route-domain");
    }
}
