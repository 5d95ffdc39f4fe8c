//! Noticing that a job is stuck, and finding out where.
//!
//! A blocking call only records where it waits, which costs next to nothing. Twice a second, at a *tick*,
//! each rank checks whether it has begun another wait or sent a request. A rank that has stood still for
//! long enough *surveys* the others: it asks each where it is. Ranks that poll answer, and the rest are
//! computing, or silent if not even their keepers do. Asking takes a connection, so it asks the nearest ranks below it first, and stops
//! as soon as their answers show that it need not go on.

mod report;
mod signal;

use std::collections::BTreeMap;
use std::io::Write;
use std::panic::Location;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};

use super::collective::{Kind, Teams, WHOLE_JOB};
use super::roster::Roster;
use crate::unwind::shielded;
use crate::{Context, ReplyId, RequestId};

/// A survey's number and purpose.
pub(super) const ASK: RequestId<[u16; 2]> = RequestId::named("amcell.job.ask");
/// A [`Standing`], and the words for what the rank waits in.
pub(super) const ANSWER: ReplyId<[u8]> = ReplyId::named("amcell.job.answer");

pub(super) const DEFAULT_HANG_TIMEOUT: Duration = Duration::from_secs(300);
const TICK: Duration = Duration::from_millis(500);
const TIME_TO_ANSWER: Duration = Duration::from_secs(1);
/// A survey asks this many ranks first, and each further round multiplies those asked by as much.
const FIRST_ASKED: usize = 8;

/// The call that a rank is blocked in, and the line of the program that made it.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct WaitSite {
    what: &'static str,
    awaited: Awaited,
    site: Option<&'static Location<'static>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Awaited {
    /// Whoever holds up this team's collective.
    Team(u64),
    /// A job rank or any, and the tag of a message.
    Rank(Option<usize>, Option<u32>),
}

impl WaitSite {
    #[track_caller]
    #[inline]
    pub fn here(what: &'static str, awaited: Awaited) -> Self {
        Self { what, awaited, site: Some(Location::caller()) }
    }

    /// For a call from another language, whose line is not known.
    pub fn in_layer(what: &'static str, awaited: Awaited) -> Self {
        Self { what, awaited, site: None }
    }
}

/// A rank's answer to a survey.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Standing {
    /// How many requests its program has sent.
    sent: u64,
    /// The job rank that it waits for, or [`NOBODY`].
    awaited: u32,
    survey: u16,
    flags: u16,
}

/// It computes, or has waited in one place for half of the hang timeout.
const IS_QUIET: u16 = 1;
/// It is in `finish`, and all that it has sent has been handled.
const IS_THROUGH: u16 = 2;
/// It, or a lower rank, has a survey of the same purpose under way.
const IS_SURVEYING: u16 = 4;

impl Standing {
    fn has(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }
}

const NOBODY: u32 = u32::MAX;

// What a survey is for: a report after the hang timeout, a report after SIGUSR1, or finding out whether
// this rank is stranded.
const TIMEOUT: u16 = 0;
const SIGNAL: u16 = 1;
const STRANDING: u16 = 2;

struct Survey {
    purpose: u16,
    /// How many other ranks its rounds have covered so far, and when the last of those rounds ends.
    asked: usize,
    ends_at: Instant,
    /// A lower rank will report.
    has_yielded: bool,
    answers: BTreeMap<usize, (Standing, String)>,
    /// How many requests the job had sent at the previous survey, if all other ranks were through then.
    sent_before: Option<u64>,
}

pub(super) type Reporter = Box<dyn FnMut(&str) + Send>;

#[derive(Default)]
pub(super) struct Watch {
    pub timeout: Option<Duration>,
    pub reporter: Option<Reporter>,
    pub is_finishing: bool,
    /// All others are in `finish`, and nothing is on its way, so this rank's wait cannot end.
    pub is_stranded: bool,
    /// The latest wait that is under way, and those that other threads have begun before it.
    waiting: Option<WaitSite>,
    earlier: Vec<WaitSite>,
    waits: u64,
    next_tick: Option<Instant>,
    /// The counts of waits and of requests at the last tick.
    progress: (u64, u64),
    /// For how many ticks this rank has been waiting with `progress` unchanged.
    still_ticks: u32,
    /// Counts the ticks until this rank may survey for a timeout again.
    ticks_to_rest: u32,
    /// How many signals have been seen to. It is `None` if the job does not listen for them.
    signals: Option<u64>,
    surveys: u16,
    survey: Option<Survey>,
    last_report: String,
}

/// What the watch looks at.
pub(super) struct View<'a> {
    pub roster: &'a mut Roster,
    pub teams: &'a Teams,
}

impl Watch {
    pub fn start(&mut self, context: &mut Context, listens_for_signal: bool) {
        self.signals = listens_for_signal.then(signal::listen);
        context.wake_at(*self.next_tick.insert(context.now() + TICK));
    }

