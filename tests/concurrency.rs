//! Calls in flight. Futures are polled by hand, so that the order of events is the test's own.

use std::collections::VecDeque;
use std::hash::{BuildHasherDefault, Hasher, RandomState};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use tickgate::{ConcurrencyHandle, ConcurrencyLimiter, ErrorKind, Permit, Reason};

type Slots = ConcurrencyLimiter<u64>;

fn limiter(limit: u32) -> Slots {
    Slots::new(limit, 1_000).unwrap()
}

fn reason(handle: ConcurrencyHandle<'_>) -> Reason {
    handle.try_acquire().unwrap_err().reason()
}

/// A limiter with a call in flight in every slot, for keys below 10,000.
fn full(limit: u32) -> (Slots, Vec<(u64, Permit)>) {
    let slots = Slots::new(limit, 1).unwrap();
    let take = |key| Some((key, slots.try_acquire(&key).ok()?));
    let permits = (0..10_000).filter_map(take).collect();
    (slots, permits)
}

const NEWCOMER: u64 = 10_000;

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

struct Waiting<'a> {
    future: Pin<Box<dyn Future<Output = Permit> + 'a>>,
    woken: Arc<Flag>,
}

impl<'a> Waiting<'a> {
    fn new(handle: ConcurrencyHandle<'a>) -> Self {
        let mut waiting = Self {
            future: Box::pin(handle.acquire()),
            woken: Arc::default(),
        };
        assert!(waiting.poll().is_pending());
        waiting
    }

    /// Each poll has a new waker, as if the future had moved to another task.
    fn poll(&mut self) -> Poll<Permit> {
        self.woken = Arc::default();
        let waker = Waker::from(self.woken.clone());
        self.future.as_mut().poll(&mut Context::from_waker(&waker))
    }

    fn is_woken(&self) -> bool {
        self.woken.0.load(SeqCst)
    }

    #[track_caller]
    fn permit(mut self) -> Permit {
        assert!(self.is_woken());
        match self.poll() {
            Poll::Ready(permit) => permit,
            Poll::Pending => panic!("it was woken with no place"),
        }
    }
}

#[test]
fn a_refusal_names_its_reason_and_no_time() {
    let slots = ConcurrencyLimiter::<String>::new(1, 10).unwrap();
    let _permit = slots.try_acquire("acme").unwrap();
    let denied = slots.try_acquire(&"acme".to_owned()).unwrap_err();
    assert_eq!(denied.reason(), Reason::TooManyInFlight);
    assert_eq!((denied.retry_after(), denied.remaining()), (None, 0));
    assert_eq!(denied.to_string(), "too many calls are in flight");
    assert_eq!((slots.in_flight("acme"), slots.in_flight("other")), (1, 0));
}

#[test]
fn zero_limits_and_capacities_are_errors() {
    let slots = limiter(3);
    for (error, subject) in [
        (Slots::new(0, 1).unwrap_err(), "limit"),
        (Slots::new(1, 0).unwrap_err(), "capacity"),
        (Slots::new(1, usize::MAX).unwrap_err(), "capacity"),
        (slots.set_limit(0).unwrap_err(), "limit"),
        (slots.key(&1).with_limit(0).unwrap_err(), "limit"),
    ] {
        assert_eq!(error.kind(), ErrorKind::InvalidSetting);
        assert!(error.to_string().contains(subject), "{error}");
    }
    assert_eq!(slots.limit(), 3);
}

#[test]
fn a_panic_on_another_thread_frees_the_place() {
    let slots = limiter(1);
    let permit = slots.try_acquire(&1).unwrap();
    let waiting = Waiting::new(slots.key(&1));
    let call = thread::spawn(move || {
        let _permit = permit;
        panic!("the call failed");
    });
    assert!(call.join().is_err());
    drop(waiting.permit());
    assert_eq!(slots.in_flight(&1), 0);
}

#[test]
fn the_last_permit_frees_a_dropped_limiters_memory() {
    let run = || {
        let slots = limiter(1);
        let permit = slots.try_acquire(&1).unwrap();
        drop(slots);
        let freed = allocation_counter::measure(|| drop(permit));
        assert!(freed.bytes_current < -25_000, "{freed:?}");
    };
    run();
    assert_eq!(allocation_counter::measure(run).bytes_current, 0);
}

