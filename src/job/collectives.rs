//! The collectives that move data. Each takes a number of rounds logarithmic in the team's size.

use bytemuck::{Pod, cast_slice, pod_collect_to_vec};

use super::error::{Error, Result};
use super::roster::Signature;
use super::team::Team;
use crate::Endpoint;

/// A rank's place in a binomial tree. Its subtree is the next ranks after it, going round.
struct Tree {
    parent: Option<usize>,
    /// Each child with the size of its subtree, nearest first.
    children: Vec<(usize, usize)>,
}

/// Every collective fails as [`Team`] says: with [`Error::Mismatch`], [`Error::RankLost`] or
/// [`Error::Aborted`].
#[allow(clippy::missing_errors_doc)]
impl Team {
    /// Copies `root`'s `values` to all ranks.
    pub fn broadcast<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        root: usize,
        values: &mut [T],
    ) -> Result<()> {
        self.collective(
            endpoint,
            Signature::new::<T>("broadcast", root, values.len()),
            |endpoint| self.spread(endpoint, root, values),
        )
    }

    /// Combines all ranks' `values`, element by element, into those of `root`. The others' stay.
    ///
    /// Operands keep the order of the ranks, and their grouping depends only on the team's size,
    /// so floats give the same bits in every run.
    pub fn reduce<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        root: usize,
        values: &mut [T],
        op: impl Fn(T, T) -> T,
    ) -> Result<()> {
        self.collective(endpoint, Signature::new::<T>("reduce", root, values.len()), |endpoint| {
            self.check_rank(root)?;
            let mut combined = values.to_vec();
            self.combine_at_zero(endpoint, &mut combined, op)?;
            if self.rank == 0 {
                self.send(endpoint, root, cast_slice(&combined))?;
            }
            if self.rank == root {
                values.copy_from_slice(&self.receive_exactly(endpoint, 0, values.len())?);
            }
            Ok(())
        })
    }

    /// As [`reduce`](Self::reduce), with the same result at every rank.
    pub fn all_reduce<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        values: &mut [T],
        op: impl Fn(T, T) -> T,
    ) -> Result<()> {
        self.all_reduce_as("all_reduce", endpoint, values, op)
    }

    /// As [`all_reduce`](Self::all_reduce), for a single value.
    pub fn all_reduce_one<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        mut value: T,
        op: impl Fn(T, T) -> T,
    ) -> Result<T> {
        self.all_reduce(endpoint, std::slice::from_mut(&mut value), op).map(|()| value)
    }

    pub(super) fn all_reduce_as<T: Pod>(
        self,
        name: &str,
        endpoint: &mut Endpoint,
        values: &mut [T],
        op: impl Fn(T, T) -> T,
    ) -> Result<()> {
        self.collective(endpoint, Signature::new::<T>(name, 0, values.len()), |endpoint| {
            self.combine_at_zero(endpoint, values, op)?;
            self.spread(endpoint, 0, values)
        })
    }

    /// Replaces each rank's `values` with the combination of those of rank 0 up to its own.
    pub fn scan<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        values: &mut [T],
        op: impl Fn(T, T) -> T,
    ) -> Result<()> {
        self.collective(endpoint, Signature::new::<T>("scan", 0, values.len()), |endpoint| {
            for distance in self.distances() {
                if self.rank + distance < self.size {
                    self.send(endpoint, self.rank + distance, cast_slice(values))?;
                }
                if let Some(earlier) = self.rank.checked_sub(distance) {
                    let theirs = self.receive_exactly(endpoint, earlier, values.len())?;
                    values
                        .iter_mut()
                        .zip(theirs)
                        .for_each(|(ours, theirs)| *ours = op(theirs, *ours));
                }
            }
            Ok(())
        })
    }

    /// Gives `root` each rank's `values`, which may differ in number. The others get `None`.
    pub fn gather<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        root: usize,
        values: &[T],
    ) -> Result<Option<Vec<Vec<T>>>> {
        self.collective(endpoint, Signature::new::<T>("gather", root, 0), |endpoint| {
            let (tree, mut parts) = (self.tree(root)?, vec![cast_slice(values).to_vec()]);
            for (child, count) in tree.children {
                for _ in 0..count {
                    parts.push(self.receive(endpoint, child)?);
                }
            }
            let Some(parent) = tree.parent else {
                parts.rotate_right(root);
                return Ok(Some(parts.iter().map(|part| typed(part)).collect()));
            };
            parts.iter().try_for_each(|part| self.send(endpoint, parent, part)).map(|()| None)
        })
    }

    /// Gives each rank its one of `root`'s `parts`, which may differ in length. Only `root`'s
    /// parts are read.
    pub fn scatter<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        root: usize,
        parts: &[Vec<T>],
    ) -> Result<Vec<T>> {
        self.collective(endpoint, Signature::new::<T>("scatter", root, 0), |endpoint| {
            let tree = self.tree(root)?;
            let mut ranks = (root..self.size).chain(0..root);
            let mut next = |endpoint: &mut Endpoint| match tree.parent {
                Some(parent) => self.receive(endpoint, parent),
                None => self
                    .check_parts(parts)
                    .map(|()| cast_slice(&parts[ranks.next().unwrap_or(0)]).to_vec()),
            };
            let own = next(endpoint)?;
            for &(child, count) in &tree.children {
                for _ in 0..count {
                    let part = next(endpoint)?;
                    self.send(endpoint, child, &part)?;
                }
            }
            Ok(typed(&own))
        })
    }

    /// Gives every rank all ranks' `values`, end to end in rank order. All give as many.
    pub fn all_gather<T: Pod>(self, endpoint: &mut Endpoint, values: &[T]) -> Result<Vec<T>> {
        self.all_gather_as("all_gather", endpoint, values)
    }

    /// Bruck's algorithm: the run of ranks whose values we hold doubles in each round.
    pub(super) fn all_gather_as<T: Pod>(
        self,
        name: &str,
        endpoint: &mut Endpoint,
        values: &[T],
    ) -> Result<Vec<T>> {
        self.collective(endpoint, Signature::new::<T>(name, 0, values.len()), |endpoint| {
            let mut all = values.to_vec();
            for distance in self.distances() {
                let count = distance.min(self.size - distance) * values.len();
                self.send(
                    endpoint,
                    (self.rank + self.size - distance) % self.size,
                    cast_slice(&all[..count]),
                )?;
                all.extend(self.receive_exactly::<T>(
                    endpoint,
                    (self.rank + distance) % self.size,
                    count,
                )?);
            }
            all.rotate_right(self.rank * values.len());
            Ok(all)
        })
    }

    /// Sends `parts[r]` to rank `r`, and returns what each rank sent here. Lengths may all differ.
    pub fn all_to_all<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        parts: &[Vec<T>],
    ) -> Result<Vec<Vec<T>>> {
        self.collective(endpoint, Signature::new::<T>("all_to_all", 0, parts.len()), |endpoint| {
            self.check_parts(parts)?;
            // Each rank starts with a different neighbour, so that none is swamped.
            for rank in (self.rank + 1..self.size).chain(0..self.rank) {
                self.send(endpoint, rank, cast_slice(&parts[rank]))?;
            }
            let part = |rank: usize| {
                if rank == self.rank {
                    Ok(parts[rank].clone())
                } else {
                    Ok(typed(&self.receive(endpoint, rank)?))
                }
            };
            (0..self.size).map(part).collect()
        })
    }

    fn check_parts<T>(self, parts: &[T]) -> Result<()> {
        let mismatch =
            || Error::Mismatch(format!("{} parts were given for {} ranks", parts.len(), self.size));
        if parts.len() == self.size { Ok(()) } else { Err(mismatch()) }
    }

    fn distances(self) -> impl Iterator<Item = usize> {
        (0..usize::BITS).map(|bit| 1 << bit).take_while(move |&distance| distance < self.size)
    }

    fn tree(self, root: usize) -> Result<Tree> {
        self.check_rank(root)?;
        let place = (self.rank + self.size - root) % self.size;
        let span = if place == 0 { self.size } else { 1 << place.trailing_zeros() };
        let below = self
            .distances()
            .take_while(|&distance| distance < span && place + distance < self.size);
        Ok(Tree {
            parent: (place > 0).then(|| (self.rank + self.size - span) % self.size),
            children: below
                .map(|distance| {
                    ((self.rank + distance) % self.size, distance.min(self.size - place - distance))
                })
                .collect(),
        })
    }

    fn spread<T: Pod>(self, endpoint: &mut Endpoint, root: usize, values: &mut [T]) -> Result<()> {
        let tree = self.tree(root)?;
        if let Some(parent) = tree.parent {
            values.copy_from_slice(&self.receive_exactly(endpoint, parent, values.len())?);
        }
        tree.children
            .iter()
            .rev()
            .try_for_each(|&(child, _)| self.send(endpoint, child, cast_slice(values)))
    }

    fn combine_at_zero<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        values: &mut [T],
        op: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let tree = self.tree(0)?;
        for (child, _) in tree.children {
            let theirs = self.receive_exactly(endpoint, child, values.len())?;
            values.iter_mut().zip(theirs).for_each(|(ours, theirs)| *ours = op(*ours, theirs));
        }
        tree.parent.map_or(Ok(()), |parent| self.send(endpoint, parent, cast_slice(values)))
    }

    fn receive_exactly<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        from: usize,
        count: usize,
    ) -> Result<Vec<T>> {
        let values =
            Some(typed(&self.receive(endpoint, from)?)).filter(|values| values.len() == count);
        values.ok_or_else(|| Error::Mismatch(format!("rank {from} did not send {count} values")))
    }
}

fn typed<T: Pod>(bytes: &[u8]) -> Vec<T> {
    if bytes.is_empty() { Vec::new() } else { pod_collect_to_vec(bytes) }
}
