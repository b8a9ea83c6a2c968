//! From the ranks' snapshots to who waits for whom.

use std::{cmp::Reverse, collections::BTreeMap, fmt, time::Duration};

use super::{GroupState, RankSet, Snapshot, Wait};

/// How many sets of like ranks a holdup shows.
const SHOWN: usize = 3;

/// A call that waits, and the ranks that keep it waiting.
pub struct Holdup {
    /// With its number and its group.
    pub call: String,
    /// The ranks that are in it.
    pub waiting: RankSet,
    /// The longest that any of them has waited.
    pub age: Duration,
    /// The ranks that it waits for, by what they did last. Those that wait for nobody come first.
    pub behind: Vec<(RankSet, String)>,
    /// Those of them that wait for nobody, and so are first causes.
    pub causes: RankSet,
}

/// The calls in which a rank has a wait that `counts`. First causes come first, and then the oldest.
pub fn holdups(snapshots: &BTreeMap<usize, Snapshot>, counts: impl Fn(usize, &Wait) -> bool) -> Vec<Holdup> {
    let mut calls = BTreeMap::<_, Vec<(usize, &GroupState, &Wait)>>::new();
    for (&rank, snapshot) in snapshots {
        for (group, wait) in snapshot.groups.iter().flat_map(|it| it.waits.iter().map(move |wait| (it, wait)))
        {
            let key = (group.id, wait.number.ok_or(&wait.call));
            calls.entry(key).or_default().push((rank, group, wait));
        }
    }
    let counted = calls.values().filter(|waits| waits.iter().any(|&(rank, _, wait)| counts(rank, wait)));
    let mut holdups = Vec::from_iter(counted.map(|waits| Holdup::new(snapshots, waits)));
    holdups.sort_by_key(|holdup| (holdup.causes.is_empty(), Reverse(holdup.age)));
    holdups
}

impl Holdup {
    fn new(snapshots: &BTreeMap<usize, Snapshot>, waits: &[(usize, &GroupState, &Wait)]) -> Self {
        let &(_, group, wait) = waits.iter().max_by_key(|(.., wait)| wait.age).expect("a call has a wait");
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for rank in wait.ranks.iter().filter(|rank| waits.binary_search_by_key(rank, |it| it.0).is_err()) {
            let found = snapshots
                .get(&rank)
                .map_or(Some((false, "no answer".into())), |it| doing(it, group.id, wait));
            found.into_iter().for_each(|found| alike.entry(found).or_default().push(rank));
        }
        Self {
            call: group.name_call(wait.number, &wait.call),
            waiting: waits.iter().map(|&(rank, ..)| rank).collect(),
            age: wait.age,
            causes: alike
                .iter()
                .filter(|((is_waiting, _), _)| !is_waiting)
                .flat_map(|(_, ranks)| ranks)
                .copied()
                .collect(),
            behind: alike.into_iter().map(|((_, doing), ranks)| (RankSet::from_iter(ranks), doing)).collect(),
        }
    }
}

/// Whether a rank that holds up `wait` of group `id` waits too, and what it does. `None` if it is not behind.
fn doing(snapshot: &Snapshot, id: u64, wait: &Wait) -> Option<(bool, String)> {
    let group = snapshot.groups.iter().find(|group| group.id == id);
    let has_entered = group.zip(wait.number).is_some_and(|(group, number)| group.entered > number);
    if has_entered || (group.is_none() && snapshot.is_cut) {
        return None;
    } else if let Some((group, own)) = snapshot.oldest_wait() {
        return Some((true, format!("itself waiting in {}", group.name_call(own.number, &own.call))));
    }
    let last = snapshot.groups.iter().find_map(GroupState::name_last_call);
    let last = last.map_or("no collective yet".into(), |call| format!("last made {call}"));
    Some((false, if group.is_some() { last } else { format!("not in the group; {last}") }))
}

impl fmt::Display for Holdup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { call, waiting, age, behind, .. } = self;
        write!(f, "{call}, has waited {} on {}", seconds(*age), waiting.named())?;
        if behind.is_empty() {
            return write!(f, ", and every rank has entered it");
        }
        let (shown, rest) = behind.split_at(behind.len().min(SHOWN));
        let mut parts =
            Vec::from_iter(shown.iter().map(|(ranks, doing)| format!("{} ({doing})", ranks.named())));
        let rest = RankSet::from_iter(rest.iter().flat_map(|(ranks, _)| ranks.iter()));
        parts.extend((!rest.is_empty()).then(|| rest.named()));
        write!(f, " for {}", parts.join(" and "))
    }
}

/// A span to about three digits: `12.3 µs`, `450 ms`, `61.0 s`.
pub fn seconds(span: Duration) -> String {
    let (value, unit) = match span.as_secs_f64() {
        seconds if seconds >= 1.0 => (seconds, "s"),
        seconds if seconds >= 1e-3 => (seconds * 1e3, "ms"),
        seconds => (seconds * 1e6, "µs"),
    };
    format!("{value:.*} {unit}", usize::from(value < 100.0))
}
