//! The algorithms that move values as they are.

use std::ops::Range;

use bytemuck::{Pod, cast_slice_mut};

use super::line::{Line, Sends, segments};
use crate::job::error::{Error, Result};

/// Members at equal distances, and this one's place among them.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub first: usize,
    pub step: usize,
    pub count: usize,
    pub place: usize,
}

impl Row {
    pub fn member(self, place: usize) -> usize {
        self.first + place * self.step
    }

    /// The other places. Each starts with a different one, so that none is swamped.
    pub fn others(self) -> impl Iterator<Item = usize> {
        (self.place + 1..self.count).chain(0..self.place)
    }

    /// Where the part of `place` starts, if `total` elements are divided evenly.
    pub fn even_start(self, total: usize, place: usize) -> usize {
        total / self.count * place + place.min(total % self.count)
    }
}

/// The powers of two below `count`.
pub(super) fn distances(count: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..count.next_power_of_two().trailing_zeros()).map(|bit| 1 << bit)
}

/// The children of a place in a binomial tree, nearest first. Its parent lacks its lowest bit.
pub(in crate::job) fn children(
    place: usize,
    count: usize,
) -> impl DoubleEndedIterator<Item = usize> {
    let span = if place == 0 { count } else { 1 << place.trailing_zeros() };
    distances(span.min(count - place)).map(move |distance| place + distance)
}

pub(super) fn part(start: &impl Fn(usize) -> usize, place: usize) -> Range<usize> {
    start(place)..start(place + 1)
}

/// The elements on both sides of one part.
pub(super) struct Around<'a, T> {
    before: &'a mut [T],
    after: &'a mut [T],
    after_start: usize,
}

impl<'a, T> Around<'a, T> {
    /// Splits `values` into the part `own` and the rest, so that one can be sent while the other changes.
    pub fn split(values: &'a mut [T], own: Range<usize>) -> (&'a mut [T], Self) {
        let (rest, after) = values.split_at_mut(own.end);
        let (before, own_values) = rest.split_at_mut(own.start);
        (own_values, Self { before, after, after_start: own.end })
    }

    pub fn get(&self, part: Range<usize>) -> &[T] {
        match part.start.checked_sub(self.after_start) {
            Some(start) => &self.after[start..][..part.len()],
            None => &self.before[part],
        }
    }

    fn get_mut(&mut self, part: Range<usize>) -> &mut [T] {
        match part.start.checked_sub(self.after_start) {
            Some(start) => &mut self.after[start..][..part.len()],
            None => &mut self.before[part],
        }
    }
}

pub(super) fn check_length(what: &str, given: usize, needed: usize) -> Result<()> {
    if given == needed {
        return Ok(());
    }
    Err(Error::Mismatch(format!("{given} {what} were given where {needed} are needed")))
}

impl Line {
    /// Checks that a buffer has a part of `count` values for each member.
    fn check_equal_parts(&self, what: &str, given: usize, count: usize) -> Result<()> {
        let size = self.size;
        let needed = count.saturating_mul(self.size);
        (given == needed).then_some(()).ok_or_else(|| {
            Error::Mismatch(format!(
                "{given} {what} were given where {needed} are needed, as this call takes {size} equal parts and this rank's has {count}"
            ))
        })
    }

    pub(super) fn all(&self) -> Row {
        Row { first: 0, step: 1, count: self.size, place: self.rank }
    }

    /// Whether `bytes` are enough to be worth a message for each of `parts`. A message costs less in
    /// shared memory.
    pub(super) fn is_long(&self, bytes: usize, parts: usize) -> bool {
        bytes / parts >= if self.shares_memory { 4 << 10 } else { 16 << 10 }
    }

    pub(super) fn check_root(&self, rank: usize) -> Result<()> {
        if rank < self.size { Ok(()) } else { Err(Error::NoSuchRank { rank, size: self.size }) }
    }

    /// Where each of the parts with these `counts` starts, and where the last ends.
    pub(in crate::job) fn starts(&self, counts: &[usize], total: usize) -> Result<Vec<usize>> {
        check_length("counts", counts.len(), self.size)?;
        let mut starts = vec![0_usize];
        counts
            .iter()
            .for_each(|&count| starts.push(starts[starts.len() - 1].saturating_add(count)));
        check_length("values", total, starts[self.size]).map(|()| starts)
    }

