//! Runs `kubectl vpc` through the real kubectl, and captures the output and exit code of commands that may fail.

use std::{
    env,
    ffi::OsString,
    path::Path,
    process::{Command, Stdio},
};

use serde_json::Value;

use super::{cluster::Cluster, sandbox::scratch};

pub const PLUGIN: &str = env!("CARGO_BIN_EXE_kubectl-vpc");

#[derive(Debug)]
pub struct Answer {
    pub code: i32,
    pub output: String,
    pub errors: String,
}

impl Cluster {
    /// Builds a `kubectl vpc` command whose arguments are `line` split at spaces.
    pub fn plugin_command(&self, line: &str) -> Command {
        let mut kubectl = self.kubectl_command(&["vpc"]);
        kubectl.env("PATH", path_with_programs()).current_dir(scratch()).args(line.split(' '));
        kubectl
    }

    pub fn plugin(&self, line: &str) -> Answer {
        Answer::of(&mut self.plugin_command(line))
    }
}

/// Returns `PATH` with the built programs' folder and the scratch folder, where tests add programs, in front.
pub fn path_with_programs() -> OsString {
    let (ours, others) = ([Path::new(PLUGIN).parent().unwrap().to_owned(), scratch()], env::var_os("PATH").unwrap());
    env::join_paths(ours.into_iter().chain(env::split_paths(&others))).unwrap()
}

impl Answer {
    pub fn of(command: &mut Command) -> Self {
        let output = command.stdin(Stdio::null()).output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code().unwrap(), output: text(&output.stdout), errors: text(&output.stderr) }
    }

    /// Returns the first entry of `lines` that no output line matches. An entry lists substrings, separated by ` … `,
    /// that must all occur in one line.
    pub fn lacks<'a>(&self, lines: &[&'a str]) -> Option<&'a str> {
        let all = || self.output.lines().chain(self.errors.lines());
        lines.iter().copied().find(|wanted| !all().any(|line| wanted.split(" … ").all(|part| line.contains(part))))
    }

    #[track_caller]
    pub fn expect(self, code: i32, lines: &[&str]) -> Self {
        assert_eq!((self.code, self.lacks(lines)), (code, None), "in\n{}{}", self.output, self.errors);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.output).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }
}