    #[inline]
    pub fn enter(&mut self, waiting: WaitSite) {
        if let Some(earlier) = self.waiting.replace(waiting) {
            self.earlier.push(earlier);
        }
        self.waits += 1;
    }

    #[inline]
    pub fn leave(&mut self, waiting: WaitSite) {
        self.is_stranded = false;
        if self.earlier.is_empty() {
            self.waiting = None;
        } else {
            self.leave_one_of_many(waiting);
        }
    }

    #[cold]
    fn leave_one_of_many(&mut self, waiting: WaitSite) {
        match self.earlier.iter().position(|&earlier| earlier == waiting) {
            Some(place) => _ = self.earlier.remove(place),
            None => self.waiting = self.earlier.pop(),
        }
    }

    fn timeout_ticks(&self) -> Option<u32> {
        Some((self.timeout?.div_duration_f64(TICK).ceil() as u32).clamp(1, u32::MAX / 4))
    }

    fn progress(&self, view: &View<'_>, context: &Context) -> (u64, u64) {
        (self.waits, view.roster.program_requests(context))
    }

    pub fn on_wake(&mut self, view: &mut View<'_>, context: &mut Context) {
        let (Some(mut next_tick), now) = (self.next_tick, context.now()) else { return };
        if now >= next_tick {
            next_tick = *self.next_tick.insert(now + TICK);
            self.tick(view, context, now);
        }
        context.wake_at(next_tick);
    }

    fn tick(&mut self, view: &mut View<'_>, context: &mut Context, now: Instant) {
        let progress = self.progress(view, context);
        let is_waiting = self.waiting.is_some() || context.waiting_at().is_some();
        if std::mem::replace(&mut self.progress, progress) == progress && is_waiting {
            self.still_ticks = self.still_ticks.saturating_add(1);
        } else {
            self.still_ticks = 0;
            self.last_report.clear();
        }
        self.ticks_to_rest = self.ticks_to_rest.saturating_sub(1);
        if let Some(survey) = &self.survey {
            if now >= survey.ends_at {
                self.end_round(view, context);
            }
            return;
        }
        // Higher ranks wait longer, so that as a rule only one asks.
        let still = self.still_ticks;
        let delay = (view.roster.rank + 1).ilog2();
        if self.has_new_signal() {
            self.begin(view, context, SIGNAL, None);
        } else if self.ticks_to_rest == 0
            && self.timeout_ticks().is_some_and(|it| still >= it + delay)
        {
            self.ticks_to_rest = self.timeout_ticks().unwrap_or(0);
            self.begin(view, context, TIMEOUT, None);
        } else if (still.is_power_of_two() || still > 0 && still.is_multiple_of(16))
            && self.waiting.is_some()
            && !self.is_finishing
            && view.teams.is_expected_in(WHOLE_JOB, Kind::Quiesce)
        {
            self.begin(view, context, STRANDING, None);
        }
    }

    fn has_new_signal(&mut self) -> bool {
        let count = signal::count();
        self.signals.as_mut().is_some_and(|seen| std::mem::replace(seen, count) != count)
    }

    fn begin(
        &mut self,
        view: &mut View<'_>,
        context: &mut Context,
        purpose: u16,
        sent_before: Option<u64>,
    ) {
        debug_assert!(self.survey.is_none(), "a rank runs one survey at a time");
        self.surveys = self.surveys.wrapping_add(1);
        let own = (view.roster.rank, self.standing(view, context, self.surveys));
        let ends_at = context.now();
        let answers = [own].into();
        self.survey =
            Some(Survey { purpose, asked: 0, ends_at, has_yielded: false, answers, sent_before });
        self.end_round(view, context);
    }

    /// Asks more ranks, unless all have been asked or their answers can change nothing.
    fn end_round(&mut self, view: &mut View<'_>, context: &mut Context) {
        let has_stood_still = self.progress(view, context) == self.progress;
        let Some(mut survey) = self.survey.take().filter(|it| !it.has_yielded) else { return };
        let own = view.roster.rank;
        let size = view.roster.size();
        let asked = survey.asked;
        let others_with =
            |flag| survey.answers.iter().filter(|it| *it.0 != own && it.1.0.has(flag)).count();
        let goes_on = match survey.purpose {
            STRANDING => {
                has_stood_still && self.waiting.is_some() && others_with(IS_THROUGH) == asked
            }
            SIGNAL => true,
            _ => has_stood_still && survey.answers.values().all(|it| it.0.has(IS_QUIET)),
        };
        if !goes_on {
            return;
        } else if asked + 1 == size {
            return self.conclude(view, context, survey);
        }
        survey.asked = (FIRST_ASKED * asked.max(1)).min(size - 1);
        let asks_all = survey.purpose == SIGNAL || survey.sent_before.is_some();
        for rank in (asked + 1..=survey.asked).map(|distance| (own + size - distance) % size) {
            // This rank has sent nothing for a while, so a rank with unconfirmed requests is not
            // polling, and further questions would only pile up there.
            let is_behind =
                view.roster.contact(rank).is_some_and(|it| context.unconfirmed(it.peer) > 0);
            if (asks_all || !is_behind)
                && let Ok(peer) = view.roster.live_peer(context, rank)
                && context.post(peer, ASK, [self.surveys, survey.purpose]).is_ok()
            {
                view.roster.own_requests += 1;
            }
        }
        self.survey = Some(Survey { ends_at: context.now() + TIME_TO_ANSWER, ..survey });
    }

