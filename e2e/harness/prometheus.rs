//! A real Prometheus.

use std::{
    path::Path,
    process::Command,
    sync::atomic::{AtomicU16, Ordering},
};

use serde_json::{Value, json};

use super::{
    process::{Process, try_run},
    sandbox::{self, scratch, tool},
    wait,
};

pub struct Prometheus {
    address: String,
    process: Process,
}

impl Prometheus {
    /// Starts Prometheus. Unless `config` says otherwise, it scrapes and evaluates rules every second.
    pub fn start(mut config: Value, rule_files: &[&Path]) -> Self {
        static NEXT: AtomicU16 = AtomicU16::new(19090);
        let port = NEXT.fetch_add(1, Ordering::Relaxed);
        if config["global"].is_null() {
            config["global"] = json!({"scrape_interval": "1s", "evaluation_interval": "1s"});
        }
        config["rule_files"] = json!(rule_files);
        let address = format!("127.0.0.1:{port}");
        let mut command = Command::new(tool("prometheus"));
        command.current_dir(scratch()).args([
            format!("--config.file={}", sandbox::write(&format!("prometheus-{port}.json"), config.to_string())),
            format!("--storage.tsdb.path=prometheus-{port}"),
            format!("--web.listen-address={address}"),
        ]);
        let mut prometheus = Self { address, process: Process::start("prometheus", &mut command) };
        wait::until("Prometheus", || {
            assert!(prometheus.process.is_running(), "Prometheus has ended");
            prometheus.get("/-/ready", &[]).is_ok()
        });
        prometheus
    }

    /// Returns an instant query's samples, each like `{"metric": {"job": "relay"}, "value": [1700000000.1, "1"]}`.
    #[track_caller]
    pub fn query(&self, expression: &str) -> Vec<Value> {
        let answer = self.get("/api/v1/query", &["--data-urlencode", &format!("query={expression}")]).unwrap();
        let mut answer: Value = serde_json::from_str(&answer).unwrap();
        assert_eq!(answer["status"], "success", "{expression}: {}", answer["error"]);
        serde_json::from_value(answer["data"]["result"].take()).unwrap()
    }

    fn get(&self, path: &str, arguments: &[&str]) -> Result<String, String> {
        let mut curl = Command::new("curl");
        curl.args(["--disable", "--silent", "--show-error", "--max-time", "30"]).args(arguments);
        // Queries omit `--fail`, because the response body explains why a query was rejected.
        if arguments.is_empty() {
            curl.arg("--fail");
        }
        try_run(curl.arg(format!("http://{}{path}", self.address)))
    }
}
