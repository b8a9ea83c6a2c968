//! Who must be among a group's survivors for them to go on.
//!
//! A fixed number does not keep a job that grows from splitting: a minority could fill up with
//! newcomers. So the survivors may also have to be a majority of the last group that all its members
//! entered, and of every later one, since others may have got further. This is dynamic linear voting.

/// What survivors need in order to go on.
pub struct Quorum {
    pub(crate) min_ranks: usize,
    /// The groups to be a majority of, without the ranks that have ended. Each is in order.
    groups: Vec<Vec<usize>>,
}

impl Quorum {
    /// At least this many, whoever they are.
    pub fn of(min_ranks: usize) -> Self {
        Self { min_ranks, groups: Vec::new() }
    }

    /// Also a majority of these sorted `members`.
    pub fn add_group(&mut self, members: &[usize]) {
        self.groups.push(members.to_vec());
    }

    /// Takes in that all members of the last group have entered it, so that none is in another.
    pub fn forget_earlier_groups(&mut self) {
        self.groups.drain(..self.groups.len().saturating_sub(1));
    }

    /// The ranks that could go on elsewhere, if those that stay lack a majority. A rank that has ended
    /// goes on nowhere, and of two halves the one with the lowest rank does.
    pub(crate) fn missing_majority(
        &mut self,
        stays: impl Fn(usize) -> bool,
        has_ended: impl Fn(usize) -> bool,
    ) -> Option<Vec<usize>> {
        self.groups.iter_mut().for_each(|group| group.retain(|&rank| stays(rank) || !has_ended(rank)));
        self.groups.iter().find_map(|group| {
            let (here, missing): (Vec<usize>, Vec<usize>) = group.iter().partition(|&&rank| stays(rank));
            (here.len() < missing.len() || (here.len() == missing.len() && here > missing)).then_some(missing)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn goes_on(groups: &[&[usize]], staying: &[usize], ended: &[usize]) -> bool {
        let mut quorum = Quorum::of(1);
        groups.iter().for_each(|group| quorum.add_group(group));
        quorum.missing_majority(|rank| staying.contains(&rank), |rank| ended.contains(&rank)).is_none()
    }

    #[test]
    fn exactly_one_side_of_any_cut_goes_on() {
        let all = [0, 2, 3, 5, 7, 8];
        for size in 2..=all.len() {
            for cut in 1..(1 << size) - 1 {
                let side =
                    |bit| Vec::from_iter((0..size).filter(|at| cut >> at & 1 == bit).map(|at| all[at]));
                assert_ne!(goes_on(&[&all[..size]], &side(0), &[]), goes_on(&[&all[..size]], &side(1), &[]));
            }
        }
    }

    #[test]
    fn ranks_that_have_ended_do_not_count() {
        assert!(!goes_on(&[&[0, 1, 2]], &[2], &[0]));
        assert!(goes_on(&[&[0, 1, 2]], &[2], &[0, 1]));
    }

    #[test]
    fn newcomers_do_not_make_up_for_members_that_never_entered_their_group() {
        assert!(!goes_on(&[&[0, 1, 2], &[0, 1, 2, 3, 4]], &[0, 3, 4], &[]));
        assert!(goes_on(&[&[0, 1, 2, 3, 4]], &[0, 3, 4], &[]));
    }
}
