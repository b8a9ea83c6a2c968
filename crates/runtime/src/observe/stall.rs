//! The warning about a call that has waited too long: one line for the job, and not one a rank.
//!
//! Such a call starts a survey. The ranks that wait with it are likely to start theirs at the same moment,
//! so the lowest rank's wins: nobody answers or passes on another once it has heard that. A rank that hears
//! a survey takes its own long waits as reported, since they are in its answer.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Part, Snapshot, Waiting, holdups};
use crate::{Group, wait::Deadline};

/// How long the ranks get to answer. A warning is this late only if some are silent.
const ANSWER_TIME: Duration = Duration::from_secs(1);
const ANSWER_TIME_PER_RANK: Duration = Duration::from_millis(4);

/// How often the rank that asks looks at the answers.
const LOOK_INTERVAL: Duration = Duration::from_millis(20);

/// How long a survey can defeat others. A newcomer to the job knows nothing of earlier rounds.
const ROUND_LIMIT: Duration = Duration::from_secs(10);

/// How many calls a warning names.
const SHOWN: usize = 3;

/// Why a survey was started.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Stall {
    /// Equal for surveys whose starters had not heard of each other's.
    pub round: u64,
    /// The group and the number of the call, if it is a collective.
    pub collective: Option<(u64, u64)>,
    /// The warning covers every wait that is this old.
    pub min_age: Duration,
}

/// What a rank has heard of the surveys about stalls. Times are on its clock.
#[derive(Default)]
pub(super) struct Election {
    /// The survey that leads, who started it, and when it was heard.
    leader: Option<(Stall, usize, Duration)>,
    /// The waits that began before this have been reported.
    reported_until: Option<Duration>,
}

impl Election {
    /// Takes in a survey that `origin` has started, and tells whether it is to be answered.
    pub fn hear(&mut self, origin: usize, stall: Stall, now: Duration) -> bool {
        let is_beaten = self.leader.is_some_and(|(leader, rank, heard)| {
            (leader.round, Reverse(rank)) > (stall.round, Reverse(origin)) && now < heard + ROUND_LIMIT
        });
        if !is_beaten {
            self.leader = Some((stall, origin, now));
            self.reported_until = self.reported_until.max(now.checked_sub(stall.min_age));
        }
        !is_beaten
    }

    /// The round in which to report a wait, unless that has been done.
    fn round_for(&self, collective: Option<(u64, u64)>, since: Duration) -> Option<u64> {
        let Some((last, ..)) = self.leader else { return Some(0) };
        let is_reported =
            Some(since) <= self.reported_until || (collective.is_some() && collective == last.collective);
        (!is_reported).then_some(last.round.saturating_add(1))
    }
}

/// A call that waits: its entry in the group's activity, and the warning when that is due.
pub(super) struct StallWatch {
    pub index: usize,
    since: Duration,
    /// `None` once there is nothing more to do.
    due: Option<Deadline>,
    survey: Option<Box<Survey>>,
}

struct Survey {
    stall: Stall,
    expected: usize,
    answers: Arc<Mutex<BTreeMap<usize, Snapshot>>>,
    ends: Duration,
}

impl StallWatch {
    /// The caller has just read the clock.
    pub fn start(group: &Group, waiting: Waiting, label: &str) -> Self {
        let since = group.engine.waiter.last_tick();
        let due = group.engine.settings.warn_after.map(|after| Deadline::at(since.saturating_add(after)));
        Self { index: group.health.activity.add(waiting, label, since), since, due, survey: None }
    }

    /// `number` is the call's, if it is a collective.
    #[inline]
    pub fn poll(&mut self, group: &Group, number: Option<u64>) {
        while self.due.as_mut().is_some_and(|due| due.has_ended(&group.engine.waiter)) {
            self.due = self.advance(group, number).then(|| Deadline::new(LOOK_INTERVAL));
        }
    }

    /// Tells whether to look again.
    #[cold]
    fn advance(&mut self, group: &Group, number: Option<u64>) -> bool {
        let (monitor, transport) = (&group.engine.monitor, &*group.engine.transport);
        let Some(Survey { stall, expected, answers, ends }) = self.survey.as_deref() else {
            let collective = number.map(|number| (group.health.id, number));
            let Some(round) = monitor.election.lock().round_for(collective, self.since) else { return false };
            let stall = Stall { round, collective, min_age: monitor.now().saturating_sub(self.since) / 2 };
            let (expected, answers) =
                (monitor.present(transport).len(), Arc::<Mutex<BTreeMap<_, _>>>::default());
            let ends = monitor.now() + ANSWER_TIME + ANSWER_TIME_PER_RANK * expected as u32;
            // The monitor remembers the survey for longer than its answers are needed.
            let collected = Arc::downgrade(&answers);
            self.survey = Some(Box::new(Survey { stall, expected, answers, ends }));
            let collect = move |part: &[u8]| {
                if let (Some(answers), Some(Part::Snapshot(it))) = (collected.upgrade(), Part::decode(part)) {
                    answers.lock().insert(it.rank, it);
                }
            };
            monitor.begin(transport, Some(stall), Arc::new(collect));
            return true;
        };
        let leader = monitor.election.lock().leader.map(|(leader, rank, _)| (leader.round, rank));
        if leader != Some((stall.round, transport.rank())) {
            return false;
        }
        let answers = answers.lock();
        if answers.len() < *expected && monitor.now() < *ends {
            return true;
        }
        let holdups = holdups(&answers, |_, wait| wait.age >= stall.min_age);
        let mut parts = Vec::from_iter(holdups.iter().take(SHOWN).map(ToString::to_string));
        parts.extend((holdups.len() > SHOWN).then(|| format!("{} more calls wait", holdups.len() - SHOWN)));
        if !parts.is_empty() {
            // Standard error may be full or locked, which must keep no call from its end.
            let _ = std::thread::Builder::new().spawn(move || allfold_transport::warn(&parts.join("; ")));
        }
        false
    }
}