    /// Copies the `bytes` of place 0 down a binomial tree, passing each segment on as it comes.
    pub(super) async fn spread(
        &self,
        (place, count): (usize, usize),
        member: impl Fn(usize) -> usize,
        bytes: &mut [u8],
    ) -> Result<()> {
        // With no member between two others, there is nothing for segments to overlap.
        let length = if count <= 3 { usize::MAX } else { self.segment_bytes(bytes.len(), 1) };
        let mut sends = Sends::default();
        for segment in segments(bytes, length) {
            if place > 0 {
                self.receive_into(member(place & (place - 1)), segment).await?;
            }
            for child in children(place, count).rev() {
                self.start_send(&mut sends, member(child), segment).await;
            }
        }
        self.finish(sends).await;
        Ok(())
    }

    /// Has each of `row` send its own part of `values` straight to the others, except to one that `has_all`.
    pub(super) async fn share<T: Pod>(
        &self,
        row: Row,
        values: &mut [T],
        start: &impl Fn(usize) -> usize,
        has_all: Option<usize>,
    ) -> Result<()> {
        let (own, mut others) = Around::split(values, part(start, row.place));
        let mut sends = Sends::default();
        for other in row.others().filter(|&other| Some(other) != has_all) {
            self.start_send(&mut sends, row.member(other), own).await;
        }
        for other in row.others().filter(|_| Some(row.place) != has_all) {
            self.receive_into(row.member(other), others.get_mut(part(start, other))).await?;
        }
        self.finish(sends).await;
        Ok(())
    }

    pub(in crate::job) async fn broadcast<T: Pod>(
        &self,
        root: usize,
        values: &mut [T],
    ) -> Result<()> {
        self.check_root(root)?;
        let bytes = cast_slice_mut::<T, u8>(values);
        let all = self.all();
        let hosts = self.leaders.len();
        let length = bytes.len();
        if self.size > 4 && (hosts == 1 || hosts == self.size) && self.is_long(length, self.size) {
            // The root sends the bytes twice in all, and not once for each level of a tree.
            let start = &|place| all.even_start(length, place);
            if self.rank == root {
                self.finish(self.deal(|other| &bytes[part(start, other)]).await).await;
            } else {
                self.receive_into(root, &mut bytes[part(start, self.rank)]).await?;
            }
            return self.share(all, bytes, start, Some(root)).await;
        }
        // The bytes reach each host once, and are spread there.
        let first = self.hosts[root] as usize;
        let own = self.hosts[self.rank] as usize;
        let leader = |host: usize| if host == first { root } else { self.leaders[host] as usize };
        if self.rank == leader(own) {
            let place = (own + hosts - first) % hosts;
            self.spread((place, hosts), |place| leader((first + place) % hosts), bytes).await?;
        }
        let here = &self.neighbours;
        let count = self.neighbours.len();
        let [top, ours] =
            [leader(own), self.rank].map(|it| here.partition_point(|&n| n < it as u32));
        self.spread(
            ((ours + count - top) % count, count),
            |it| here[(top + it) % count] as usize,
            bytes,
        )
        .await
    }

    /// Gives every member all parts of `values`, of which each has its own in place.
    pub(in crate::job) async fn all_gather_in_place<T: Pod>(
        &self,
        values: &mut [T],
        start: &impl Fn(usize) -> usize,
    ) -> Result<()> {
        let rank = self.rank;
        let size = self.size;
        let total = values.len();
        if size <= 3 || self.is_long(size_of_val(values), size) {
            return self.share(self.all(), values, start, None).await;
        }
        // Bruck's algorithm: the run of parts that a member holds, from its own on, doubles each time.
        let held = |parts: usize| match (rank + parts).checked_sub(size) {
            None => start(rank + parts) - start(rank),
            Some(wrapped) => total - start(rank) + start(wrapped),
        };
        values.rotate_left(start(rank));
        for distance in distances(size) {
            let parts = distance.min(size - distance);
            let (ours, room) = values[..held(distance + parts)].split_at_mut(held(distance));
            let mut sends = Sends::default();
            self.start_send(&mut sends, (rank + size - distance) % size, &ours[..held(parts)])
                .await;
            self.receive_into((rank + distance) % size, room).await?;
            self.finish(sends).await;
        }
        values.rotate_right(start(rank));
        Ok(())
    }

    pub(in crate::job) async fn all_gather_into<T: Pod>(
        &self,
        values: &[T],
        all: &mut [T],
    ) -> Result<()> {
        let count = values.len();
        self.check_equal_parts("places", all.len(), count)?;
        all[self.rank * count..][..count].copy_from_slice(values);
        self.all_gather_in_place(all, &|place| place * count).await
    }

    pub(in crate::job) async fn all_gather<T: Pod>(&self, values: &[T]) -> Result<Vec<T>> {
        let mut all = bytemuck::zeroed_vec(values.len().saturating_mul(self.size));
        self.all_gather_into(values, &mut all).await?;
        Ok(all)
    }

