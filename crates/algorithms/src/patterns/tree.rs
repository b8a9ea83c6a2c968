//! Trees whose root is the member at index 0.
//!
//! ```text
//!   binomial      0              binary      0
//!               / | \                      /   \
//!              4  2  1                    1     2
//!             / \  \                     / \   / \
//!            6   5  3                   3   4 5   6
//!            |                          |
//!            7                          7
//! ```

use crate::{
    builder::Builder,
    group::{Blocks, Group},
};

#[derive(Clone, Copy)]
pub enum Shape {
    /// A rank turns to one child a round, and the root has `log p`: best for short buffers.
    Binomial,
    /// A rank serves its two children at once, so segments can follow each other down the tree.
    Binary,
}

/// Each rank folds its children's buffers with its own, and passes the result to its parent.
///
/// At most `log p` rounds; a rank receives `n` from each child.
pub fn reduce(schedule: &mut Builder, group: Group, shape: Shape, blocks: &[usize]) {
    for mut members in shape.children_by_round(group).into_iter().rev() {
        members.push(group.own());
        members.sort_unstable();
        schedule.round().fold(members, blocks);
    }
    if let Some(parent) = shape.parent(group) {
        schedule.round().send(parent, blocks);
    }
}

/// Each rank passes what its parent sent to its children.
///
/// At most `log p` rounds; a rank sends `n` to each child.
pub fn broadcast(schedule: &mut Builder, group: Group, shape: Shape, blocks: &[usize]) {
    if let Some(parent) = shape.parent(group) {
        schedule.round().receive(parent, blocks);
    }
    for children in shape.children_by_round(group) {
        let round = schedule.round();
        for child in children {
            round.send(child, blocks);
        }
    }
}

/// Each rank collects the blocks of its binomial subtree, and passes them to its parent.
///
/// `log p` rounds; the root receives `(p - 1) / p` of the buffer.
pub fn gather(schedule: &mut Builder, group: Group, blocks: &Blocks) {
    for child in binomial_children(group) {
        schedule.round().receive(group.at(child), blocks.of_all(subtree(group, child)));
    }
    if let Some(parent) = Shape::Binomial.parent(group) {
        schedule.round().send(parent, blocks.of_all(subtree(group, group.index())));
    }
}

/// Each rank gets the blocks of its binomial subtree, and passes each child those of its own.
///
/// `log p` rounds; the root sends `(p - 1) / p` of the buffer.
pub fn scatter(schedule: &mut Builder, group: Group, blocks: &Blocks) {
    if let Some(parent) = Shape::Binomial.parent(group) {
        schedule.round().receive(parent, blocks.of_all(subtree(group, group.index())));
    }
    for child in binomial_children(group).rev() {
        schedule.round().send(group.at(child), blocks.of_all(subtree(group, child)));
    }
}

/// Each owner in turn broadcasts its block down a binomial tree.
///
/// At most `p log p` rounds; with equal blocks, each rank sends `(p - 1) / p` of the buffer.
pub fn all_gather(schedule: &mut Builder, group: Group, blocks: &Blocks) {
    for (index, owner) in group.members().enumerate() {
        broadcast(schedule, group.starting_at(index), Shape::Binomial, &blocks.of(owner));
    }
}

impl Shape {
    fn parent(self, group: Group) -> Option<usize> {
        let index = group.index();
        (index > 0).then(|| match self {
            Self::Binomial => group.at(index & (index - 1)),
            Self::Binary => group.at((index - 1) / 2),
        })
    }

    /// This rank's children, as a broadcast reaches them.
    fn children_by_round(self, group: Group) -> Vec<Vec<usize>> {
        match self {
            Self::Binomial => binomial_children(group).rev().map(|child| vec![group.at(child)]).collect(),
            Self::Binary => {
                let first = 2 * group.index() + 1;
                vec![(first..group.size().min(first + 2)).map(|child| group.at(child)).collect()]
            }
        }
    }
}

/// The index after the binomial subtree of `index`, which spans its lowest set bit.
fn subtree_end(group: Group, index: usize) -> usize {
    if index == 0 { group.size() } else { group.size().min(index + (1 << index.trailing_zeros())) }
}

fn subtree(group: Group<'_>, index: usize) -> impl Iterator<Item = usize> {
    (index..subtree_end(group, index)).map(move |member| group.at(member))
}

/// The indices of this rank's children, the one with the smallest subtree first.
fn binomial_children(group: Group) -> impl DoubleEndedIterator<Item = usize> {
    let (index, end) = (group.index(), subtree_end(group, group.index()));
    group.doubling_distances().map(move |distance| index + distance).filter(move |&child| child < end)
}