    fn standing(&self, view: &View<'_>, context: &Context, survey: u16) -> (Standing, String) {
        let (awaited, words) =
            match (self.earlier.first().copied().or(self.waiting), context.waiting_at()) {
                (Some(WaitSite { what, awaited, site }), _) => {
                    let (rank, tag) = match awaited {
                        Awaited::Team(id) => (view.teams.awaited(id), None),
                        Awaited::Rank(rank, tag) => (rank, tag),
                    };
                    (
                        rank,
                        report::place(if self.is_finishing { "finish" } else { what }, tag, site),
                    )
                }
                (None, Some(site)) => (None, report::place("a poll", None, Some(site))),
                (None, None) => (None, String::new()),
            };
        let progress = self.progress(view, context);
        let is_still =
            progress == self.progress && self.still_ticks >= self.timeout_ticks().unwrap_or(0) / 2;
        let standing = Standing {
            sent: progress.1,
            awaited: awaited.map_or(NOBODY, |rank| rank as u32),
            survey,
            flags: (IS_QUIET * u16::from(is_still || words.is_empty()))
                | (IS_THROUGH * u16::from(self.is_finishing && context.is_settled())),
        };
        (standing, words)
    }

    /// Returns the answer to the survey of the job rank `from`.
    pub fn on_ask(
        &mut self,
        view: &View<'_>,
        context: &Context,
        from: usize,
        [survey, purpose]: [u16; 2],
    ) -> Vec<u8> {
        // The asker will report, so this rank need not.
        match purpose {
            TIMEOUT => self.ticks_to_rest = 2 * self.timeout_ticks().unwrap_or(0) + 4,
            SIGNAL => _ = self.has_new_signal(),
            _ => {}
        }
        let (mut standing, words) = self.standing(view, context, survey);
        if let Some(own) =
            self.survey.as_mut().filter(|it| it.purpose == purpose && purpose != STRANDING)
        {
            own.has_yielded |= from < view.roster.rank;
            standing.flags |= IS_SURVEYING;
        }
        let mut answer = [bytes_of(&standing), words.as_bytes()].concat();
        answer.truncate(view.roster.message_bytes);
        answer
    }

    pub fn on_answer(
        &mut self,
        view: &mut View<'_>,
        context: &mut Context,
        from: usize,
        answer: &[u8],
    ) {
        let Some((standing, words)) = answer.split_at_checked(size_of::<Standing>()) else {
            return;
        };
        let standing: Standing = pod_read_unaligned(standing);
        if let Some(survey) = self.survey.as_mut().filter(|_| standing.survey == self.surveys) {
            survey.answers.insert(from, (standing, String::from_utf8_lossy(words).into()));
            survey.has_yielded |= standing.has(IS_SURVEYING) && from < view.roster.rank;
            // Many ranks take a while to connect to.
            survey.ends_at = context.now() + TIME_TO_ANSWER;
            if survey.answers.len() > survey.asked && !survey.has_yielded {
                self.end_round(view, context);
            }
        }
    }

    fn conclude(&mut self, view: &mut View<'_>, context: &mut Context, survey: Survey) {
        let Survey { purpose, answers, sent_before, .. } = survey;
        let headline = match purpose {
            STRANDING => {
                // If all were through at two surveys with no request between, no handler is left to run.
                let sent = answers.values().fold(0_u64, |sum, it| sum.wrapping_add(it.0.sent));
                return match sent_before {
                    None => self.begin(view, context, STRANDING, Some(sent)),
                    Some(before) => self.is_stranded = before == sent,
                };
            }
            SIGNAL => "where the job's ranks are".into(),
            _ => format!("no rank has moved on for {:?}", self.timeout.unwrap_or_default()),
        };
        let lines = (0..view.roster.size()).map(|rank| match answers.get(&rank) {
            Some((standing, words)) if !words.is_empty() => {
                (&words[..], Some(standing.awaited as usize).filter(|_| standing.awaited != NOBODY))
            }
            _ => match view.roster.live_peer(context, rank) {
                Ok(peer) if context.is_silent(peer) => {
                    ("silent; stopped, or UDP to it is dropped", None)
                }
                Ok(_) => ("computing", None),
                Err(_) => ("gone", None),
            },
        });
        let text = report::fold(&headline, lines);
        if purpose == TIMEOUT && std::mem::replace(&mut self.last_report, text.clone()) == text {
            return;
        }
        match &mut self.reporter {
            Some(reporter) => _ = shielded(|| reporter(&text)),
            None => _ = std::io::stderr().write_all(format!("amcell: {text}").as_bytes()),
        }
    }
}
