//! The algorithms that combine values.
//!
//! Every reduction groups its operands as a binomial tree over the team does: neighbours, then
//! neighbouring pairs, and so on. So floats have the same bits whichever algorithm is chosen.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::line::{Line, Sends, segments};
use super::moving::{Around, Row, children, distances, part};
use crate::job::combine::{Combine, Typed};
use crate::job::error::{Error, Result};

/// If a row's length is not a power of two, recursive doubling may have one member send to half of the
/// others. Beyond this length, it is quicker to shorten the row first by combining up a tree.
const MAX_UNEVEN_ROW: usize = 8;

/// Where the part of `place` starts, if `bytes` are divided evenly among `row` in whole elements.
fn even_start(row: Row, bytes: usize, op: &impl Combine, place: usize) -> usize {
    row.even_start(bytes / op.element_bytes().max(1), place) * op.element_bytes()
}

fn check_elements(bytes: &[u8], op: &impl Combine) -> Result<()> {
    let length = bytes.len();
    let size = op.element_bytes();
    if length.is_multiple_of(size) {
        return Ok(());
    }
    Err(Error::Mismatch(format!("{length} bytes are no whole number of elements of {size}")))
}

impl Line {
    /// Leaves the combination of `row` in the `values` of its first. The others' are spoilt.
    async fn combine_at_first(&self, row: Row, values: &mut [u8], op: &impl Combine) -> Result<()> {
        for child in children(row.place, row.count) {
            self.combine_from(row.member(child), values, op, false).await?;
        }
        if row.place > 0 {
            let parent = row.member(row.place & (row.place - 1));
            self.trade([parent].into_iter(), None, values, op, false).await?;
        }
        Ok(())
    }

    /// Recursive doubling: in each round, neighbouring blocks of places trade their combinations.
    async fn combine_at_all(&self, row: Row, values: &mut [u8], op: &impl Combine) -> Result<()> {
        for distance in distances(row.count) {
            let left = row.place & !(2 * distance - 1);
            let right = left + distance;
            let offset = row.place & (distance - 1);
            // The right block can be short, and its members then answer several of the left.
            let width = distance.min(row.count.saturating_sub(right));
            if row.place >= right {
                let to = (left + offset..right).step_by(width).map(|other| row.member(other));
                self.trade(to, Some(row.member(left + offset)), values, op, true).await?;
            } else if width > 0 {
                let other = row.member(right + offset % width);
                let to = (offset < width).then_some(other).into_iter();
                self.trade(to, Some(other), values, op, false).await?;
            }
        }
        Ok(())
    }

