//! Sets of ranks, short on the wire and on the screen.

use std::{collections::BTreeSet, fmt};

use allfold_transport::MAX_WORLD_SIZE;
use serde::{Deserialize, Serialize};

/// How many runs a set shows.
const SHOWN: usize = 8;

/// Ranks of the world, as sorted runs from a first to a last. It shows as `0-3, 7`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RankSet(Vec<(usize, usize)>);

impl RankSet {
    /// In order. A set from the wire gives no more than a job can have.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().flat_map(|&(first, last)| first..=last).take(MAX_WORLD_SIZE)
    }

    /// Whether it has no rank.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `rank 3`, or `ranks 0-3, 7`.
    pub fn named(&self) -> String {
        format!("rank{} {self}", if self.iter().nth(1).is_some() { "s" } else { "" })
    }
}

impl FromIterator<usize> for RankSet {
    fn from_iter<I: IntoIterator<Item = usize>>(ranks: I) -> Self {
        let sorted = Vec::from_iter(BTreeSet::from_iter(ranks));
        Self(sorted.chunk_by(|a, b| a + 1 == *b).map(|run| (run[0], run[run.len() - 1])).collect())
    }
}

impl fmt::Display for RankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shown, rest) = self.0.split_at(self.0.len().min(SHOWN));
        let run =
            |&(first, last): &_| if first == last { format!("{first}") } else { format!("{first}-{last}") };
        let text = Vec::from_iter(shown.iter().map(run)).join(", ");
        match Self(rest.to_vec()).iter().count() {
            0 => f.pad(&text),
            more => f.pad(&format!("{text} and {more} more")),
        }
    }
}

#[test]
fn runs_are_joined_and_a_long_list_is_cut() {
    assert_eq!(RankSet::from_iter([7, 2, 0, 1, 2]).named(), "ranks 0-2, 7");
    assert_eq!(RankSet::from_iter([3]).named(), "rank 3");
    assert_eq!(RankSet::from_iter((0..40).step_by(2)).to_string(), "0, 2, 4, 6, 8, 10, 12, 14 and 12 more");
    assert_eq!(RankSet(vec![(0, usize::MAX)]).iter().count(), MAX_WORLD_SIZE);
}
