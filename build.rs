//! Makes the linker put the functions that an agent runs next to each other.
//!
//! Linux maps a program in blocks of 64 KiB or more. Among the other roles' code, an agent's would keep three times its own
//! size resident. `hack/agent-functions.sh` writes the list, and a function that it misses only costs memory.

use std::{env, fs, io, path::Path};

const LIST: &str = "src/bin/agent-functions.txt";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={LIST}");
    let variable = |name| env::var(name).unwrap_or_default();
    // Other linkers than Rust's default ones, such as mold, take no linker script.
    let has_other_linker = !variable("RUSTC_LINKER").is_empty() || variable("CARGO_ENCODED_RUSTFLAGS").contains("link");
    if variable("PROFILE") != "release" || variable("CARGO_CFG_TARGET_OS") != "linux" || has_other_linker {
        return Ok(());
    }
    let sections: String = fs::read_to_string(LIST)?.lines().map(|name| format!(".text*.{name}*\n")).collect();
    let script = Path::new(&variable("OUT_DIR")).join("agent.ld");
    fs::write(&script, format!("SECTIONS {{ .text.agent : {{ *({sections}) }} }} INSERT BEFORE .text;"))?;
    println!("cargo::rustc-link-arg-bin=vpc-dataplane=-T{}", script.display());
    Ok(())
}
