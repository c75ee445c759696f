//! Real `redis-server` processes on loopback.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

pub struct Server {
    pub port: u16,
    options: Vec<String>,
    directory: tempfile::TempDir,
    process: Option<Child>,
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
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
        };
        server.start();
        server
    }

    pub fn cluster() -> [Self; 3] {
        let node = || {
            Self::with(
                [
                    "--cluster-enabled",
                    "yes",
                    "--cluster-port",
                    &free_port().to_string(),
                ]
                .map(String::from)
                .into(),
            )
        };
        let nodes = [node(), node(), node()];
        for (node, slots) in
            nodes
                .iter()
                .zip([["0", "5460"], ["5461", "10922"], ["10923", "16383"]])
        {
            node.run::<()>(&["CLUSTER", "ADDSLOTSRANGE", slots[0], slots[1]]);
            node.run::<()>(&[
                "CLUSTER",
                "MEET",
                "127.0.0.1",
                &nodes[0].port.to_string(),
                &nodes[0].options[3],
            ]);
        }
        let is_up = |node: &Self| {
            node.run::<String>(&["CLUSTER", "INFO"])
                .contains("cluster_state:ok")
        };
        eventually("a cluster", || nodes.iter().all(is_up));
        nodes
    }

    pub fn start(&mut self) {
        let mut command = Command::new("redis-server");
        command
            .args([
                "--bind",
                "127.0.0.1",
                "--save",
                "",
                "--port",
                &self.port.to_string(),
            ])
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
        }
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    fn connect(&self) -> redis::RedisResult<redis::Connection> {
        redis::Client::open(self.url())?.get_connection()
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
