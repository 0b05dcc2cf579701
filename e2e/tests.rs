pub const ALL: &[crate::Scenario] = &[];
