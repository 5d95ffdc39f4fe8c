//! The collective by which a job joins: it finds which ranks share a host, and what all of them allow.
//!
//! Launchers deal ranks out in runs, so the messages stay short however many ranks there are.

use super::line::{Line, Sends};
use super::moving::children;
use super::runs::{Run, blocks_of, hosts_of};
use crate::job::error::{Error, Result};

/// What all ranks allow, or one.
#[derive(Clone, Copy)]
pub(in crate::job) struct Terms {
    pub message_bytes: usize,
    pub shares_memory: bool,
}

impl Line {
    /// Returns the number of each member's host, and the terms of all. The first element of each message has
    /// the terms.
    pub(in crate::job) async fn lay_out(&self, host: u64, own: Terms) -> Result<(Vec<u32>, Terms)> {
        let malformed = || Error::Mismatch("they describe the job in different ways".into());
        let mut runs: Vec<Run> =
            vec![[own.message_bytes as u64, own.shares_memory.into()], [1, host]];
        for child in children(self.rank, self.size) {
            let theirs = self.receive::<Run>(child).await?;
            let (terms, theirs) = theirs.split_first().ok_or_else(malformed)?;
            runs[0] = [0, 1].map(|index| runs[0][index].min(terms[index]));
            for &[count, host] in theirs {
                match runs.last_mut().filter(|last| last[1] == host) {
                    Some(last) => last[0] = last[0].saturating_add(count),
                    None => runs.push([count, host]),
                }
            }
        }
        let blocks = if self.rank == 0 {
            blocks_of(&runs)
        } else {
            let parent = self.rank & (self.rank - 1);
            self.send(parent, &runs).await;
            self.receive(parent).await?
        };
        let mut sends = Sends::default();
        for child in children(self.rank, self.size).rev() {
            self.start_send(&mut sends, child, &blocks).await;
        }
        self.finish(sends).await;
        let (&[message_bytes, shares_memory, _], blocks) =
            blocks.split_first().ok_or_else(malformed)?;
        let terms =
            Terms { message_bytes: message_bytes as usize, shares_memory: shares_memory == 1 };
        Ok((hosts_of(blocks, self.size).ok_or_else(malformed)?, terms))
    }
}
