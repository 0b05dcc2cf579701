//! The state directory. Its format is in `docs/agent.md`, and later releases must keep reading it.

use std::{
    fs::{self, DirBuilder, File, OpenOptions, TryLockError},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};

use crate::{
    auth::{proof::PrivateKey, tls},
    overlay::key::sha256_hex,
    process::text_file,
};

const KEY_FILE: &str = "private.key";
const TRUST_FILE: &str = "trust.json";

pub struct State {
    pub key: PrivateKey,
    dir: PathBuf,
    /// Two agents with one key would keep replacing each other.
    _lock: File,
}

/// Authorities that a relay has told us of.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Trust {
    /// The `--ca-file` that vouched for them. Under another one they count for nothing.
    ca_file_sha256: String,
    bundle: String,
}

impl State {
    pub fn open(dir: &Path) -> anyhow::Result<Self> {
        let unusable = || format!("cannot use the state directory {}; pass another --state-dir", dir.display());
        DirBuilder::new().recursive(true).mode(0o700).create(dir).with_context(unusable)?;
        let lock = File::open(dir).with_context(unusable)?;
        // Some network file systems have no locks, which is no reason not to run.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            bail!("another agent uses the state directory {}: give each its own --state-dir", dir.display());
        }
        let path = dir.join(KEY_FILE);
        let key = if path.try_exists().with_context(unusable)? {
            let key = text_file::read(&path).and_then(|text| PrivateKey::decode(&text));
            key.with_context(|| {
                format!("cannot read {}; restore it, or delete it to join with a new address", path.display())
            })?
        } else {
            let key = PrivateKey::generate();
            write(dir, KEY_FILE, &format!("{}\n", key.encode())).with_context(unusable)?;
            key
        };
        Ok(Self { key, dir: dir.to_owned(), _lock: lock })
    }

    pub fn learned_trust(&self, ca_file: &str) -> Option<String> {
        let trust: Trust = serde_json::from_str(&text_file::read(&self.dir.join(TRUST_FILE)).ok()?).ok()?;
        let usable =
            trust.ca_file_sha256 == sha256_hex(ca_file.as_bytes()) && tls::client_config(&trust.bundle).is_ok();
        usable.then_some(trust.bundle)
    }

    pub fn learn_trust(&self, ca_file: &str, bundle: String) -> anyhow::Result<()> {
        if self.learned_trust(ca_file).as_deref().unwrap_or(ca_file) != bundle {
            tls::client_config(&bundle)?;
            let trust = Trust { ca_file_sha256: sha256_hex(ca_file.as_bytes()), bundle };
            write(&self.dir, TRUST_FILE, &serde_json::to_string(&trust)?)?;
        }
        Ok(())
    }
}

/// A crash leaves the old file or the new one, never a part of either.
fn write(dir: &Path, name: &str, text: &str) -> io::Result<()> {
    let draft = dir.join(format!("{name}.new"));
    let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    fs::rename(draft, dir.join(name))?;
    File::open(dir)?.sync_all()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use crate::auth::certificates::tests::authorities;

    #[test]
    fn the_key_is_private_lasts_and_serves_one_agent_at_a_time() {
        let dir = tempfile::tempdir().unwrap();
        let first = State::open(dir.path()).unwrap();
        let key = first.key.public();
        assert_eq!(fs::metadata(dir.path().join(KEY_FILE)).unwrap().permissions().mode() & 0o777, 0o600);
        assert!(State::open(dir.path()).err().unwrap().to_string().contains("another agent"));
        drop(first);
        assert_eq!(State::open(dir.path()).unwrap().key.public(), key);
    }

    #[test]
    fn a_stored_key_opens_and_a_damaged_one_is_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("private.key");
        // Alice's key pair of RFC 7748, section 6.1.
        fs::write(&path, "dwdtCnMYpX08FsFyUbJmRd9ML4frwJkqsXf7pR25LCo=\r\n").unwrap();
        assert_eq!(
            State::open(dir.path()).unwrap().key.public().to_string(),
            "hSDwCYkwp1R0i33ctD73Wg2/Og0mOBr066SpjqqbTmo="
        );
        fs::write(&path, "damaged").unwrap();
        assert!(State::open(dir.path()).err().unwrap().to_string().contains("restore it"));
        assert_eq!(fs::read_to_string(path).unwrap(), "damaged");
    }

    #[test]
    fn learned_authorities_count_only_under_the_ca_file_that_vouched_for_them() {
        let dir = tempfile::tempdir().unwrap();
        let state = State::open(dir.path()).unwrap();
        let bundle = authorities(time::OffsetDateTime::now_utc()).stored().certificate;
        state.learn_trust("first", bundle.clone()).unwrap();
        assert!(state.learn_trust("first", "nonsense".into()).is_err());
        assert_eq!(state.learned_trust("first"), Some(bundle));
        assert_eq!(state.learned_trust("second"), None);
    }
}
