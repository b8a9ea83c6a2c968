//! Calls and planners for the tests.

use allfold_algorithms::{Call, Collective, Counts, Scaling};
use allfold_planner::{LinkClass, Planner, Profile, Topology};

pub fn call(collective: Collective, count: usize) -> Call<'static> {
    let counts = Counts::Equal(if collective == Collective::Barrier { 0 } else { count });
    Call { collective, counts, root: 0, in_place: true, scaling: Scaling::Never, reproducible: false }
}

pub fn planner(host_sizes: &[usize]) -> Planner {
    Planner::new(Topology::cluster(host_sizes, LinkClass::SharedMemory), Profile::default())
}
