//! Runs a real Envoy from its Proxy's Secret, as a user would, and provides gRPC traffic to send through it.

use std::{fs, net::Ipv6Addr, path::PathBuf, thread};

use envoy_types::pb::{
    envoy::service::auth::v3::{
        CheckRequest, CheckResponse,
        authorization_client::AuthorizationClient,
        authorization_server::{Authorization, AuthorizationServer},
    },
    google::rpc,
};
use serde_json::Value;
use tonic::{
    Request, Response, Status,
    transport::{Server, server::TcpIncoming},
};

use super::{
    api::{PROXY, SECRET},
    host::Host,
    process::Process,
    sandbox::{scratch, tool},
    wait,
    world::{World, secret_text},
};

/// A folder with the files of a Proxy's Secret, as a pod would mount them.
pub struct Mount(PathBuf);

impl Mount {
    /// Writes the files, or replaces those that the folder has.
    pub fn of(world: &World, proxy: &str, folder: &str) -> Self {
        let name = format!("vpc-proxy-{proxy}");
        wait::until("the Proxy's credential", || {
            world.get(PROXY, proxy)["status"]["credentials"]["secretRef"]["name"] == name
        });
        let (secret, folder) = (world.get(SECRET, &name), scratch().join(folder));
        fs::create_dir_all(&folder).unwrap();
        for key in ["envoy.json", "run.sh", "xds-ca.json"] {
            fs::write(folder.join("new"), secret_text(&secret, key)).unwrap();
            fs::rename(folder.join("new"), folder.join(key)).unwrap();
        }
        Self(folder)
    }

    pub fn edit(self, change: impl FnOnce(&mut Value)) -> Self {
        let path = self.0.join("envoy.json");
        let mut bootstrap = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        change(&mut bootstrap);
        fs::write(path, bootstrap.to_string()).unwrap();
        self
    }

    pub fn run_script(&self, host: &Host) -> Process {
        let mut command = host.command("bash");
        command.env("ENVOY", tool("envoy")).env("REPLICA_NAME", &host.name).arg(self.0.join("run.sh"));
        Process::start(
            &format!("envoy-{}", host.name),
            command.args(["--concurrency", "1", "--file-flush-interval-msec", "50"]),
        )
    }

    /// Starts Envoy with only the bootstrap file.
    pub fn run_envoy(&self, host: &Host) -> Process {
        let mut command = host.command(tool("envoy"));
        command.args(["--disable-hot-restart", "--concurrency", "1", "--config-path"]).arg(self.0.join("envoy.json"));
        Process::start(&format!("envoy-{}", host.name), &mut command)
    }
}

/// A gRPC server for tests. It implements Envoy's authorization service only because those types are available.
struct Greeter(String);

#[tonic::async_trait]
impl Authorization for Greeter {
    async fn check(&self, _: Request<CheckRequest>) -> Result<Response<CheckResponse>, Status> {
        let status = Some(rpc::Status { message: format!("hello from {}", self.0), ..Default::default() });
        Ok(Response::new(CheckResponse { status, ..Default::default() }))
    }
}

pub const GRPC_PATH: &str = "/envoy.service.auth.v3.Authorization";
pub const GRPC_PORT: u16 = 50051;

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

pub fn serve_grpc(host: &Host) {
    let listener = host.enter(|| std::net::TcpListener::bind((Ipv6Addr::UNSPECIFIED, GRPC_PORT)).unwrap());
    listener.set_nonblocking(true).unwrap();
    let service = AuthorizationServer::new(Greeter(host.name.clone()));
    thread::spawn(move || {
        runtime().block_on(async {
            let incoming = TcpIncoming::from(tokio::net::TcpListener::from_std(listener).unwrap());
            Server::builder().serve_with_incoming(service, incoming).await.unwrap();
        });
    });
}

pub fn call_grpc(url: &str) -> Result<String, String> {
    runtime().block_on(async {
        let mut client = AuthorizationClient::connect(url.to_owned()).await.map_err(|error| error.to_string())?;
        let reply = client.check(CheckRequest::default()).await.map_err(|error| error.to_string())?;
        Ok(reply.into_inner().status.unwrap().message)
    })
}