    /// Sends each other place in `row` its `part`, and combines what they send into `own`.
    async fn combine_parts<'a>(
        &self,
        row: Row,
        part: impl Fn(usize) -> &'a [u8],
        own: &mut [u8],
        op: &impl Combine,
    ) -> Result<()> {
        let mut sends = Sends::default();
        for other in row.others() {
            self.start_operands(&mut sends, row.member(other), part(other), op).await;
        }
        // The part climbs the tree from this place, and meets one subtree at each level.
        for distance in distances(row.count) {
            let first = (row.place ^ distance) & !(distance - 1);
            let count = distance.min(row.count.saturating_sub(first));
            match (count, first < row.place) {
                (0, _) => {}
                (1, is_before) => self.combine_from(row.member(first), own, op, is_before).await?,
                (_, is_before) => {
                    let subtree = Row { first: row.member(first), count, ..row };
                    let theirs = self.receive_combined(subtree, own.len(), op).await?;
                    op.combine(own, &theirs, is_before);
                }
            }
        }
        self.finish(sends).await;
        Ok(())
    }

    /// Receives `length` bytes from each of `row`, and combines them here.
    async fn receive_combined(
        &self,
        row: Row,
        length: usize,
        op: &impl Combine,
    ) -> Result<Vec<u8>> {
        // The subtrees that are complete, largest first, as the bits of a counter are.
        let mut subtrees: Vec<Vec<u8>> = Vec::new();
        for place in 0..row.count {
            if let Some(pair) = subtrees.last_mut().filter(|_| place % 2 == 1) {
                self.combine_from(row.member(place), pair, op, false).await?;
            } else {
                let mut values = vec![0; length];
                for segment in segments(&mut values, self.segment_bytes(length, op.element_bytes()))
                {
                    self.receive_into(row.member(place), segment).await?;
                }
                subtrees.push(values);
            }
            let kept = if place + 1 == row.count { 1 } else { (place + 1).count_ones() as usize };
            for last in (kept..subtrees.len()).rev() {
                let right = subtrees.remove(last);
                op.combine(&mut subtrees[last - 1], &right, false);
            }
        }
        debug_assert_eq!(subtrees.len(), 1);
        Ok(subtrees.remove(0))
    }

    /// Each run of members that share a host first combines at its first member. Only those first members
    /// then talk to each other, which keeps the traffic between hosts low.
    pub(in crate::job) async fn all_reduce(
        &self,
        values: &mut [u8],
        op: impl Combine,
    ) -> Result<()> {
        check_elements(values, &op)?;
        let mut run = self.run;
        let length = values.len();
        let runs = |run: usize| self.size.div_ceil(run);
        let is_long = self.is_long(size_of_val(values), runs(run));
        while !is_long && runs(run) > MAX_UNEVEN_ROW && !runs(run).is_power_of_two() {
            run *= 2;
        }
        let first = self.rank & !(run - 1);
        let place = self.rank & (run - 1);
        let own = Row { first, step: 1, count: run.min(self.size - first), place };
        if own.count > 1 {
            self.combine_at_first(own, values, &op).await?;
        }
        if place == 0 {
            let firsts = Row { first: 0, step: run, count: runs(run), place: first / run };
            if is_long {
                let start = &|place| even_start(firsts, length, &op, place);
                let (own, others) = Around::split(values, part(start, firsts.place));
                self.combine_parts(firsts, |place| others.get(part(start, place)), own, &op)
                    .await?;
                self.share(firsts, values, start, None).await?;
            } else {
                self.combine_at_all(firsts, values, &op).await?;
            }
        }
        if own.count > 1 {
            self.spread((place, own.count), |place| first + place, values).await?;
        }
        Ok(())
    }

    /// The agreement that goes with every collective is a barrier already. Where runs of members share
    /// hosts, an empty reduction replaces it, as that sends fewer messages between hosts.
    pub(in crate::job) async fn barrier(&self) -> Result<()> {
        if self.run > 1 { self.all_reduce(&mut [], Typed::new(|a: u8, _| a)).await } else { Ok(()) }
    }

    pub(in crate::job) async fn reduce(
        &self,
        root: usize,
        values: &mut [u8],
        op: impl Combine,
    ) -> Result<()> {
        self.check_root(root)?;
        let all = self.all();
        let length = values.len();
        if self.size > 2 && self.run == 1 && self.is_long(length, self.size) {
            let start = &|place| even_start(all, length, &op, place);
            let (own, others) = Around::split(values, part(start, self.rank));
            let of_other = |place| others.get(part(start, place));
            if self.rank != root {
                let mut own = own.to_vec();
                self.combine_parts(all, of_other, &mut own, &op).await?;
                self.send(root, &own).await;
                return Ok(());
            }
            self.combine_parts(all, of_other, own, &op).await?;
            for other in all.others() {
                self.receive_into(other, &mut values[part(start, other)]).await?;
            }
            return Ok(());
        }
        // Only the root's values may change, and those of a leaf do not.
        let is_spoilt = self.rank != root && children(self.rank, self.size).next().is_some();
        let mut copy = if is_spoilt { values.to_vec() } else { Vec::new() };
        let values = if is_spoilt { &mut copy[..] } else { values };
        self.combine_at_first(all, values, &op).await?;
        if root > 0 && self.rank == 0 {
            self.send(root, values).await;
        } else if root > 0 && self.rank == root {
            self.receive_into(0, values).await?;
        }
        Ok(())
    }

    pub(in crate::job) async fn reduce_scatter<T: Pod>(
        &self,
        values: &[T],
        counts: &[usize],
        op: impl Fn(T, T) -> T,
    ) -> Result<Vec<T>> {
        let starts = self.starts(counts, values.len())?;
        let op = Typed::new(op);
        let start = &|place: usize| starts[place];
        if self.is_long(size_of_val(values), self.size) {
            let mut own = values[part(start, self.rank)].to_vec();
            let of_other = |place| cast_slice(&values[part(start, place)]);
            self.combine_parts(self.all(), of_other, cast_slice_mut(&mut own), &op).await?;
            return Ok(own);
        }
        let mut all = values.to_vec();
        self.all_reduce(cast_slice_mut(&mut all), op).await?;
        Ok(all[part(start, self.rank)].to_vec())
    }

    /// Sends `values` to the member so far ahead, and combines into them those of the member so far behind.
    async fn shift(&self, distance: usize, values: &mut [u8], op: &impl Combine) -> Result<()> {
        let to = Some(self.rank + distance).filter(|&to| to < self.size).into_iter();
        self.trade(to, self.rank.checked_sub(distance), values, op, true).await
    }

    pub(in crate::job) async fn scan(&self, values: &mut [u8], op: impl Combine) -> Result<()> {
        check_elements(values, &op)?;
        for distance in distances(self.size) {
            self.shift(distance, values, &op).await?;
        }
        Ok(())
    }

    pub(in crate::job) async fn exclusive_scan<T: Pod>(
        &self,
        values: &mut [T],
        initial: T,
        op: impl Fn(T, T) -> T,
    ) -> Result<()> {
        self.scan(cast_slice_mut(values), Typed::new(op)).await?;
        self.pass_on(values, initial).await
    }

    /// Gives each member the `values` of the one before it, and the first member `initial` ones.
    pub(in crate::job) async fn pass_on<T: Pod>(&self, values: &mut [T], initial: T) -> Result<()> {
        self.shift(1, cast_slice_mut(values), &Typed::new(|theirs: u8, _| theirs)).await?;
        if self.rank == 0 {
            values.fill(initial);
        }
        Ok(())
    }
}
