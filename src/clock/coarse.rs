use crate::time::Nanos;

/// Linux's clock that moves once a scheduler tick, and costs a third of the counter to read.
#[derive(Clone, Copy)]
pub(crate) struct Coarse {
    pub tick: Nanos,
}

#[cfg(target_os = "linux")]
impl Coarse {
    const ID: rustix::time::ClockId = rustix::time::ClockId::MonotonicCoarse;

    pub(super) fn new() -> Option<Self> {
        Some(Self {
            tick: Self::nanos(rustix::time::clock_getres(Self::ID)),
        })
    }

    #[inline]
    pub fn read() -> Nanos {
        Self::nanos(rustix::time::clock_gettime(Self::ID))
    }

    #[inline]
    fn nanos(time: rustix::time::Timespec) -> Nanos {
        Nanos(time.tv_sec as u64 * Nanos::SECOND.0 + time.tv_nsec as u64)
    }
}

#[cfg(not(target_os = "linux"))]
impl Coarse {
    pub(super) fn new() -> Option<Self> {
        None
    }

    pub fn read() -> Nanos {
        unreachable!("there is no coarse clock")
    }
}
