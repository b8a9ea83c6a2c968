//! Prices the methods that apply to a call, and takes the cheapest.

use std::time::Duration;

use allfold_algorithms::{Algorithm, Call, Collective, Counts, Method, NotApplicable};

use crate::{
    Buffers, Cluster, Form, LinkClass, Profile, Rules, Topology, Tuning,
    formulas::Formulas,
    stage::{self, Pipelining, Stage},
    window::{self, Window},
};

/// Counts for each pair differ by rank, so such a call is priced as if each pair swapped this much.
const ASSUMED_PAIR_BYTES: usize = 64 << 10;

/// Calls that only swap blocks need none in the cache, and their single copies are quicker if long.
const SEGMENTS_PER_SWAP: usize = 8;

/// What a caller decides in place of the planner. All ranks must give the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Overrides {
    /// The algorithm. Where it has two forms, the planner still picks one.
    pub algorithm: Option<Algorithm>,
    /// The number of rings, if the call runs on rings that can share it. By default, 1.
    pub channels: Option<usize>,
    /// The bytes of each chunk in a segment, as far as the limit on scratch memory allows. A buffer
    /// larger than this takes an algorithm's bulk form.
    pub segment_bytes: Option<usize>,
}

/// How to carry out a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Choice {
    /// What builds the schedule.
    pub method: Method,
    /// The elements of each chunk in one segment, at least 1.
    pub segment: usize,
    /// The segments in flight, at least 1.
    pub lanes: usize,
}

/// One way to carry out a call, with its price.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Candidate {
    /// The way.
    pub choice: Choice,
    /// The predicted time, once the ranks are connected.
    pub time: Duration,
    /// A call's share of the time to connect ranks that are not neighbours.
    pub connecting: Duration,
    /// At most this many rounds of messages lie between the first rank's start and the last one's end.
    pub rounds: u64,
    /// No rank sends, or receives, more bytes than this.
    pub bytes: u64,
    /// No rank needs more scratch slots a lane than this.
    pub scratch_slots: usize,
}

/// Chooses how one group carries out its calls.
#[derive(Clone, Debug)]
pub struct Planner {
    topology: Topology,
    profile: Profile,
    rules: Vec<(Collective, Rules)>,
}

impl Planner {
    /// A planner for a group on `topology`.
    pub fn new(topology: Topology, profile: Profile) -> Self {
        Self { topology, profile, rules: Vec::new() }
    }

    /// A planner with the costs of `tuning`, and its rules too if they are for a group like this one.
    pub fn tuned(topology: Topology, tuning: &Tuning) -> Self {
        let applies =
            !tuning.rules.is_empty() && tuning.cluster.difference(&Cluster::of(&topology)).is_none();
        Self {
            topology,
            profile: tuning.profile,
            rules: if applies { tuning.rules.clone() } else { Vec::new() },
        }
    }

    /// The planner of the same group when every member has such `buffers`. A profile's rules were not
    /// measured so.
    pub fn with_buffers(&self, buffers: Buffers) -> Self {
        Self::new(
            self.topology.clone().with_buffers(buffers),
            self.profile.with_buffers(buffers, self.hosts().len()),
        )
    }

    /// What it plans for.
    pub fn buffers(&self) -> Buffers {
        self.topology.buffers
    }

    /// Where the group's members are.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// Each member's host, as [`allfold_algorithms::build`] takes them.
    pub fn hosts(&self) -> &[usize] {
        self.topology.hosts()
    }

    /// The fastest way to carry out `call`, on elements of `element_bytes`, within `overrides`.
    ///
    /// # Errors
    ///
    /// If the forced algorithm does not apply, or the number of channels is out of range.
    pub fn choose(
        &self,
        call: &Call,
        element_bytes: usize,
        overrides: Overrides,
    ) -> Result<Choice, NotApplicable> {
        Ok(self.candidates_with(call, element_bytes, overrides)?[0].choice)
    }

    /// Every method that applies to `call`, the fastest first.
    pub fn candidates(&self, call: &Call, element_bytes: usize) -> Vec<Candidate> {
        self.candidates_with(call, element_bytes, Overrides::default())
            .expect("only an override can be refused")
    }

    /// Every method that applies to `call` within `overrides`, the fastest first: by a
    /// [`rule`](Self::rule), or else by prediction. There is at least one.
    ///
    /// # Errors
    ///
    /// As for [`choose`](Self::choose).
    pub fn candidates_with(
        &self,
        call: &Call,
        element_bytes: usize,
        overrides: Overrides,
    ) -> Result<Vec<Candidate>, NotApplicable> {
        let element_bytes = element_bytes.max(1);
        let mut methods = Method::all_for(call, self.hosts(), overrides.channels.unwrap_or(1))?;
        if let Some(algorithm) = overrides.algorithm {
            methods.retain(|method| method.algorithm == algorithm);
            if methods.is_empty() {
                Method { algorithm, bulk: false, channels: 1 }.validated(call, self.hosts())?;
            }
        }
        if let (Some(segment_bytes), Counts::Equal(count)) = (overrides.segment_bytes, &call.counts)
            && count.saturating_mul(element_bytes) > segment_bytes
        {
            let all = methods.clone();
            methods.retain(|&method| method.bulk || !all.contains(&Method { bulk: true, ..method }));
        }
        let price = |method| self.price(call, element_bytes, method, overrides.segment_bytes);
        let mut candidates: Vec<_> = methods.into_iter().map(price).collect();
        let ruled = self.rule(call, element_bytes);
        candidates.sort_by_key(|candidate| {
            (
                Some(candidate.choice.method.into()) != ruled,
                candidate.time.saturating_add(candidate.connecting),
            )
        });
        Ok(candidates)
    }

