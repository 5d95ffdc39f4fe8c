//! Which names in a message its reader has taken for fields and variants of its own.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;

/// Each name is known by its address in the message, as one struct can take what another ignores.
#[derive(Default)]
pub(super) struct TakenNames {
    addresses: RefCell<HashSet<usize>>,
    latest: Cell<Option<usize>>,
}

impl TakenNames {
    pub fn on_name(&self, name: &str) {
        self.latest.set(Some(name.as_ptr().addr()));
        self.addresses.borrow_mut().insert(name.as_ptr().addr());
    }

    /// The latest name stays taken, whatever is ignored next.
    pub fn confirm_latest(&self) {
        self.latest.set(None);
    }

    /// The latest name has turned out to be none of the reader's.
    pub fn ignore_latest(&self) {
        self.latest.take().inspect(|address| _ = self.addresses.borrow_mut().remove(address));
    }

    /// `name` must be a part of the message that has been read.
    #[cfg(feature = "msgpack")]
    pub fn has(&self, name: &str) -> bool {
        self.addresses.borrow().contains(&name.as_ptr().addr())
    }
}