#[test]
fn idle_keys_take_no_room_and_never_evict_a_busy_one() {
    let slots = Slots::new(1, 10).unwrap();
    let busy: Vec<_> = (0..10).map(|key| slots.try_acquire(&key)).collect();
    let flood = || (10..100_000).for_each(|key| drop(slots.try_acquire(&key).unwrap()));
    assert_eq!(allocation_counter::measure(flood).count_total, 0);
    assert!((0..10).all(|key| reason(slots.key(&key)) == Reason::TooManyInFlight));
    drop(busy);
    assert!((0..10).all(|key| slots.in_flight(&key) == 0));
}

#[test]
fn any_hasher_fits_the_whole_capacity() {
    #[derive(Default)]
    struct Identity(u64);

    impl Hasher for Identity {
        fn write(&mut self, bytes: &[u8]) {
            self.0 = u64::from_ne_bytes(bytes.try_into().unwrap());
        }

        fn finish(&self) -> u64 {
            self.0
        }
    }

    fn fill(hasher: impl std::hash::BuildHasher) {
        let slots = ConcurrencyLimiter::<u64, _>::with_hasher(1, 2_000, hasher).unwrap();
        let permits: Vec<_> = (0..2_000).map(|key| slots.try_acquire(&key)).collect();
        assert!(permits.iter().all(Result::is_ok));
    }
    fill(BuildHasherDefault::<Identity>::default());
    fill(RandomState::new());
}

#[test]
fn a_waiter_that_is_not_polled_keeps_one_place_and_no_more() {
    let slots = limiter(2);
    let key = slots.key(&1);
    let permits = [key.try_acquire(), key.try_acquire()];
    let [stalled, second, third] = [key; 3].map(Waiting::new);
    drop(permits);
    drop(second.permit());
    drop(third.permit());
    let _permit = key.try_acquire().unwrap();
    assert_eq!(key.in_flight(), 2);
    drop(stalled);
    assert_eq!(key.in_flight(), 1);
}

#[test]
fn a_waker_that_owns_a_permit_does_not_deadlock() {
    struct Task(
        #[expect(dead_code, reason = "it is only dropped")] Permit,
        Flag,
    );

    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            self.1.0.store(true, SeqCst);
        }
    }

    let slots = limiter(1);
    let task = Task(slots.try_acquire(&1).unwrap(), Flag::default());
    let (waker, mut future) = (Waker::from(Arc::new(task)), Box::pin(slots.acquire(&1)));
    let first = future.as_mut().poll(&mut Context::from_waker(&waker));
    assert!(first.is_pending());
    let next = Waiting::new(slots.key(&1));
    drop(waker);
    drop(future);
    drop(next.permit());
}

#[test]
fn a_full_table_refuses_new_keys_and_serves_its_own() {
    let (slots, permits) = full(2);
    let denied = slots.try_acquire(&NEWCOMER).unwrap_err();
    assert_eq!(denied.reason(), Reason::TooManyKeys);
    assert_eq!(denied.retry_after(), None);
    let waiting = Waiting::new(slots.key(&NEWCOMER));
    for (key, _) in &permits {
        assert_eq!(slots.try_acquire(key).map(drop).ok(), Some(()));
    }
    assert!(!waiting.is_woken());
}

#[test]
fn the_first_idle_slot_on_its_way_goes_to_the_key_that_waits() {
    let (slots, mut permits) = full(2);
    let [first, second, third] = [slots.key(&NEWCOMER); 3].map(Waiting::new);
    let mut last = 0;
    while !first.is_woken() {
        (last, _) = permits.pop().unwrap();
    }
    let places = [first.permit(), second.permit()];
    assert_eq!((slots.in_flight(&NEWCOMER), slots.in_flight(&last)), (2, 0));
    assert!(!third.is_woken());
    drop(places);
    drop(third.permit());
}

#[test]
fn keys_that_wait_for_room_all_get_it_and_leave_nothing_behind() {
    let (slots, permits) = full(1);
    let wait = |key| Waiting::new(slots.key(&(NEWCOMER + key)));
    let mut waiting: Vec<_> = (0..300).map(wait).collect();
    let room = permits.len();
    waiting.drain(100..150);
    drop(permits);
    while !waiting.is_empty() {
        assert!(waiting[0].is_woken(), "the oldest was passed over");
        drop(waiting.remove(0).permit());
    }
    let again = (0..10_000).filter_map(|key| slots.try_acquire(&key).ok());
    assert_eq!(again.collect::<Vec<_>>().len(), room);
}

#[test]
fn a_blocking_wait_that_runs_out_leaves_the_queue() {
    let (slots, permits) = full(1);
    let busy = permits[0].0;
    for max_wait in [Duration::ZERO, Duration::from_nanos(1)] {
        let wait = |key| slots.acquire_blocking_within(&key, max_wait).unwrap_err();
        assert_eq!(wait(busy).reason(), Reason::TooManyInFlight);
        assert_eq!(wait(NEWCOMER).reason(), Reason::TooManyKeys);
    }
    drop(permits);
    assert_eq!((slots.in_flight(&busy), slots.in_flight(&NEWCOMER)), (0, 0));
}

