//! The collective by which a job joins: it finds which ranks share a host, and what all of them allow.
//!
//! Launchers deal ranks out in runs, so the messages stay short however many ranks there are.

use std::collections::HashMap;

use super::line::{Line, Sends};
use super::moving::children;
use crate::job::error::{Error, Result};

/// What all ranks allow, or one.
#[derive(Clone, Copy)]
pub(in crate::job) struct Terms {
    pub message_bytes: usize,
    pub shares_memory: bool,
}

/// So many ranks in a row, on the host with this ID.
type Run = [u64; 2];
/// So many ranks on each of so many hosts in turn, from the host with this number on.
type Block = [u32; 3];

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

fn blocks_of(runs: &[Run]) -> Vec<Block> {
    let (mut numbers, mut blocks) = (HashMap::new(), Vec::<Block>::new());
    for &[count, host] in &runs[1..] {
        let next = numbers.len() as u32;
        let (count, number) = (count as u32, *numbers.entry(host).or_insert(next));
        match blocks.last_mut() {
            Some([each, hosts, first]) if *each == count && *first + *hosts == number => {
                *hosts += 1
            }
            _ => blocks.push([count, 1, number]),
        }
    }
    [&[[runs[0][0] as u32, runs[0][1] as u32, 0]], &blocks[..]].concat()
}

/// `None` unless the blocks have so many ranks, and number the hosts in the order of their first ranks.
fn hosts_of(blocks: &[Block], ranks: usize) -> Option<Vec<u32>> {
    let (mut all, mut next) = (Vec::with_capacity(ranks), 0);
    for &[each, hosts, first] in blocks {
        let count = (each as usize).checked_mul(hosts as usize)?;
        (first <= next && (1..=ranks - all.len()).contains(&count)).then_some(())?;
        all.extend(
            (first..first + hosts).flat_map(|host| std::iter::repeat_n(host, each as usize)),
        );
        next = next.max(first + hosts);
    }
    (all.len() == ranks).then_some(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_that_are_dealt_out_in_runs_take_few_words() {
        let runs = Vec::from_iter([[0, 0]].into_iter().chain((0..1000).map(|host| [64, 7 * host])));
        let blocks = blocks_of(&[&runs[..], &[[3, 7]]].concat());
        assert_eq!(blocks[1..], [[64, 1000, 0], [3, 1, 1]]);
        let hosts = hosts_of(&blocks[1..], 64_003).unwrap();
        assert_eq!([63, 64, 63_999, 64_002].map(|rank| hosts[rank]), [0, 1, 999, 1]);
        assert!(hosts_of(&blocks[1..], 64_002).is_none() && hosts_of(&[[1, 1, 1]], 1).is_none());
    }
}
