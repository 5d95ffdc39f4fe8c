//! Waiting until nothing is on its way, and leaving the job.

use std::time::Duration;

use bytemuck::cast_slice_mut;

use crate::Endpoint;
use crate::job::collective::{Kind, Signature, WHOLE_JOB};
use crate::job::combine::Typed;
use crate::job::error::{Error, Result};
use crate::job::layer::Layer;
use crate::job::tagged::Unreceived;
use crate::job::waiting::{fail_team, report_accesses, watched};
use crate::job::watch::{Awaited, WaitSite};
use crate::job::{Job, bootstrap, op};

/// How long a rank that has finished tries to get its last messages through.
const PARTING_TIME: Duration = Duration::from_secs(30);
/// Enough bits to count the ranks of a job.
const RANK_BITS: u32 = 24;

impl Job {
    /// A collective that polls until every request of every rank has been handled, with the
    /// requests that those handlers posted, and so on.
    ///
    /// # Errors
    /// As for a [barrier](crate::job::Team::barrier), and [`Error::Endpoint`] if requests have been
    /// returned to this rank.
    #[track_caller]
    pub fn quiesce(self, endpoint: &mut Endpoint) -> Result<()> {
        match self.settle(endpoint)? {
            Some(message) => Err(message.into()),
            None => report_accesses(endpoint, self.key),
        }
    }

    /// [Quiesces](Self::quiesce), and leaves the job. A rank that leaves any other way is lost to
    /// those that still need it.
    ///
    /// # Errors
    /// As for `quiesce`, and at every rank [`Error::Unreceived`] if any rank has a tagged message that no
    /// receive has taken.
    #[track_caller]
    pub fn finish(self, mut endpoint: Endpoint) -> Result<()> {
        endpoint.with_state(self.key, |Layer { roster, tagged, watch, .. }, context| {
            watch.is_finishing = true;
            tagged.stop_receiving(roster, context);
        })?;
        let unreceived = match self.settle(&mut endpoint) {
            Ok(unreceived) => unreceived,
            // A rank whose send was declined has probably left for that reason.
            Err(error) => {
                return Err(endpoint[self.key].tagged.declined().map_or(error, Error::from));
            }
        };
        // Other ranks may still lack this rank's last messages. The outcome does not matter: a rank that
        // leaves in the meantime has received them.
        let _ = endpoint.wait().keep_returned().timeout(PARTING_TIME).until_handled();
        if endpoint[self.key].is_launched {
            bootstrap::on_finished();
        }
        match unreceived {
            Some(message) => Err(message.into()),
            None => report_accesses(&mut endpoint, self.key),
        }
    }

    /// Polls until no request is left in the job. Returns a message that has come to a rank in `finish`,
    /// if there is one. All ranks return the same.
    #[track_caller]
    fn settle(self, endpoint: &mut Endpoint) -> Result<Option<Unreceived>> {
        let key = self.key;
        let signature = Signature::new::<()>(Kind::Quiesce, 0, 0);
        // A receive that has just been started may begin its transfer only in a poll.
        endpoint.poll_for(Duration::ZERO)?;
        // Each rank counts what it has sent when all of that is confirmed. If the job's total is
        // the same twice running, no handler ran in between, and nothing is left to run one.
        let mut previous = None;
        let ranks_with_messages = loop {
            let waiting = WaitSite::here("quiesce", Awaited::Rank(None, None));
            watched(endpoint, key, waiting, |endpoint| Ok(endpoint.wait().until_handled()?))
                .inspect_err(|error| fail_team(endpoint, key, WHOLE_JOB, error))?;
            let Layer { roster, tagged, .. } = &endpoint[key];
            let has_message = tagged.unreceived(roster).is_some();
            // Both counts share a word, so that this is one cell and starts no transfer, which would count.
            let mut total =
                [roster.program_requests(endpoint) << RANK_BITS | u64::from(has_message)];
            self.run(endpoint, signature, async |line| {
                line.all_reduce(cast_slice_mut(&mut total), Typed::new(op::sum::<u64>)).await
            })?;
            let requests = total[0] >> RANK_BITS;
            // No rank can leave before another round.
            endpoint[key].is_parting = endpoint[key].watch.is_finishing;
            if previous.replace(requests) == Some(requests) {
                break total[0] % (1 << RANK_BITS);
            }
        };
        if ranks_with_messages == 0 {
            return Ok(None);
        }
        let Layer { roster, tagged, .. } = &endpoint[key];
        let mut first = [tagged.unreceived(roster).unwrap_or(Unreceived::LAST)];
        self.run(endpoint, signature, async |line| {
            line.all_reduce(cast_slice_mut(&mut first), Typed::new(op::min::<Unreceived>)).await
        })?;
        Ok(Some(first[0]))
    }
}
