//! Real `redis-server` processes on loopback. `REDIS_SERVER` names another program, such as Valkey.
//!
//! The tests need version 7 or later. Earlier servers lack `--cluster-port`, and let scripts write
//! in spite of `min-replicas-to-write`.

#[allow(dead_code, reason = "only the tests of failures use it")]
pub mod proxy;

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use redis::cluster::ClusterClient;
use tickgate::redis::RedisConnection;
use tokio::net::TcpSocket;

const CONFIG: &str = "server.conf";

pub struct Server {
    pub port: u16,
    options: Vec<String>,
    directory: tempfile::TempDir,
    process: Option<Child>,
    /// Keeps a killed server's port, so that its clients do not reach another test's server.
    reservation: Option<TcpSocket>,
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
}

/// A connection to the cluster that has a node at `url`.
#[allow(dead_code, reason = "not every test file dials a cluster")]
pub fn dial_cluster(url: String) -> RedisConnection {
    let client = ClusterClient::new([url]).unwrap();
    RedisConnection::dial(move || {
        let client = client.clone();
        async move { client.get_async_connection().await }
    })
}

/// Waits for something outside the test's own clock, for at most half a minute.
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(
            start.elapsed() < Duration::from_secs(30),
            "never came about: {what}"
        );
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[allow(dead_code, reason = "each test file uses a part")]
impl Server {
    pub fn new() -> Self {
        Self::with(Vec::new())
    }

    fn with(options: Vec<String>) -> Self {
        let mut server = Self {
            port: free_port(),
            options,
            directory: tempfile::tempdir().unwrap(),
            process: None,
            reservation: None,
        };
        // A sentinel needs a file that it can rewrite.
        std::fs::write(server.directory.path().join(CONFIG), "").unwrap();
        server.start();
        server
    }

    /// A replica that has caught up with `primary`.
    pub fn replica_of(primary: &Self) -> Self {
        primary.run::<()>(&["CONFIG", "SET", "repl-diskless-sync-delay", "0"]);
        let replica = Self::new();
        replica.follow(primary);
        eventually("a replica", || {
            replica.info("master_link_status").as_deref() == Some("up")
        });
        replica
    }

    pub fn follow(&self, primary: &Self) {
        self.run::<()>(&["REPLICAOF", "127.0.0.1", &primary.port.to_string()]);
    }

    /// A sentinel that watches `primary` under `name`, and decides on a failover alone.
    pub fn sentinel(name: &str, primary: &Self) -> Self {
        let sentinel = Self::with(vec!["--sentinel".into()]);
        let port = primary.port.to_string();
        sentinel.run::<()>(&["SENTINEL", "MONITOR", name, "127.0.0.1", &port, "1"]);
        sentinel
    }

    pub fn cluster() -> [Self; 3] {
        let nodes = [(); 3].map(|()| Self::cluster_node());
        Self::join(&nodes);
        nodes
    }

    /// A node that belongs to no cluster until it is given to `join`.
    pub fn cluster_node() -> Self {
        let bus = free_port().to_string();
        let options = ["--cluster-enabled", "yes", "--cluster-port", &bus];
        Self::with(options.map(String::from).into())
    }

    /// Makes a cluster in which each node has a third of the slots, in order.
    pub fn join(nodes: &[Self; 3]) {
        let thirds = [["0", "5460"], ["5461", "10922"], ["10923", "16383"]];
        let (port, bus) = (nodes[0].port.to_string(), &nodes[0].options[3]);
        for (node, [first, last]) in nodes.iter().zip(thirds) {
            node.run::<()>(&["CLUSTER", "ADDSLOTSRANGE", first, last]);
            node.run::<()>(&["CLUSTER", "MEET", "127.0.0.1", &port, bus]);
        }
        let is_up = |node: &Self| {
            let info = node.run::<String>(&["CLUSTER", "INFO"]);
            info.contains("cluster_state:ok") && info.contains("cluster_slots_ok:16384")
        };
        eventually("a cluster", || nodes.iter().all(is_up));
    }

    pub fn start(&mut self) {
        self.reservation = None;
        let program = std::env::var_os("REDIS_SERVER").unwrap_or("redis-server".into());
        let mut command = Command::new(program);
        command
            .args([CONFIG, "--bind", "127.0.0.1", "--save", ""])
            .args(["--port", &self.port.to_string()])
            .args(&self.options);
        self.process = Some(
            command
                .current_dir(&self.directory)
                .stdout(Stdio::null())
                .spawn()
                .expect("redis-server is installed"),
        );
        eventually("a server", || self.connect().is_ok());
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().and_then(|()| process.wait()).unwrap();
            let socket = TcpSocket::new_v4().unwrap();
            socket.set_reuseaddr(true).unwrap();
            self.reservation = socket
                .bind(([127, 0, 0, 1], self.port).into())
                .ok()
                .map(|()| socket);
        }
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    fn connect(&self) -> redis::RedisResult<redis::Connection> {
        redis::Client::open(self.url())?.get_connection()
    }

    /// A field of `INFO`.
    pub fn info(&self, field: &str) -> Option<String> {
        self.run::<redis::InfoDict>(&["INFO", "everything"])
            .get(field)
    }

    pub fn run<T: redis::FromRedisValue>(&self, command: &[&str]) -> T {
        redis::cmd(command[0])
            .arg(&command[1..])
            .query(&mut self.connect().unwrap())
            .unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
