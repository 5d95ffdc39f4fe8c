//! The ways in which a connection can be protected.

use amcell::{Builder, Key, State};

use crate::rig::{Log, logging};

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Mode {
    Open,
    Keyed,
    #[cfg(feature = "encryption")]
    Encrypted,
    #[cfg(feature = "encryption")]
    Identified,
    #[cfg(feature = "encryption")]
    KeyedAndIdentified,
    #[cfg(feature = "encryption")]
    Anonymous,
}

/// The identity of the side with this number.
#[cfg(feature = "encryption")]
pub fn identity(side: u8) -> amcell::Identity {
    amcell::Identity::from_bytes([100 + side; 32])
}

impl Mode {
    pub const ALL: &[Self] = &[
        Self::Open,
        Self::Keyed,
        #[cfg(feature = "encryption")]
        Self::Encrypted,
        #[cfg(feature = "encryption")]
        Self::Identified,
        #[cfg(feature = "encryption")]
        Self::KeyedAndIdentified,
        #[cfg(feature = "encryption")]
        Self::Anonymous,
    ];
    pub const PROTECTED: &[Self] = Self::ALL.split_at(1).1;
    #[cfg(feature = "encryption")]
    pub const ENCRYPTED: &[Self] = Self::ALL.split_at(2).1;

    pub fn any(rng: &mut fastrand::Rng) -> Self {
        Self::ALL[rng.usize(..Self::ALL.len())]
    }

    #[cfg(feature = "encryption")]
    pub fn is_encrypted(self) -> bool {
        self > Self::Keyed
    }

    /// Makes `builder` that of side 0 or 1. Each can call the other. Keys are renewed every 256 cells.
    pub fn apply(self, builder: &mut Builder, side: u8) {
        assert!(side < 2);
        let key = Key::from_bytes([1; 32]);
        match self {
            Self::Open => _ = builder.encrypt(false),
            Self::Keyed => _ = builder.key(key).encrypt(false),
            #[cfg(feature = "encryption")]
            Self::Encrypted => _ = builder.key(key).encrypt(true),
            #[cfg(feature = "encryption")]
            Self::Identified => {
                let other = identity(1 - side).public_key();
                builder.identity(identity(side)).server_key(other);
                builder.clients([other].into_iter().collect());
            }
            #[cfg(feature = "encryption")]
            Self::KeyedAndIdentified => Self::Identified.apply(builder.key(key), side),
            #[cfg(feature = "encryption")]
            Self::Anonymous => _ = builder.encrypt(true),
        }
        builder.epoch_bits(8);
    }

    /// As [`logging`], for side 0 or 1.
    pub fn logging(self, side: u8) -> (Builder, State<Log>) {
        let (mut builder, log) = logging();
        self.apply(&mut builder, side);
        (builder, log)
    }
}
