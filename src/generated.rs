//! Writes the files that are generated from the code (`make generate`), and fails when they have drifted.

mod crds;
mod reference;
