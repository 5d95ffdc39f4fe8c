//! The primitives that `snow` is given. Its own do not wipe their keys, and draw on randomness that
//! a simulation cannot seed.

use snow::Error;
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, DefaultResolver};
use snow::types::{Cipher, Dh, Hash, Random};
use x25519_dalek::{PublicKey, StaticSecret};
use zeroize::Zeroizing;

use crate::key::Secret;

pub(super) struct Resolver {
    pub ephemeral: Option<Secret>,
}

impl CryptoResolver for Resolver {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        Some(Box::new(OneDraw(self.ephemeral.clone())))
    }

    fn resolve_dh(&self, _: &DHChoice) -> Option<Box<dyn Dh>> {
        Some(Box::new(X25519 { secret: [0; 32].into(), public: [0; 32].into() }))
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn Hash>> {
        DefaultResolver.resolve_hash(choice)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn Cipher>> {
        Some(Box::new(Wiped(DefaultResolver.resolve_cipher(choice)?)))
    }
}

/// Gives its bytes once, as a handshake has one ephemeral key on each side.
struct OneDraw(Option<Secret>);

impl Random for OneDraw {
    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        let secret =
            self.0.take().filter(|it| it.bytes().len() == bytes.len()).ok_or(Error::Rng)?;
        bytes.copy_from_slice(secret.bytes());
        Ok(())
    }
}

struct X25519 {
    secret: StaticSecret,
    public: PublicKey,
}

impl Dh for X25519 {
    fn name(&self) -> &'static str {
        "25519"
    }

    fn pub_len(&self) -> usize {
        32
    }

    fn priv_len(&self) -> usize {
        32
    }

    fn set(&mut self, secret: &[u8]) {
        self.secret = <[u8; 32]>::try_from(secret).expect("snow has checked its length").into();
        self.public = (&self.secret).into();
    }

    fn generate(&mut self, random: &mut dyn Random) -> Result<(), Error> {
        let mut secret = Zeroizing::new([0; 32]);
        random.try_fill_bytes(&mut *secret).map(|()| self.set(&*secret))
    }

    fn pubkey(&self) -> &[u8] {
        self.public.as_bytes()
    }

    fn privkey(&self) -> &[u8] {
        self.secret.as_bytes()
    }

    /// Refuses a public key of low order, which anyone could pose as.
    fn dh(&self, public: &[u8], out: &mut [u8]) -> Result<(), Error> {
        let public = public.first_chunk::<32>().ok_or(Error::Dh)?;
        let shared = self.secret.diffie_hellman(&(*public).into());
        out[..32].copy_from_slice(shared.as_bytes());
        if shared.was_contributory() { Ok(()) } else { Err(Error::Dh) }
    }
}

/// A cipher whose key is overwritten when it is dropped.
struct Wiped(Box<dyn Cipher>);

impl Cipher for Wiped {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn set(&mut self, key: &[u8; 32]) {
        self.0.set(key);
    }

    fn encrypt(&self, nonce: u64, data: &[u8], plain: &[u8], out: &mut [u8]) -> usize {
        self.0.encrypt(nonce, data, plain, out)
    }

    fn decrypt(
        &self,
        nonce: u64,
        data: &[u8],
        text: &[u8],
        out: &mut [u8],
    ) -> Result<usize, Error> {
        self.0.decrypt(nonce, data, text, out)
    }
}

impl Drop for Wiped {
    fn drop(&mut self) {
        self.0.set(&[0; 32]);
        std::hint::black_box(&mut self.0);
    }
}
