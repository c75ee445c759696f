//! A TCP proxy on loopback that fails in the ways that a network does.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

pub struct Proxy {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    target: u16,
    is_cut: bool,
    is_silent: bool,
    is_dropped: bool,
    /// The reply to the next request that holds this text is lost.
    doomed: Option<String>,
    lost_replies: usize,
    links: Vec<Arc<Link>>,
}

/// One client's connection, and the proxy's own to the server.
struct Link {
    client: TcpStream,
    server: TcpStream,
    is_silent: AtomicBool,
    loses_reply: AtomicBool,
}

impl Proxy {
    pub fn to(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self {
            port: listener.local_addr().unwrap().port(),
            state: Arc::default(),
        };
        proxy.retarget(target);
        let state = proxy.state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                if state.lock().unwrap().is_dropped {
                    return;
                }
                // The client sees a failure as a connection that closes.
                _ = Link::open(client, &state);
            }
        });
        proxy
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Sends new connections to another port, as a changed DNS record does. Open ones stay.
    pub fn retarget(&self, target: u16) {
        self.state.lock().unwrap().target = target;
    }

    /// Closes each new connection until `restore`.
    pub fn refuse_new(&self) {
        self.state.lock().unwrap().is_cut = true;
    }

    /// Closes every connection, and each new one until `restore`.
    pub fn cut(&self) {
        self.refuse_new();
        let mut state = self.state.lock().unwrap();
        state.links.drain(..).for_each(|link| link.close());
    }

    /// Discards all traffic for ever on every connection, and on each new one until `restore`.
    pub fn go_silent(&self) {
        let mut state = self.state.lock().unwrap();
        state.is_silent = true;
        for link in &state.links {
            link.is_silent.store(true, SeqCst);
        }
    }

    /// Lets new connections work.
    pub fn restore(&self) {
        let mut state = self.state.lock().unwrap();
        (state.is_cut, state.is_silent) = (false, false);
    }

    /// Delivers the next request that holds `text`, and closes its connection in place of the reply.
    pub fn lose_reply_to(&self, text: &str) {
        self.state.lock().unwrap().doomed = Some(text.to_owned());
    }

    pub fn lost_replies(&self) -> usize {
        self.state.lock().unwrap().lost_replies
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.cut();
        self.state.lock().unwrap().is_dropped = true;
        // This wakes the thread that accepts connections, so that it ends.
        _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

impl Link {
    fn open(client: TcpStream, shared: &Arc<Mutex<State>>) -> std::io::Result<()> {
        let mut state = shared.lock().unwrap();
        if state.is_cut {
            return Ok(());
        }
        let server = TcpStream::connect(("127.0.0.1", state.target))?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let link = Arc::new(Self {
            client,
            server,
            is_silent: state.is_silent.into(),
            loses_reply: false.into(),
        });
        for direction in [Self::pass_requests, Self::pass_replies] {
            let (link, shared) = (link.clone(), shared.clone());
            thread::spawn(move || direction(&link, &shared));
        }
        state.links.push(link);
        Ok(())
    }

    fn pass_requests(&self, state: &Mutex<State>) {
        self.copy(&self.client, &self.server, |request| {
            let is_in_request =
                |text: &mut String| String::from_utf8_lossy(request).contains(&**text);
            if state
                .lock()
                .unwrap()
                .doomed
                .take_if(is_in_request)
                .is_some()
            {
                self.loses_reply.store(true, SeqCst);
            }
            true
        });
    }

    fn pass_replies(&self, state: &Mutex<State>) {
        self.copy(&self.server, &self.client, |_| {
            let is_lost = self.loses_reply.load(SeqCst);
            state.lock().unwrap().lost_replies += usize::from(is_lost);
            !is_lost
        });
    }

    /// Copies until either end closes or `may_pass` says no, and then closes both ends.
    fn copy(&self, mut from: &TcpStream, mut to: &TcpStream, may_pass: impl Fn(&[u8]) -> bool) {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let bytes = &buffer[..length];
            if !self.is_silent.load(SeqCst) && (!may_pass(bytes) || to.write_all(bytes).is_err()) {
                break;
            }
        }
        if !self.is_silent.load(SeqCst) {
            self.close();
        }
    }

    fn close(&self) {
        _ = self.client.shutdown(Shutdown::Both);
        _ = self.server.shutdown(Shutdown::Both);
    }
}
