//! Which host each rank is on, in few words.

use std::collections::HashMap;

/// So many ranks in a row, on the host with this ID.
pub(super) type Run = [u64; 2];
/// So many ranks on each of so many hosts in turn, from the host with this number on.
pub(super) type Block = [u32; 3];

/// The first of the `runs` has the terms, and so has the first block.
pub(super) fn blocks_of(runs: &[Run]) -> Vec<Block> {
    let mut numbers = HashMap::new();
    let mut blocks = Vec::<Block>::new();
    for &[count, host] in &runs[1..] {
        let next = numbers.len() as u32;
        let count = count as u32;
        let number = *numbers.entry(host).or_insert(next);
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
pub(super) fn hosts_of(blocks: &[Block], ranks: usize) -> Option<Vec<u32>> {
    let mut all = Vec::with_capacity(ranks);
    let mut next = 0;
    for &[each, hosts, first] in blocks {
        let count = (each as usize).checked_mul(hosts as usize)?;
        if first > next || !(1..=ranks - all.len()).contains(&count) {
            return None;
        }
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
