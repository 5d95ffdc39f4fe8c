//! What a layer of another language builds its collectives from.

use amcell::job::{Combine, Error, Job, op};
use amcell::sim::{Faults, Network};

/// Elements of so many bytes, whose operation joins the bytes of the two that are not zero. It is associative,
/// and shows the order of its operands.
struct Join(usize);

impl Combine for Join {
    fn element_bytes(&self) -> usize {
        self.0
    }

    fn combine(&self, ours: &mut [u8], theirs: &[u8], is_theirs_first: bool) {
        for (ours, theirs) in ours.chunks_mut(self.0).zip(theirs.chunks(self.0)) {
            let pair = if is_theirs_first { [theirs, ours] } else { [ours, theirs] };
            let mut joined = pair.concat();
            joined.retain(|&byte| byte != 0);
            joined.resize(self.0, 0);
            ours.copy_from_slice(&joined);
        }
    }
}

#[test]
fn elements_of_any_size_are_combined_whole_and_in_the_order_of_the_ranks() {
    for (size, element, count) in
        [(1, 3, 2), (2, 7, 50_000), (5, 7, 1), (5, 13, 9000), (3, 300_000, 2)]
    {
        let network = Network::new(1, Faults::none());
        let ranks = Job::simulate(
            &network,
            size,
            |_| (),
            move |mut endpoint, job, ()| {
                let of_ranks = |ranks: std::ops::Range<usize>| {
                    let mut one = Vec::from_iter(ranks.map(|rank| rank as u8 + 1));
                    one.resize(element, 0);
                    one.repeat(count)
                };
                let (rank, team) = (job.rank(), job.untyped("join", 7));
                let [mut all, mut earlier, mut last] = [(); 3].map(|()| of_ranks(rank..rank + 1));
                team.all_reduce(&mut endpoint, &mut all, Join(element))?;
                assert!(all == of_ranks(0..size));
                team.scan(&mut endpoint, &mut earlier, Join(element))?;
                assert!(earlier == of_ranks(0..rank + 1));
                team.broadcast(&mut endpoint, size - 1, &mut last)?;
                assert!(last == of_ranks(size - 1..size));
                job.finish(endpoint)
            },
        );
        ranks.unwrap().into_iter().for_each(Result::unwrap);
    }
}

#[test]
fn ranks_that_differ_in_their_terms_all_get_an_error() {
    let network = Network::new(1, Faults::none());
    let errors = Job::simulate(
        &network,
        3,
        |_| (),
        |mut endpoint, job, ()| {
            let team = job.untyped("join", (job.rank() == 2).into());
            team.all_reduce(&mut endpoint, &mut [0; 8], Join(8)).unwrap_err().to_string()
        },
    );
    assert!(errors.unwrap().iter().all(|error| error.contains("different types, operations")));
}

#[test]
fn only_its_members_make_a_part_and_a_name_stands_for_one_team() {
    let network = Network::new(1, Faults::hostile());
    let ranks = Job::simulate(
        &network,
        4,
        |_| (),
        |mut endpoint, job, ()| {
            if job.rank() == 0 {
                assert!(matches!(job.part(&mut endpoint, 1, &[3, 1]), Err(Error::Mismatch(_))));
                assert!(matches!(job.part(&mut endpoint, 2, &[0, 0]), Err(Error::Mismatch(_))));
                assert!(matches!(
                    job.part(&mut endpoint, 3, &[0, 4]),
                    Err(Error::NoSuchRank { .. })
                ));
                return job.finish(endpoint);
            }
            for _ in 0..3 {
                let part = job.part(&mut endpoint, 1, &[3, 1, 2])?;
                assert_eq!(part.all_gather(&mut endpoint, &[job.rank()])?, [3, 1, 2]);
                assert_eq!(part.all_reduce_one(&mut endpoint, 1, op::sum)?, 3);
            }
            assert!(matches!(job.part(&mut endpoint, 1, &[1, 2, 3]), Err(Error::Mismatch(_))));
            job.finish(endpoint)
        },
    );
    ranks.unwrap().into_iter().for_each(Result::unwrap);
}
