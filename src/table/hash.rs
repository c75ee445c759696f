//! The default hash of keys: fast, and safe when callers choose the keys.

use std::borrow::Borrow;
use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::sync::Arc;

use polymur_hash::PolymurHash;
use siphasher::sip128::SipHasher13;

/// How many multipliers are worked out ahead. Few keys need more.
const READY: usize = 6;

/// The default hasher of keyed limiters. Each one has its own random 128-bit seed.
///
/// Two keys with the same hash would share a limit. With this hasher, callers who choose their keys
/// cannot arrange that: two different keys of at most n bytes collide with a probability of at most
/// n × 2⁻⁶⁰ + 2⁻⁶⁴, which is about 10⁻¹⁶ for 100 bytes.
///
/// That assumes that whoever chooses the keys sees neither the seed nor any hash, and that the
/// key's [`Hash`] writes different data for different keys, as derived ones do. It is not a
/// cryptographic hash. For one that is, pass [`RandomState`] to
/// [`with_hasher`](crate::KeyedLimiter::with_hasher).
///
/// The bound comes from two steps. First each part of the key becomes a 64-bit number: an integer
/// as it is, and a string by way of [PolymurHash]. Then each number is multiplied by its own secret,
/// and the hash is the high half of the sum. That is multilinear hashing, which
/// [Kaser and Lemire](https://arxiv.org/abs/1202.4961) show to be strongly universal.
///
/// [PolymurHash]: https://github.com/orlp/polymur-hash
///
/// ```
/// use std::hash::BuildHasher;
///
/// let hasher = tickgate::RandomKeyState::new();
/// assert_ne!(hasher.hash_one("ada"), hasher.hash_one("grace"));
/// ```
#[derive(Clone)]
pub struct RandomKeyState(Arc<Secrets>);

/// All that is derived from the seed.
struct Secrets {
    seed: u128,
    bytes: PolymurHash,
    offset: u128,
    /// For the length of the sequence, so that trailing zeros count.
    length: u128,
    multipliers: [u128; READY],
}

/// The seed's `index`-th pseudorandom number.
#[cold]
fn derive(seed: u128, index: u64) -> u128 {
    SipHasher13::new_with_key(&seed.to_le_bytes())
        .hash(&index.to_le_bytes())
        .as_u128()
}

impl RandomKeyState {
    /// With a seed from the operating system.
    pub fn new() -> Self {
        let random = RandomState::new();
        Self::with_seed(u128::from(random.hash_one(0)) << 64 | u128::from(random.hash_one(1)))
    }

    /// With a given seed, which must be as secret and as random as the one from [`new`](Self::new).
    ///
    /// The same seed gives the same hashes in every process and every release of this crate, as
    /// long as the key's [`Hash`] writes the same data. The standard library does not promise that
    /// for its own types across Rust versions or platforms.
    pub fn with_seed(seed: u128) -> Self {
        Self(Arc::new(Secrets {
            seed,
            bytes: PolymurHash::new(derive(seed, u64::MAX)),
            offset: derive(seed, u64::MAX - 1),
            length: derive(seed, u64::MAX - 2),
            multipliers: std::array::from_fn(|index| derive(seed, index as u64)),
        }))
    }

    pub(crate) fn seed(&self) -> u128 {
        self.0.seed
    }
}

impl Default for RandomKeyState {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for RandomKeyState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RandomKeyState").finish_non_exhaustive()
    }
}

impl BuildHasher for RandomKeyState {
    type Hasher = KeyHasher;

    fn build_hasher(&self) -> KeyHasher {
        KeyHasher::new(self.clone())
    }

    /// Borrows the secrets, where [`Self::build_hasher`] has to count a reference to them.
    #[inline]
    fn hash_one<T: Hash>(&self, key: T) -> u64 {
        let mut hasher = KeyHasher::new(self);
        key.hash(&mut hasher);
        hasher.finish()
    }
}

/// The [`Hasher`] that a [`RandomKeyState`] builds.
#[derive(Clone)]
pub struct KeyHasher<S = RandomKeyState> {
    state: S,
    sum: u128,
    length: usize,
}

impl<S> KeyHasher<S> {
    #[inline]
    fn new(state: S) -> Self {
        Self {
            state,
            sum: 0,
            length: 0,
        }
    }
}

impl<S> fmt::Debug for KeyHasher<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyHasher").finish_non_exhaustive()
    }
}

impl<S: Borrow<RandomKeyState>> Hasher for KeyHasher<S> {
    #[inline]
    fn write_u64(&mut self, number: u64) {
        let secrets = &self.state.borrow().0;
        let multiplier = match secrets.multipliers.get(self.length) {
            Some(&ready) => ready,
            None => derive(secrets.seed, self.length as u64),
        };
        self.sum = self
            .sum
            .wrapping_add(multiplier.wrapping_mul(number.into()));
        self.length += 1;
    }

    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.write_u64(self.state.borrow().0.bytes.hash(bytes));
    }

    #[inline]
    fn write_u8(&mut self, number: u8) {
        self.write_u64(number.into());
    }

    #[inline]
    fn write_u16(&mut self, number: u16) {
        self.write_u64(number.into());
    }

    #[inline]
    fn write_u32(&mut self, number: u32) {
        self.write_u64(number.into());
    }

    #[inline]
    fn write_usize(&mut self, number: usize) {
        self.write_u64(number as u64);
    }

    #[inline]
    fn write_u128(&mut self, number: u128) {
        self.write_u64(number as u64);
        self.write_u64((number >> 64) as u64);
    }

    #[inline]
    fn finish(&self) -> u64 {
        let secrets = &self.state.borrow().0;
        let length = secrets.length.wrapping_mul(self.length as u128);
        (self.sum.wrapping_add(length).wrapping_add(secrets.offset) >> 64) as u64
    }
}
