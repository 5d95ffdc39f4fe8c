//! Who is in a team, and how they lie on hosts. Every member works out the same.

use std::collections::HashMap;
use std::sync::Arc;

use crate::job::roster::Roster;

pub(in crate::job) struct Members {
    /// The members' ranks in the job, in the team's order, unless it is the whole job. All other fields count
    /// ranks within the team.
    job_ranks: Option<Box<[u32]>>,
    pub rank: usize,
    pub size: usize,
    /// The first member on each host.
    pub leaders: Box<[u32]>,
    /// For each member, its host's place among the `leaders`.
    pub hosts: Arc<[u32]>,
    /// The members on this host, this one included.
    pub neighbours: Box<[u32]>,
    /// With several hosts, the greatest power of two for which each run of so many members, counted
    /// from the first, shares a host. Such runs are whole subtrees of a reduction.
    pub run: usize,
    /// Whether all talk through shared memory.
    pub shares_memory: bool,
    /// The longest message that they all take.
    pub message_bytes: usize,
}

impl Members {
    pub fn of_job(roster: &Roster) -> Self {
        Self::new(roster, None, Arc::clone(&roster.hosts), roster.rank)
    }

    /// The team of `job_ranks`, among which this rank has the place `rank`.
    pub fn of_part(roster: &Roster, job_ranks: &[usize], rank: usize) -> Self {
        debug_assert_eq!(job_ranks[rank], roster.rank);
        let mut places = HashMap::new();
        let hosts = job_ranks.iter().map(|&job_rank| {
            let next = places.len() as u32;
            *places.entry(roster.hosts[job_rank]).or_insert(next)
        });
        let hosts = hosts.collect();
        Self::new(roster, Some(job_ranks.iter().map(|&it| it as u32).collect()), hosts, rank)
    }

    fn new(roster: &Roster, job_ranks: Option<Box<[u32]>>, hosts: Arc<[u32]>, rank: usize) -> Self {
        let size = hosts.len();
        let mut leaders = Vec::new();
        for (member, &host) in (0..).zip(&*hosts) {
            if host as usize == leaders.len() {
                leaders.push(member);
            }
        }
        let borders = (1..size).filter(|&member| hosts[member] != hosts[member - 1]);
        Self {
            run: borders.map(|member| 1 << member.trailing_zeros()).min().unwrap_or(1),
            neighbours: (0..size as u32).filter(|&it| hosts[it as usize] == hosts[rank]).collect(),
            shares_memory: roster.shares_memory && leaders.len() == 1,
            message_bytes: roster.message_bytes,
            job_ranks,
            rank,
            size,
            leaders: leaders.into(),
            hosts,
        }
    }

    #[inline]
    pub fn job_rank(&self, member: usize) -> usize {
        self.job_ranks.as_ref().map_or(member, |ranks| ranks[member] as usize)
    }

    pub fn job_ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.size).map(|member| self.job_rank(member))
    }

    pub fn member_of(&self, job_rank: usize) -> Option<usize> {
        match &self.job_ranks {
            Some(ranks) => ranks.iter().position(|&it| it as usize == job_rank),
            None => Some(job_rank),
        }
    }
}
