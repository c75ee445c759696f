//! Keeps a daily quota across restarts. Type a name on each line, and end with Ctrl-D.
//!
//! ```text
//! cargo run --example persist -- quotas.bin
//! ```

use std::error::Error;
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use tickgate::KeyedLimiter;

/// A crash forgets at most this much.
const SAVE_EVERY: Duration = Duration::from_secs(10);

fn main() -> Result<(), Box<dyn Error>> {
    let path: PathBuf = std::env::args_os()
        .nth(1)
        .ok_or("usage: persist FILE")?
        .into();
    let mut quotas = KeyedLimiter::<str>::new("fixed_window 3/d".parse()?, 10_000)?;
    match File::open(&path) {
        Ok(file) => quotas.restore(file)?,
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(error.into()),
    }

    let (quotas, path) = (&quotas, &path);
    let served = thread::scope(|scope| {
        // Dropping the sender stops the timer.
        let (_running, stopped) = mpsc::channel::<()>();
        scope.spawn(move || {
            while stopped.recv_timeout(SAVE_EVERY) == Err(RecvTimeoutError::Timeout) {
                if let Err(error) = save(quotas, path) {
                    eprintln!("{}: {error}", path.display());
                }
            }
        });
        serve(quotas)
    });
    save(quotas, path)?;
    Ok(served?)
}

fn serve(quotas: &KeyedLimiter<str>) -> io::Result<()> {
    for name in io::stdin().lines() {
        let name = name?;
        match quotas.try_acquire(name.trim(), 1) {
            Ok(grant) => println!("{name}: {} left", grant.remaining()),
            Err(denied) => println!("{name}: {denied}"),
        }
    }
    Ok(())
}

/// Writes beside the file and then renames, so that a crash leaves the old state or the new.
fn save(quotas: &KeyedLimiter<str>, path: &Path) -> Result<(), Box<dyn Error>> {
    let mut draft = path.as_os_str().to_owned();
    draft.push(".new");
    let mut options = OpenOptions::new();
    // The file has the hash's seed, so only its owner may read it.
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let file = options
        .write(true)
        .create(true)
        .truncate(true)
        .open(&draft)?;
    quotas.save(&file)?;
    file.sync_all()?;
    Ok(fs::rename(draft, path)?)
}
