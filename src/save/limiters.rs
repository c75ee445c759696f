//! `save` and `restore` on the public limiters.

use std::any::Any;
use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::io::{Read, Write};

use super::format::{Body, Keying};
use super::reading::Restorer;
use super::sample::SampleKey;
use super::writing::Saver;
use crate::error::{Error, bail};
use crate::keyed::KeyedLimiter;
use crate::limiter::Limiter;
use crate::table::RandomKeyState;

impl Limiter {
    /// Writes what the limiter has used, and its pause, for [`restore`](Self::restore). Other
    /// threads go on deciding meanwhile.
    ///
    /// ```
    /// use tickgate::Limiter;
    ///
    /// let policy = "fixed_window 10/h".parse()?;
    /// let (before, mut file) = (Limiter::new(policy), Vec::new());
    /// before.try_acquire(7)?;
    /// before.save(&mut file)?;
    ///
    /// let after = Limiter::new(policy);
    /// after.restore(&file[..])?;
    /// assert_eq!(after.available(), 3);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the writer fails.
    pub fn save(&self, writer: impl Write) -> Result<(), Error> {
        let (mut saver, cell) = (Saver::new(&self.shared), self.handle().place.cell());
        let limit = cell.and_then(|cell| saver.cell(cell.key, cell));
        saver
            .finish(None, Vec::from_iter(limit), Vec::new())
            .write(writer)
    }

    /// Loads what [`save`](Self::save) wrote. Permits come back for the time since the save.
    ///
    /// The limiter keeps its policy, and usage carries over as in [`set_policy`](Self::set_policy).
    /// If it has been used already, the stricter of the two states holds.
    ///
    /// # Errors
    ///
    /// If the reader fails, or the file is damaged or from a later version. Also if it was saved by
    /// a keyed limiter or under another algorithm. The limiter is then as it was.
    pub fn restore(&self, reader: impl Read) -> Result<(), Error> {
        let body = Body::read(reader)?;
        if body.keying.is_some() {
            bail!(
                IncompatibleSave,
                "the state was saved by a KeyedLimiter; restore it into one"
            );
        }
        let restorer = Restorer::new(&self.shared, &body, |change| self.change(change))?;
        restorer.restore_whole(self.handle(), body);
        Ok(())
    }
}

