//! Streams and byte pipes that go no faster than their limits allow.

mod io;
mod limits;
mod pacer;
mod portion;
mod stream;

pub use io::ThrottledIo;
pub use limits::Throttle;
pub use stream::ThrottledStream;
