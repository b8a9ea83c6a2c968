//! A group's programs, chosen and built once for each distinct call.

use std::{collections::HashMap, sync::Arc};

use allfold_algorithms::{Algorithm, Call, Counts, build, executor::Program};
use allfold_planner::{LinkClass, Planner, Profile, Topology, Wishes};
use allfold_transport::Site;
use parking_lot::Mutex;

use super::health::Health;
use crate::{Result, error::not_applicable};

/// A job whose sizes never repeat must not grow without end.
const CACHED_PROGRAMS: usize = 512;

/// A call's program, with what ranks must agree on about it.
pub(crate) struct Prepared {
    pub program: Program,
    pub algorithm: Algorithm,
    pub digest: u64,
    /// Whether several ranks compute the same result.
    pub redundant: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key<'a> {
    call: Call<'a>,
    element_bytes: usize,
    wishes: Wishes,
}

pub(super) struct Plans {
    planner: Planner,
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Cache {
    /// Comparing with the last call is much quicker than hashing.
    last: Option<(Key<'static>, Arc<Prepared>)>,
    all: HashMap<Key<'static>, Arc<Prepared>>,
}

impl Plans {
    /// For a group whose members are at `sites`, by position.
    pub fn new(sites: impl Iterator<Item = Site>) -> Self {
        let mut numbers = HashMap::new();
        let mut within_host = LinkClass::SharedMemory;
        let hosts = sites.map(|site| {
            if numbers.contains_key(&site.host) && !site.shares_memory {
                within_host = LinkClass::Network;
            }
            let unused = numbers.len();
            *numbers.entry(site.host).or_insert(unused)
        });
        let topology = Topology::new(hosts.collect(), within_host);
        Self { planner: Planner::new(topology, Profile::default()), cache: Mutex::default() }
    }

    #[inline]
    pub fn get(
        &self,
        group: &Health,
        call: Call,
        element_bytes: usize,
        wishes: Wishes,
    ) -> Result<Arc<Prepared>> {
        let key = Key { call, element_bytes, wishes };
        let mut cache = self.cache.lock();
        match &cache.last {
            Some((last, prepared)) if *last == key => Ok(prepared.clone()),
            _ => self.look_up(&mut cache, group, key),
        }
    }

    fn look_up(&self, cache: &mut Cache, group: &Health, key: Key) -> Result<Arc<Prepared>> {
        let all: &HashMap<Key, _> = &cache.all;
        let prepared = match all.get(&key) {
            Some(prepared) => prepared.clone(),
            None => {
                let prepared = Arc::new(self.prepare(group, &key)?);
                if cache.all.len() == CACHED_PROGRAMS {
                    cache.all.clear();
                }
                cache.all.insert(key.to_static(), prepared.clone());
                prepared
            }
        };
        // Keeping lists of counts would allocate on every change of call.
        if matches!(key.call.counts, Counts::Equal(_)) {
            cache.last = Some((key.to_static(), prepared.clone()));
        }
        Ok(prepared)
    }

    fn prepare(&self, group: &Health, Key { call, element_bytes, wishes }: &Key) -> Result<Prepared> {
        let hosts = self.planner.hosts();
        let choice = self.planner.choose(call, *element_bytes, *wishes).map_err(not_applicable)?;
        let (method, segment, lanes) = (choice.method, choice.segment, choice.lanes);
        let plan = build(call, method, group.position, hosts).map_err(not_applicable)?;
        let (form, counts): (usize, &[usize]) = match &call.counts {
            Counts::Equal(_) => (0, &[]),
            Counts::PerRank(counts) => (1, counts),
            Counts::PerPair { .. } => (2, &[]),
        };
        let settings = [form, method.bulk.into(), method.channels, segment, lanes];
        Ok(Prepared {
            program: Program::bind(
                &plan,
                call,
                &group.members,
                group.position,
                *element_bytes,
                segment,
                lanes,
            ),
            algorithm: method.algorithm,
            digest: digest(0, settings.iter().chain(counts).chain(hosts).map(|&word| word as u64)),
            redundant: plan.redundant,
        })
    }
}

impl Key<'_> {
    fn to_static(&self) -> Key<'static> {
        Key { call: self.call.to_static(), element_bytes: self.element_bytes, wishes: self.wishes }
    }
}

/// A hash that is the same in every build, which the standard library's does not promise.
#[inline]
pub(crate) fn digest(seed: u64, words: impl IntoIterator<Item = u64>) -> u64 {
    // Each step is SplitMix64's.
    words.into_iter().fold(seed, |state, word| {
        let mixed = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    })
}