impl<K: ?Sized, S: BuildHasher + 'static> KeyedLimiter<K, S> {
    /// Writes what each key has used, with its pause and its own policy, for
    /// [`restore`](Self::restore). Other threads go on deciding meanwhile.
    ///
    /// **Keep the file secret.** It has the hash's seed, with which a caller could choose keys that
    /// share another's limit.
    ///
    /// ```
    /// use tickgate::KeyedLimiter;
    ///
    /// let policy = "fixed_window 10/h".parse()?;
    /// let (before, mut file) = (KeyedLimiter::<str>::new(policy, 1000)?, Vec::new());
    /// before.try_acquire("ada", 7)?;
    /// before.save(&mut file)?;
    ///
    /// let mut after = KeyedLimiter::<str>::new(policy, 1000)?;
    /// after.restore(&file[..])?;
    /// assert_eq!(after.available("ada"), 3);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the writer fails.
    pub fn save(&self, writer: impl Write) -> Result<(), Error>
    where
        K: SampleKey,
    {
        self.save_sampled(writer, &K::sample())
    }

    /// As [`Limiter::restore`], for each key. The capacity need not be the same as at the save.
    ///
    /// The default hasher takes on the saved seed, so call this before sharing the limiter.
    ///
    /// # Errors
    ///
    /// As [`Limiter::restore`]. Also if keys now hash differently, or the limiter has keys in use
    /// under another seed. The limiter is then as it was.
    pub fn restore(&mut self, reader: impl Read) -> Result<(), Error>
    where
        K: SampleKey,
    {
        self.restore_sampled(reader, &K::sample())
    }

    /// As [`save`](Self::save), for a key type that is not a [`SampleKey`]. `sample` is any key.
    ///
    /// # Errors
    ///
    /// If the writer fails.
    pub fn save_with_sample<Q: Hash + ?Sized>(
        &self,
        writer: impl Write,
        sample: &Q,
    ) -> Result<(), Error>
    where
        K: Borrow<Q>,
    {
        self.save_sampled(writer, &sample)
    }

    /// As [`restore`](Self::restore), with the key that was given to
    /// [`save_with_sample`](Self::save_with_sample).
    ///
    /// # Errors
    ///
    /// As [`restore`](Self::restore).
    pub fn restore_with_sample<Q: Hash + ?Sized>(
        &mut self,
        reader: impl Read,
        sample: &Q,
    ) -> Result<(), Error>
    where
        K: Borrow<Q>,
    {
        self.restore_sampled(reader, &sample)
    }

    fn seed(&self) -> Option<u128> {
        (&self.hasher as &dyn Any)
            .downcast_ref()
            .map(RandomKeyState::seed)
    }

    fn save_sampled(&self, writer: impl Write, sample: &impl Hash) -> Result<(), Error> {
        let (table, mut saver) = (&self.table, Saver::new(&self.table.shared));
        // A floor rises before its key gives up a slot. So with the keys first, one that is
        // evicted meanwhile is found in its floor.
        let keys = table
            .keys()
            .filter_map(|cell| saver.cell(cell.key, cell))
            .collect();
        let mut floors = Vec::new();
        for (number, cell) in table.floors().enumerate() {
            floors.extend(saver.cell(number as u64, cell));
            for (config, usage) in table.floors.own(number) {
                let now = table.shared.clock.read();
                floors.extend(saver.limit(number as u64, &config, &usage, now));
            }
        }
        let keying = Keying {
            seed: self.seed(),
            sample_hash: self.hasher.hash_one(sample),
            floor_count: table.floors.len() as u32,
        };
        saver.finish(Some(keying), keys, floors).write(writer)
    }

    fn restore_sampled(&mut self, reader: impl Read, sample: &impl Hash) -> Result<(), Error> {
        let body = Body::read(reader)?;
        let Some(keying) = &body.keying else {
            bail!(
                IncompatibleSave,
                "the state was saved by a Limiter; restore it into one"
            );
        };
        let (hasher, floor_count) = (self.hasher_for(keying, sample)?, keying.floor_count);
        let table = &self.table;
        let restorer = Restorer::new(&table.shared, &body, |change| table.change(change))?;
        if let Some((own, saved)) = (&mut self.hasher as &mut dyn Any)
            .downcast_mut()
            .zip(hasher)
        {
            *own = saved;
        }
        restorer.restore_table(table, body, floor_count);
        Ok(())
    }

    /// Checks that keys will hash as they did, and returns the hasher to take on for that, if any.
    fn hasher_for(
        &self,
        keying: &Keying,
        sample: &impl Hash,
    ) -> Result<Option<RandomKeyState>, Error> {
        let other_seed = keying
            .seed
            .filter(|&seed| self.seed().is_some_and(|own| own != seed));
        let hasher = other_seed.map(RandomKeyState::with_seed);
        let sample_hash = match &hasher {
            Some(hasher) => hasher.hash_one(sample),
            None => self.hasher.hash_one(sample),
        };
        if sample_hash != keying.sample_hash {
            bail!(
                IncompatibleSave,
                "keys hash differently than when the state was saved; use the same key type and hasher, and give a hasher of your own the same seed"
            );
        }
        let now = self.table.shared.clock.read();
        let is_in_use = || {
            let holds = self.table.shared.holds.all();
            self.live_keys() > 0
                || self.overflowed_calls() > 0
                || holds.iter().any(|(_, hold)| hold.keeps_shut(now))
        };
        if hasher.is_some() && is_in_use() {
            bail!(
                IncompatibleSave,
                "the limiter has keys in use under another seed, which would be forgiven; restore before the first call"
            );
        }
        Ok(hasher)
    }
}
