//! The tower layers of a client or a server. Without the feature `tower`, there are none.

#[cfg(feature = "tower")]
pub(super) use super::tower::{LayerList, Layers};
#[cfg(not(feature = "tower"))]
pub(super) use none::{LayerList, Layers};

#[cfg(not(feature = "tower"))]
mod none {
    use crate::rpc::{CallInfo, Result};

    #[derive(Default)]
    pub struct LayerList {}

    pub struct Layers {}

    impl LayerList {
        pub fn build(self) -> Layers {
            Layers {}
        }
    }

    impl Layers {
        pub fn is_empty(&self) -> bool {
            true
        }

        pub fn around<T, F>(&self, info: CallInfo, run: impl FnOnce(CallInfo) -> F) -> F
        where
            F: Future<Output = Result<T>>,
        {
            run(info)
        }
    }
}
