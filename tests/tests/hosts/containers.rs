//! Containers on one machine, whose host name says nothing of what they share.

use std::fs;

use allfold::{Communicator, Host, Route};
use allfold_tests::processes::{Job, as_rank, checked_sum};

use crate::network::{Network, SECRET};

#[test]
#[ignore = "needs root"]
fn one_name_separate_containers_and_1_mib_of_dev_shm() {
    as_rank(|_| {
        let world = Communicator::from_env().unwrap();
        let (mate, stranger) = (world.rank() ^ 1, world.rank() ^ 2);
        assert_eq!([world.link_to(mate), world.link_to(stranger)], [Some("shm"), Some("tls")]);
        checked_sum(&world, 4 << 20).unwrap();
        // Each has the same process number, and must not take its own memory for its mate's.
        let (pair, len) = (world.group("pair", &[world.rank() & 2, world.rank() | 1]).unwrap(), 1 << 20);
        let mut shared = world.allocate::<u8>(2 * len).unwrap();
        for buffer in [&mut shared[..], &mut vec![0; 2 * len]] {
            buffer.fill(pair.rank() as u8 + 1);
            assert_eq!(pair.on(&Host).all_gather(buffer).unwrap().route, Route::Link);
            assert!(buffer == [vec![1; len], vec![2; len]].concat());
        }
        drop((pair, world));
        assert_eq!(fs::read_dir("/dev/shm").unwrap().count(), 0);
    });
    // As in a pod, each pair has one network, but its own mounts and process ids.
    let (network, mut job) = (Network::ipv4(2), Job::default());
    let script = "hostname same && mount -t tmpfs -o size=1M shm /dev/shm && \"$@\"";
    let container =
        ["unshare", "--mount", "--uts", "--ipc", "--pid", "--fork", "--mount-proc", "sh", "-c", script, "-"];
    for rank in 0..4 {
        let mut command = job.rank(rank, 4, &[&network.hosts[rank / 2].entrance()[..], &container].concat());
        job.start(command.env("MASTER_ADDR", network.ip(0)).env("ALLFOLD_SECRET", SECRET));
    }
    job.finish().unwrap();
}
