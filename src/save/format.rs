//! The saved file: a header, a body in Borsh, and a checksum.

use std::io::{self, Read, Write};

use borsh::{BorshDeserialize, BorshSerialize};

use crate::algorithm::Spent;
use crate::error::{Error, ErrorKind, bail};
use crate::time::Nanos;

const MAGIC: [u8; 8] = *b"tickgate";
const VERSION: u32 = 1;
/// The magic, the version and the body's length.
type Header = ([u8; 8], u32, u64);
const HEADER_BYTES: u64 = 20;
/// More than the largest table and its histories take.
const MOST_BYTES: u64 = 1 << 36;

/// Declares a struct that is stored as its fields in order. Borsh's own derive macro would add a
/// dozen crates to every build.
macro_rules! record {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)+ }) => {
        $(#[$doc])*
        pub(super) struct $name { $($(#[$field_doc])* pub $field: $type,)+ }
        record!($name: $($field),+);
    };
    ($name:ident: $($field:tt),+) => {
        impl BorshSerialize for $name {
            fn serialize<W: Write>(&self, writer: &mut W) -> io::Result<()> {
                $(self.$field.serialize(writer)?;)+
                Ok(())
            }
        }

        impl BorshDeserialize for $name {
            fn deserialize_reader<R: Read>(reader: &mut R) -> io::Result<Self> {
                Ok(Self { $($field: BorshDeserialize::deserialize_reader(reader)?,)+ })
            }
        }
    };
}

record!(Nanos: 0);
record!(Spent: until, count);

record!(
    /// All that is saved.
    Body {
        /// `None` for a whole limiter.
        keying: Option<Keying>,
        /// Whether times count from the Unix epoch, or from the zero of the program's own clock.
        is_unix_time: bool,
        saved_at: Nanos,
        /// The last default policy that had a rate.
        default_policy: Option<String>,
        own_policies: Vec<String>,
        pauses: Vec<Pause>,
        keys: Vec<SavedLimit>,
        floors: Vec<SavedLimit>,
    }
);

record!(
    /// How keys were hashed, and shared among floors.
    Keying {
        /// `None` for a hasher other than the default.
        seed: Option<u128>,
        sample_hash: u64,
        floor_count: u32,
    }
);

record!(Pause {
    key: u64,
    until: Nanos,
    forget_at: Nanos,
});

record!(
    /// What a key or a floor has used.
    SavedLimit {
        /// A key's fingerprint, or a floor's number.
        id: u64,
        /// Zero for the default, or a place among the own policies, counted from one.
        policy: u32,
        spent: Vec<Spent>,
    }
);

impl Body {
    pub fn write(&self, mut writer: impl Write) -> Result<(), Error> {
        let mut write = || {
            let length = borsh::object_length(self)?;
            let mut bytes = Vec::with_capacity(HEADER_BYTES as usize + length + 4);
            ((MAGIC, VERSION, length as u64), self).serialize(&mut bytes)?;
            crc32fast::hash(&bytes).serialize(&mut bytes)?;
            writer.write_all(&bytes)?;
            writer.flush()
        };
        write().map_err(|error| io_error("write", error))
    }

    /// Reads no further than the checksum.
    pub fn read(mut reader: impl Read) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        // Memory grows with what is really there, and not with what the file claims.
        let mut read = |bytes: &mut Vec<u8>, wanted: u64| {
            let found = reader.by_ref().take(wanted).read_to_end(bytes);
            if (found.map_err(|error| io_error("read", error))? as u64) < wanted {
                let length = bytes.len();
                bail!(
                    InvalidSave,
                    "the saved state is cut short after {length} bytes"
                );
            }
            Ok(())
        };
        read(&mut bytes, HEADER_BYTES)?;
        let (magic, version, length): Header = borsh::from_slice(&bytes).map_err(damaged)?;
        if magic != MAGIC {
            bail!(InvalidSave, "this is not a limiter's saved state");
        }
        if version != VERSION {
            bail!(
                InvalidSave,
                "the saved state has version {version}, and this tickgate reads version {VERSION}; upgrade it, or start afresh"
            );
        }
        if length > MOST_BYTES {
            return Err(damaged(format_args!("it claims to have {length} bytes")));
        }
        read(&mut bytes, length + 4)?;
        let (checked, checksum) = bytes.split_at(bytes.len() - 4);
        if crc32fast::hash(checked).to_le_bytes() != checksum {
            return Err(damaged("its checksum is wrong"));
        }
        borsh::from_slice(&checked[HEADER_BYTES as usize..]).map_err(damaged)
    }
}

pub(super) fn damaged(why: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::InvalidSave,
        format!("the saved state is damaged: {why}"),
    )
}

fn io_error(verb: &str, error: io::Error) -> Error {
    Error::new(
        ErrorKind::Io,
        format!("cannot {verb} the saved state: {error}"),
    )
    .caused_by(error)
}