#[cfg(feature = "tokio")]
#[tokio::test(start_paused = true)]
async fn an_async_wait_ends_at_its_deadline_or_with_a_place() {
    let slots = Arc::new(limiter(1));
    let (permit, start) = (slots.acquire(&1).await, tokio::time::Instant::now());
    let denied = slots.acquire_within(&1, Duration::from_secs(3)).await;
    assert_eq!(denied.unwrap_err().reason(), Reason::TooManyInFlight);
    assert_eq!(start.elapsed(), Duration::from_secs(3));

    let shared = slots.clone();
    let task = tokio::spawn(async move { shared.acquire_within(&1, Duration::MAX).await });
    tokio::task::yield_now().await;
    drop(permit);
    let _permit = task.await.unwrap().unwrap();
    assert_eq!(slots.in_flight(&1), 1);
}

/// One key as a semaphore with a list of waiters, each with its own limit if it has one.
#[derive(Default)]
struct Model<'a> {
    permits: Vec<Permit>,
    served: Vec<Waiting<'a>>,
    queue: VecDeque<(Option<u32>, Waiting<'a>)>,
}

impl Model<'_> {
    fn calls(&self) -> u32 {
        (self.permits.len() + self.served.len()) as u32
    }
}

#[test]
fn calls_waits_cancellations_and_changes_match_a_fair_semaphore() {
    for seed in 0..200 {
        let (mut random, slots) = (fastrand::Rng::with_seed(seed), limiter(2));
        let mut models: [Model<'_>; 3] = Default::default();
        for _ in 0..300 {
            let key = random.u64(..3);
            let (model, own) = (&mut models[key as usize], random.u32(1..12));
            let own = (own < 5).then_some(own);
            let handle = slots.key(&key);
            let handle = own.map_or(handle, |own| handle.with_limit(own).unwrap());
            let is_free = model.queue.is_empty() && model.calls() < own.unwrap_or(slots.limit());
            match random.u8(..10) {
                0..4 => {
                    let permit = handle.try_acquire().ok();
                    assert_eq!(permit.is_some(), is_free, "seed {seed}");
                    match permit {
                        Some(permit) => model.permits.push(permit),
                        None => model.queue.push_back((own, Waiting::new(handle))),
                    }
                }
                4 | 5 => drop(model.permits.pop()),
                6 => drop(model.queue.remove(random.usize(..3))),
                7 => drop(model.served.pop()),
                8 => (model.permits).extend(model.served.pop().map(Waiting::permit)),
                _ => slots.set_limit(random.u32(1..5)).unwrap(),
            }
            for (key, model) in (0..).zip(&mut models) {
                while let Some((own, _)) = model.queue.front()
                    && model.calls() < own.unwrap_or(slots.limit())
                {
                    model.served.push(model.queue.pop_front().unwrap().1);
                }
                assert_eq!(slots.in_flight(&key), model.calls(), "seed {seed}");
                assert!(model.served.iter().all(Waiting::is_woken), "seed {seed}");
                for (_, waiting) in &mut model.queue {
                    assert!(!waiting.is_woken() && waiting.poll().is_pending());
                }
            }
        }
    }
}

#[test]
fn threads_on_a_crowded_table_never_exceed_a_limit_or_lose_a_wake_up() {
    let (slots, mut permits) = full(2);
    let room = permits.len();
    // Nine of the table's eleven rows are on a key's way, so each keeps at least one of these slots.
    permits.truncate(room - 9);
    let going: [AtomicU32; 16] = Default::default();
    let work = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..1_000 {
            let index = random.usize(..going.len());
            let key = slots.key(&(NEWCOMER + index as u64));
            let permit = match random.u8(..3) {
                0 => key.try_acquire().ok(),
                1 => key.acquire_blocking_within(Duration::from_micros(1)).ok(),
                _ => Some(key.acquire_blocking()),
            };
            if permit.is_some() {
                assert!(going[index].fetch_add(1, SeqCst) < 2);
                thread::yield_now();
                going[index].fetch_sub(1, SeqCst);
            }
        }
    };
    thread::scope(|scope| (0..16).for_each(|seed| _ = scope.spawn(move || work(seed))));
    assert!((0..16).all(|index| slots.in_flight(&(NEWCOMER + index)) == 0));
}
