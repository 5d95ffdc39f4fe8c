//! Who is in a team, and how they lie on hosts. Every member works out the same.

use std::collections::HashMap;

use crate::job::roster::Roster;

pub(in crate::job) struct Members {
    /// The members' ranks in the job, in the team's order. All other fields count ranks within the team.
    pub job_ranks: Vec<usize>,
    pub rank: usize,
    pub size: usize,
    /// The first member on each host.
    pub leaders: Vec<usize>,
    /// For each member, its host's place among the `leaders`.
    pub hosts: Vec<usize>,
    /// The members on this host, this one included.
    pub neighbours: Vec<usize>,
    /// With several hosts, the greatest power of two for which each run of so many members, counted
    /// from the first, shares a host. Such runs are whole subtrees of a reduction.
    pub run: usize,
    /// Whether all talk through shared memory.
    pub shares_memory: bool,
    /// The longest message that they all take.
    pub message_bytes: usize,
}

impl Members {
    pub fn new(roster: &Roster, job_ranks: Vec<usize>, rank: usize) -> Self {
        debug_assert_eq!(job_ranks[rank], roster.rank);
        let (size, mut places, mut leaders) = (job_ranks.len(), HashMap::new(), Vec::new());
        let hosts = Vec::from_iter(job_ranks.iter().enumerate().map(|(member, &job_rank)| {
            *places.entry(roster.hosts[job_rank]).or_insert_with(|| {
                leaders.push(member);
                leaders.len() - 1
            })
        }));
        let borders = (1..size).filter(|&member| hosts[member] != hosts[member - 1]);
        Self {
            run: borders.map(|member| 1 << member.trailing_zeros()).min().unwrap_or(1),
            neighbours: (0..size).filter(|&member| hosts[member] == hosts[rank]).collect(),
            shares_memory: roster.shares_memory && leaders.len() == 1,
            message_bytes: roster.message_bytes,
            job_ranks,
            rank,
            size,
            leaders,
            hosts,
        }
    }
}
