//! The demo, and what the harness tells a user whose machine cannot run it.

use crate::{demo, harness::sandbox::cure_for_namespaces};

pub fn the_demo_works() {
    demo::demo();
}

pub fn a_restriction_on_user_namespaces_is_named() {
    let ubuntu = |name: &str| (name == "kernel.apparmor_restrict_unprivileged_userns").then(|| "1\n".to_owned());
    assert!(cure_for_namespaces(false, ubuntu).contains("sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0"));
    assert!(cure_for_namespaces(true, ubuntu).contains("SYS_ADMIN"));
}
