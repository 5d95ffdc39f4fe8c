//! What the exchange's programs agree on.

use amcell::RequestId;
use amcell::rpc::aio;
use bytemuck::{Pod, Zeroable};

aio::service! {
    pub trait Exchange for ExchangeClient as MessagePack {
        /// What `shares` of a stock cost, in cents, and the process that says so.
        idempotent async fn quote(stock: u64, shares: u64 = 1) -> (u64, u32);
    }
}

pub fn cents(stock: u64, shares: u64) -> u64 {
    (100 + stock % 900).saturating_mul(shares)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Price {
    pub stock: u64,
    /// How many prices the feed had published before this one.
    pub number: u64,
}

pub const SUBSCRIBE: RequestId<()> = RequestId::named("exchange.subscribe");
pub const PRICE: RequestId<Price> = RequestId::named("exchange.price");
