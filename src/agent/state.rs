//! The state directory. Its format is in `docs/reference/agent.md`, and later releases must keep reading it.

use std::{
    collections::BTreeMap,
    fs::{self, File, TryLockError},
    io::{self, Write},
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use vpc_auth::{proof::PrivateKey, trust::Trust};
use vpc_platform::{files, text_file};
use vpc_protocol::control::Settings;
use vpc_types::{address::Ranges, domain::DomainPattern};

use super::control::Learned;
use crate::domains::StoredNames;

const KEY_FILE: &str = "private.key";
const TRUST_FILE: &str = "trust.json";
const NETWORK_FILE: &str = "network.json";
const ADDRESSES_FILE: &str = "addresses.json";
const NAMES_FILE: &str = "routed-names.json";
const PATTERNS_FILE: &str = "accepted-names.json";
const RELAYS_FILE: &str = "relays.json";

/// The last resolved addresses of relays and proxies, by `host:port`.
pub type KnownAddresses = BTreeMap<String, Vec<SocketAddr>>;

pub struct State {
    trust: Trust,
    is_trust_stored: bool,
    dir: PathBuf,
    /// The directory is locked, since two agents with one key would keep replacing each other at the relay.
    _lock: File,
}

/// The network's last known ranges and DNS settings. A restarted sidecar is its pod's only DNS server before it has
/// joined, and needs them to know which names it may forward.
#[derive(Serialize, Deserialize)]
pub struct LastNetwork {
    pub ranges: Ranges,
    pub dns: Settings,
}

impl State {
    pub fn open(dir: &Path) -> anyhow::Result<Self> {
        let lock =
            files::ensure_private_dir(dir).and_then(|()| files::open_lock(dir)).with_context(|| unusable(dir))?;
        // Other errors are ignored, since some network file systems do not support locks.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            bail!(
                "another agent uses the state directory {}: wait until it has stopped, or give each its own --state-dir",
                dir.display()
            );
        }
        Ok(Self { trust: read_trust(dir)?, is_trust_stored: true, dir: dir.to_owned(), _lock: lock })
    }

    /// Returns the member's key, and makes one if there is none.
    pub fn key(&self) -> anyhow::Result<PrivateKey> {
        if self.dir.join(KEY_FILE).try_exists().with_context(|| unusable(&self.dir))? {
            return read_key(&self.dir);
        }
        let key = PrivateKey::generate();
        write(&self.dir, KEY_FILE, &format!("{}\n", key.encode())).with_context(|| unusable(&self.dir))?;
        Ok(key)
    }

    pub fn last_network(&self) -> Option<LastNetwork> {
        self.read(NETWORK_FILE)
    }

    pub fn set_last_network(&self, network: &LastNetwork) -> anyhow::Result<()> {
        self.update(NETWORK_FILE, network)
    }

    pub fn relay_addresses(&self) -> KnownAddresses {
        self.read(ADDRESSES_FILE).unwrap_or_default()
    }

    pub fn set_relay_addresses(&self, known: &KnownAddresses) -> anyhow::Result<()> {
        self.update(ADDRESSES_FILE, known)
    }

    pub fn learned_relays(&self) -> Learned {
        learned_relays(&self.dir)
    }

    pub fn set_learned_relays(&self, learned: &Learned) -> anyhow::Result<()> {
        self.update(RELAYS_FILE, learned)
    }

    pub fn routed_names(&self) -> StoredNames {
        self.read(NAMES_FILE).unwrap_or_default()
    }

    pub fn set_routed_names(&self, names: &StoredNames) -> anyhow::Result<()> {
        self.update(NAMES_FILE, names)
    }

    /// Returns the names that other members routed for this one.
    pub fn accepted_names(&self) -> Vec<DomainPattern> {
        self.read(PATTERNS_FILE).unwrap_or_default()
    }

    pub fn set_accepted_names(&self, names: &[DomainPattern]) -> anyhow::Result<()> {
        if self.accepted_names() == names { Ok(()) } else { self.update(PATTERNS_FILE, &names.to_vec()) }
    }

    fn read<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        read_json(&self.dir, name, "").ok()?
    }

    /// Writes the file only if it has changed. Most calls change nothing, and a write waits for the disk.
    fn update(&self, name: &str, value: &impl Serialize) -> anyhow::Result<()> {
        let text = serde_json::to_string(value)?;
        if fs::read_to_string(self.dir.join(name)).ok().as_ref() != Some(&text) {
            write(&self.dir, name, &text)?;
        }
        Ok(())
    }

    pub fn trust(&self) -> &Trust {
        &self.trust
    }

    /// Sets which CAs to trust. The change applies to this process even if it cannot be written to disk.
    pub fn set_trust(&mut self, trust: Trust, ca_file: &str) -> anyhow::Result<()> {
        self.is_trust_stored &= trust == self.trust;
        self.trust = trust;
        if !self.is_trust_stored && (self.trust.adds_to(ca_file) || self.dir.join(TRUST_FILE).exists()) {
            write(&self.dir, TRUST_FILE, &serde_json::to_string(&self.trust)?)?;
            self.is_trust_stored = true;
        }
        Ok(())
    }
}