    /// What a profile says is fastest for `call`, whatever the costs predict.
    pub fn rule(&self, call: &Call, element_bytes: usize) -> Option<Form> {
        let (_, rules) = self.rules.iter().find(|(collective, _)| *collective == call.collective)?;
        let (whole, _) = lengths(call, self.hosts().len(), element_bytes.max(1));
        *rules.range(..=saturate(whole * element_bytes as u128)).next_back()?.1
    }

    /// The segment and the lanes of a call whose chunks have at most `longest` elements, and which takes
    /// `scratch_slots` a lane. Without `segment_bytes`, the slowest link's are taken.
    pub fn window(
        &self,
        longest: usize,
        element_bytes: usize,
        scratch_slots: usize,
        segment_bytes: Option<usize>,
    ) -> (usize, usize) {
        let link = self.profile.link(self.topology.slowest());
        let segment = (segment_bytes.unwrap_or(link.segment_bytes) / element_bytes).max(1);
        let Window { segment, lanes } =
            Window { segment, lanes: window::lanes(link, self.topology.round_trip) }
                .filled_by(longest)
                .within(self.profile.scratch_bytes / element_bytes, scratch_slots);
        (segment, lanes)
    }

    pub(crate) fn price(
        &self,
        call: &Call,
        element_bytes: usize,
        method: Method,
        segment_bytes: Option<usize>,
    ) -> Candidate {
        let parts = method.parts(call, self.hosts());
        let (whole, part) = lengths(call, parts, element_bytes);
        let longest_chunk = part.div_ceil(method.channels);

        let link = self.profile.link(self.topology.slowest());
        let is_swap =
            matches!(call.collective, Collective::AllToAll | Collective::AllGather | Collective::AllGatherV);
        let is_copied = self.topology.slowest() == LinkClass::SharedMemory && self.buffers() == Buffers::Any;
        let usual_bytes =
            link.segment_bytes.saturating_mul(if is_swap && is_copied { SEGMENTS_PER_SWAP } else { 1 });
        let longest = if matches!(call.counts, Counts::PerPair { .. }) { usize::MAX } else { longest_chunk };
        let scratch_slots = window::scratch_slots(call, method, self.hosts(), parts * method.channels);
        let (segment, lanes) =
            self.window(longest, element_bytes, scratch_slots, segment_bytes.or(Some(usual_bytes)));

        let (whole, part) = (whole * element_bytes as u128, part as u128 * element_bytes as u128);
        let formulas = Formulas { topology: &self.topology, whole, part, reproducible: call.reproducible };
        let mut stages = formulas.stages(call.collective, method);
        if method.scales(call, self.hosts()) {
            stages.push(Stage::IDLE.copying(whole));
        }
        let pipelining = Pipelining {
            segments: longest_chunk.div_ceil(segment).max(1) as u128,
            lanes: lanes as u128,
            one_way: matches!(call.collective, Collective::Reduce | Collective::Broadcast)
                || call.collective.is_scan(),
        };
        let nanoseconds = stage::nanoseconds(&stages, pipelining, &self.profile, &self.topology);
        let total = |amount: fn(&Stage) -> u128| saturate(stages.iter().map(amount).sum());
        Candidate {
            choice: Choice { method, segment, lanes },
            time: Duration::from_nanos(saturate(nanoseconds)),
            connecting: Duration::from_nanos(saturate(stage::connecting_nanoseconds(
                &stages,
                &self.topology,
            ))),
            rounds: total(|stage| stage.rounds),
            bytes: total(|stage| stage.sent).max(total(|stage| stage.received)),
            scratch_slots,
        }
    }
}

/// The elements of the whole buffer, and of the largest of its `parts`.
fn lengths(call: &Call, parts: usize, element_bytes: usize) -> (u128, usize) {
    let equal = |count: usize| (count as u128 * parts as u128, count);
    match (call.collective, &call.counts) {
        (Collective::Barrier, _) => (0, 0),
        (collective, &Counts::Equal(count)) if collective.counts_whole_buffer() => {
            (count as u128, count.div_ceil(parts))
        }
        (_, &Counts::Equal(count)) => equal(count),
        (_, Counts::PerRank(counts)) => {
            (counts.iter().map(|&count| count as u128).sum(), counts.iter().copied().max().unwrap_or(0))
        }
        (_, Counts::PerPair { .. }) => equal(ASSUMED_PAIR_BYTES.div_ceil(element_bytes)),
    }
}

fn saturate(amount: u128) -> u64 {
    amount.try_into().unwrap_or(u64::MAX)
}
