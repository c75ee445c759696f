use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

/// A policy or a setting that cannot be used. The message says why, and what to write instead.
///
/// ```
/// use tickgate::{ErrorKind, Policy};
///
/// let error = "0/s".parse::<Policy>().unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::InvalidPolicy);
/// assert!(error.to_string().contains("`blocked`"));
/// ```
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// Nothing changes it, so a panic cannot leave it half changed.
    source: Option<Arc<AssertUnwindSafe<Box<dyn std::error::Error + Send + Sync>>>>,
}

/// What kind of thing went wrong, from [`Error::kind`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A policy cannot be read, or is outside its algorithm's range.
    InvalidPolicy,
    /// A policy is valid, but this limiter cannot take it.
    IncompatiblePolicy,
    /// A capacity or another setting is out of range.
    InvalidSetting,
    /// The memory for a table could not be allocated.
    OutOfMemory,
    /// The Redis server cannot be reached or used.
    Redis,
    /// The writer of a `save` or the reader of a `restore` failed. The source is its error.
    Io,
    /// Saved state is cut short, damaged, or from a later version.
    InvalidSave,
    /// Saved state is sound, but is for another kind of limiter, key or hasher.
    IncompatibleSave,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            source: None,
        }
    }

    /// Records the error of another library that led to this one.
    pub(crate) fn caused_by(self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self {
            source: Some(Arc::new(AssertUnwindSafe(Box::new(source)))),
            ..self
        }
    }

    /// Puts what was being done in front of the message.
    pub(crate) fn context(self, context: impl fmt::Display) -> Self {
        Self {
            message: format!("{context}: {}", self.message),
            ..self
        }
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind && self.message == other.message
    }
}

impl Eq for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&*self.source.as_ref()?.0)
    }
}

/// Returns an [`Error`] of the given [`ErrorKind`] with a formatted message.
macro_rules! bail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($message)+)))
    };
}
pub(crate) use bail;