    pub(in crate::job) async fn all_gather_parts<T: Pod>(
        &self,
        values: &[T],
    ) -> Result<Vec<Vec<T>>> {
        let counts = self.all_gather(&[values.len()]).await?;
        let total = counts.iter().copied().try_fold(0, usize::checked_add);
        if total.is_some_and(|it| self.is_long(it.saturating_mul(size_of::<T>()), self.size)) {
            return self.collect(self.deal(|_| values).await, values).await;
        }
        let mut all = total.and_then(|it| bytemuck::try_zeroed_vec(it).ok()).ok_or_else(|| {
            Error::Mismatch("their parts add up to more than this rank's memory holds".into())
        })?;
        let starts = self.starts(&counts, all.len())?;
        let start = &|place: usize| starts[place];
        all[part(start, self.rank)].copy_from_slice(values);
        self.all_gather_in_place(&mut all, start).await?;
        Ok((0..self.size).map(|place| all[part(start, place)].to_vec()).collect())
    }

    /// Starts sending each other member its `part`.
    async fn deal<'a, T: Pod>(&self, part: impl Fn(usize) -> &'a [T]) -> Sends<'a> {
        let mut sends = Sends::default();
        for other in self.all().others() {
            self.start_send(&mut sends, other, part(other)).await;
        }
        sends
    }

    /// Returns a block from each other member, and `own`, in their order. It finishes `sends` meanwhile.
    async fn collect<T: Pod>(&self, sends: Sends<'_>, own: &[T]) -> Result<Vec<Vec<T>>> {
        let mut parts = vec![Vec::new(); self.size];
        for other in self.all().others() {
            parts[other] = self.receive(other).await?;
        }
        parts[self.rank] = own.to_vec();
        self.finish(sends).await;
        Ok(parts)
    }

    /// As [`Self::collect`], for blocks that are all as long as `own`.
    async fn collect_into<T: Pod>(&self, sends: Sends<'_>, own: &[T], all: &mut [T]) -> Result<()> {
        for other in self.all().others() {
            self.receive_into(other, &mut all[other * own.len()..][..own.len()]).await?;
        }
        all[self.rank * own.len()..][..own.len()].copy_from_slice(own);
        self.finish(sends).await;
        Ok(())
    }

    pub(in crate::job) async fn gather<T: Pod>(
        &self,
        root: usize,
        values: &[T],
    ) -> Result<Option<Vec<Vec<T>>>> {
        self.check_root(root)?;
        if self.rank == root {
            return self.collect(Sends::default(), values).await.map(Some);
        }
        self.send(root, values).await;
        Ok(None)
    }

    pub(in crate::job) async fn gather_into<T: Pod>(
        &self,
        root: usize,
        values: &[T],
        all: &mut [T],
    ) -> Result<()> {
        self.check_root(root)?;
        if self.rank == root {
            self.check_equal_parts("places", all.len(), values.len())?;
            return self.collect_into(Sends::default(), values, all).await;
        }
        self.send(root, values).await;
        Ok(())
    }

    pub(in crate::job) async fn scatter<T: Pod>(
        &self,
        root: usize,
        parts: &[Vec<T>],
    ) -> Result<Vec<T>> {
        self.check_root(root)?;
        if self.rank != root {
            return self.receive(root).await;
        }
        check_length("parts", parts.len(), self.size)?;
        self.finish(self.deal(|other| &parts[other][..]).await).await;
        Ok(parts[root].clone())
    }

    pub(in crate::job) async fn scatter_into<T: Pod>(
        &self,
        root: usize,
        all: &[T],
        own: &mut [T],
    ) -> Result<()> {
        self.check_root(root)?;
        if self.rank != root {
            return self.receive_into(root, own).await;
        }
        let count = own.len();
        self.check_equal_parts("values", all.len(), count)?;
        self.finish(self.deal(|other| &all[other * count..][..count]).await).await;
        own.copy_from_slice(&all[root * count..][..count]);
        Ok(())
    }

    pub(in crate::job) async fn all_to_all<T: Pod>(&self, parts: &[Vec<T>]) -> Result<Vec<Vec<T>>> {
        check_length("parts", parts.len(), self.size)?;
        self.collect(self.deal(|other| &parts[other][..]).await, &parts[self.rank]).await
    }

    pub(in crate::job) async fn all_to_all_into<T: Pod>(
        &self,
        values: &[T],
        into: &mut [T],
    ) -> Result<()> {
        check_length("places", into.len(), values.len())?;
        let count = values.len().div_ceil(self.size);
        self.check_equal_parts("values", values.len(), count)?;
        let part = |member: usize| &values[member * count..][..count];
        self.collect_into(self.deal(part).await, part(self.rank), into).await
    }
}
