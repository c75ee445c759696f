//! `ConcurrencyLimiter` against a `DashMap` of tokio semaphores. A call takes an owned permit for a
//! random key and drops it.

use std::hash::{BuildHasher, RandomState};
use std::hint::black_box;
use std::sync::Arc;

use dashmap::DashMap;
use tickgate::ConcurrencyLimiter;
use tokio::sync::Semaphore;

use super::{Contender, Load, Work, thread_counts};

const LIMIT: u32 = 8;

/// Each thread goes through the same keys in an order of its own.
#[inline]
fn pick(keys: u64, thread: usize, number: u64) -> u64 {
    let mixed = (number + ((thread as u64) << 40)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    ((mixed >> 32) * keys) >> 32
}

/// The map is full from the start and never drops an idle key, so a call takes only a read lock.
fn semaphores<S>(load: Load, name: &str, keys: u64) -> Contender
where
    S: BuildHasher + Clone + Default + Send + Sync + 'static,
{
    let build = move || -> DashMap<u64, Arc<Semaphore>, S> {
        let entry = |key| (key, Arc::new(Semaphore::new(LIMIT as usize)));
        (0..keys).map(entry).collect()
    };
    load.contender(name, build, move |map, thread, number| {
        let semaphore = map.get(&pick(keys, thread, number)).unwrap().clone();
        black_box(semaphore.try_acquire_owned()).is_ok()
    })
}

pub fn works() -> Vec<Work> {
    let work = |threads, keys: u64| {
        let load = Load::admit(threads);
        let ours = load.contender(
            "tickgate",
            move || ConcurrencyLimiter::<u64>::new(LIMIT, keys as usize).unwrap(),
            move |slots, thread, number| {
                black_box(slots.try_acquire(&pick(keys, thread, number))).is_ok()
            },
        );
        load.work(
            &format!("in flight, {keys} keys"),
            [
                semaphores::<RandomState>(load, "DashMap of semaphores", keys),
                semaphores::<foldhash::fast::RandomState>(load, "the same with foldhash", keys),
                ours,
            ],
        )
    };
    thread_counts()
        .flat_map(|threads| [1_000, 100_000].map(|keys| work(threads, keys)))
        .collect()
}
