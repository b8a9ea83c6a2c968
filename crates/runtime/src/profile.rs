//! A group as the planner sees it.

use allfold_planner::{LinkClass, Topology};
use allfold_transport::Site;

/// What the planner is told of a group whose members are at `sites`, by position.
pub fn topology(sites: impl Iterator<Item = Site>) -> Topology {
    let mut numbers = std::collections::HashMap::new();
    let (mut within_host, mut cores) = (LinkClass::SharedMemory, Vec::new());
    let hosts = sites.map(|site| {
        if numbers.contains_key(&site.host) && !site.shares_memory {
            within_host = LinkClass::Network;
        }
        *numbers.entry(site.host).or_insert_with(|| {
            cores.push(site.cores);
            cores.len() - 1
        })
    });
    Topology::new(hosts.collect(), within_host).with_cores(|host| cores[host])
}
