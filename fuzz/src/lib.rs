//! Joins libFuzzer to the checks in each crate's `fuzz` module. A target runs the check that has its name.

use std::{fs, path::Path};

use vpc_types::fuzz::Target;

const TARGETS: &[&[Target]] = &[
    vpc_api::fuzz::TARGETS,
    vpc_auth::fuzz::TARGETS,
    vpc_command_line::fuzz::TARGETS,
    vpc_manager::fuzz::TARGETS,
    vpc_node::fuzz::TARGETS,
    vpc_oidc::fuzz::TARGETS,
    vpc_platform::fuzz::TARGETS,
    vpc_protocol::fuzz::TARGETS,
    vpc_relay::fuzz::TARGETS,
    vpc_transport::fuzz::TARGETS,
    vpc_types::fuzz::TARGETS,
];

#[macro_export]
macro_rules! target {
    () => {
        libfuzzer_sys::fuzz_target!(init: $crate::seed_corpus(env!("CARGO_BIN_NAME")), |input: &[u8]| {
            ($crate::named(env!("CARGO_BIN_NAME")).check)(input);
        });
    };
}

pub fn named(name: &str) -> &'static Target {
    let mut all = TARGETS.iter().chain(vpc_agent::fuzz::TARGETS).copied().flatten();
    all.find(|target| target.name == name).expect("a check of that name")
}

/// libFuzzer reads the corpus after this has run.
pub fn seed_corpus(name: &str) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(name);
    fs::create_dir_all(&folder).expect("the corpus can be written");
    for (number, example) in (named(name).examples)().iter().enumerate() {
        fs::write(folder.join(format!("example-{number}")), example).expect("the corpus can be written");
    }
}