fn unusable(dir: &Path) -> String {
    format!("cannot use the state directory {}; pass another --state-dir", dir.display())
}

pub fn read_key(dir: &Path) -> anyhow::Result<PrivateKey> {
    let path = dir.join(KEY_FILE);
    let key = text_file::read(&path).and_then(|text| PrivateKey::decode(&text));
    key.with_context(|| format!("cannot read {}; restore it, or delete it to join with a new address", path.display()))
}

/// A damaged file is an error, since running without it would trust revoked certificates again.
pub fn read_trust(dir: &Path) -> anyhow::Result<Trust> {
    Ok(read_json(dir, TRUST_FILE, "restore it, or delete it and pass the current --ca-file or link")?
        .unwrap_or_default())
}

pub fn learned_relays(dir: &Path) -> Learned {
    read_json(dir, RELAYS_FILE, "").ok().flatten().unwrap_or_default()
}

/// Returns `None` if there is no such file. `cure` ends the error for one that cannot be read.
pub fn read_json<T: DeserializeOwned>(dir: &Path, name: &str, cure: &str) -> anyhow::Result<Option<T>> {
    let path = dir.join(name);
    match text_file::read(&path).and_then(|text| Ok(serde_json::from_str(&text)?)) {
        Err(error) if error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::NotFound) => {
            Ok(None)
        }
        read => read.map(Some).with_context(|| format!("cannot read {}; {cure}", path.display())),
    }
}

pub fn remove(dir: &Path, name: &str) -> anyhow::Result<()> {
    let path = dir.join(name);
    match fs::remove_file(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot delete {}", path.display())),
    }
}

/// Replaces a file atomically: a crash leaves the old file or the new one, never a part of either.
pub fn write(dir: &Path, name: &str, text: &str) -> io::Result<()> {
    let draft = dir.join(format!("{name}.new"));
    fs::remove_file(&draft).ok();
    let mut file = files::create_private_file(&draft)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    drop(file);
    fs::rename(draft, dir.join(name))?;
    files::sync_dir(dir)
}

#[cfg(test)]
mod tests {
    use vpc_auth::certificates::Authorities;
    use vpc_types::key::sha256_hex;

    use super::*;

    #[test]
    fn the_key_is_private_lasts_and_serves_one_agent_at_a_time() {
        let dir = tempfile::tempdir().unwrap();
        let first = State::open(dir.path()).unwrap();
        let key = first.key().unwrap().public();
        let private = files::create_private_file(&dir.path().join("other")).unwrap().metadata().unwrap();
        assert_eq!(fs::metadata(dir.path().join(KEY_FILE)).unwrap().permissions(), private.permissions());
        assert!(State::open(dir.path()).err().unwrap().to_string().contains("another agent"));
        drop(first);
        assert_eq!(State::open(dir.path()).unwrap().key().unwrap().public(), key);
    }

    #[test]
    fn a_stored_key_opens_and_a_damaged_one_is_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("private.key");
        // This is Alice's key pair from RFC 7748, section 6.1.
        fs::write(&path, "dwdtCnMYpX08FsFyUbJmRd9ML4frwJkqsXf7pR25LCo=\r\n").unwrap();
        assert_eq!(
            State::open(dir.path()).unwrap().key().unwrap().public().to_string(),
            "hSDwCYkwp1R0i33ctD73Wg2/Og0mOBr066SpjqqbTmo="
        );
        fs::write(&path, "damaged").unwrap();
        assert!(State::open(dir.path()).unwrap().key().err().unwrap().to_string().contains("restore it"));
        assert_eq!(fs::read_to_string(path).unwrap(), "damaged");
    }

    #[test]
    fn a_trust_file_with_only_a_bundle_opens_and_a_damaged_one_is_reported() {
        let dir = tempfile::tempdir().unwrap();
        let [file, bundle] = [0, 1].map(|day| {
            let (mut authorities, days) = (Authorities::default(), time::Duration::days);
            authorities.rotate(time::OffsetDateTime::now_utc() + days(day), days(1000)).unwrap();
            authorities.stored().certificate
        });
        let stored = serde_json::json!({"caFileSha256": sha256_hex(file.as_bytes()), "bundle": bundle});
        fs::write(dir.path().join("trust.json"), stored.to_string()).unwrap();
        assert_eq!(State::open(dir.path()).unwrap().trust().anchors(&file).pem(), bundle);
        fs::write(dir.path().join("trust.json"), "damaged").unwrap();
        assert!(State::open(dir.path()).err().unwrap().to_string().contains("trust.json; restore it"));
    }
}
