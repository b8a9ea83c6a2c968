//! A barrier by signals at doubling distances.

use crate::{builder::Builder, group::Group};

/// After the round at distance `d`, a rank has heard, at first or second hand, from the `2 d - 1`
/// ranks behind it.
///
/// `log p` rounds of one signal a rank.
pub fn barrier(schedule: &mut Builder, group: Group) {
    for distance in group.doubling_distances() {
        schedule.round().signal(group.ahead(distance)).await_signal(group.behind(distance));
    }
}
