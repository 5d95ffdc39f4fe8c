//! Stopping a deeply nested value before it overflows the stack.

use super::Flaw;

/// How much stack encoding or decoding may take. Only deeply nested values come near it.
pub(super) const MAX_STACK_BYTES: usize = 256 << 10;

/// Where the stack was when the work on a value began.
pub(super) struct Stack(usize);

impl Stack {
    #[inline(always)]
    pub fn here() -> Self {
        let marker = 0_u8;
        Self((&raw const marker).addr())
    }

    /// Fails if there is no room for another level.
    #[inline(always)]
    pub fn descend(&self) -> Result<(), Flaw> {
        if Self::here().0.abs_diff(self.0) > MAX_STACK_BYTES {
            return Err(Flaw::too_deep());
        }
        Ok(())
    }
}
