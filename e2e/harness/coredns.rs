//! Runs a real CoreDNS, which answers from a hosts file and logs each query.

use std::{fs, net::IpAddr};

use hickory_proto::rr::RecordType;

use super::{
    host::Host,
    process::Process,
    sandbox::{self, tool},
    traffic::{Over, dns_query},
    wait,
};

pub struct CoreDns {
    process: Process,
    hosts_file: String,
}

impl CoreDns {
    pub fn start(host: &Host, address: IpAddr, names: &[(&str, IpAddr)]) -> Self {
        let hosts_file = sandbox::write(&format!("hosts-{}", host.name), lines(names));
        let config = format!(
            ". {{\n bind {address}\n log\n hosts {hosts_file} {{\n ttl 1\n reload 100ms\n fallthrough\n }}\n forward . 127.0.0.1:5354\n}}\n\
             .:5354 {{\n bind 127.0.0.1\n template ANY ANY {{\n rcode NXDOMAIN\n }}\n}}\n"
        );
        let config = sandbox::write(&format!("Corefile-{}", host.name), config);
        let process =
            Process::start(&format!("coredns-{}", host.name), host.command(tool("coredns")).args(["-conf", &config]));
        process.wait_for_log("CoreDNS-");
        Self { process, hosts_file }
    }

    /// Replaces all names, and waits until the server at `address` gives the first.
    pub fn set(&self, host: &Host, address: IpAddr, names: &[(&str, IpAddr)]) {
        fs::write(&self.hosts_file, lines(names)).unwrap();
        let ask = || dns_query(host, &format!("{address}:53"), Over::Udp, names[0].0, RecordType::A);
        wait::until_eq(Some(names[0].1), || ask().answers.first().and_then(|record| record.data.ip_addr()));
    }

    /// Returns the logged queries that have this text.
    pub fn queries_with(&self, text: &str) -> Vec<String> {
        self.process.lines_with(text)
    }
}

fn lines(names: &[(&str, IpAddr)]) -> String {
    names.iter().map(|(name, address)| format!("{address} {name}\n")).collect()
}
