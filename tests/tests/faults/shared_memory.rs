//! Processes that read each other's memory, may not, or die meanwhile.
#![allow(unsafe_code)]

use std::fs;

use allfold::{Communicator, Host, ReduceOp, Route};
use allfold_tests::processes::Scenario;
use rustix::process::Signal;

use crate::losses::assert_lost;

const LONG: usize = 1 << 20;

/// The permissions of this process's mappings of shared buffers, sorted.
fn mappings() -> Vec<String> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let ours = maps.lines().filter(|line| line.contains("allfold-buffers"));
    let mut permissions: Vec<_> = ours.map(|line| line.split(' ').nth(1).unwrap().to_owned()).collect();
    permissions.sort();
    permissions
}

fn gather(world: &Communicator) -> allfold::Result<Route> {
    let mut all = vec![0; 2 * LONG];
    let stats = world.on(&Host).all_gather_into(&vec![world.rank() as u32 + 1; LONG], &mut all)?;
    assert!(all == [vec![1; LONG], vec![2; LONG]].concat());
    Ok(stats.route)
}

#[test]
fn a_peers_buffers_are_mapped_for_reading_until_it_dies() {
    Scenario::of(2).over_shared_memory(|world, notes| {
        let mut buffer = world.allocate::<u32>(LONG).unwrap();
        buffer.fill(world.rank() as u32 + 1);
        assert_eq!(world.on(&Host).all_reduce(&mut buffer, ReduceOp::Sum).unwrap().route, Route::Shared);
        assert!(buffer.iter().all(|&sum| sum == 3));
        assert_eq!(mappings(), ["r--s", "rw-s"]);
        notes.barrier("summed", &world);
        if world.rank() == 1 {
            notes.die(Some(Signal::KILL));
        }
        let error = world.on(&Host).all_reduce(&mut buffer, ReduceOp::Sum).unwrap_err();
        assert_lost(&error, notes, 1, "exited without a goodbye");
        assert_eq!(mappings(), ["rw-s"]);
    });
}

#[test]
fn a_rank_that_dies_while_it_is_copied_from_is_named() {
    Scenario::of(2).over_shared_memory(|world, notes| {
        gather(&world).unwrap();
        notes.barrier("gathered", &world);
        let error = std::thread::scope(|scope| {
            if world.rank() == 1 {
                scope.spawn(|| {
                    notes.wait("busy");
                    notes.die(Some(Signal::KILL))
                });
            } else {
                notes.post("busy");
            }
            std::iter::repeat_with(|| gather(&world)).find_map(Result::err).unwrap()
        });
        assert_lost(&error, notes, 1, "exited without a goodbye");
    });
}

/// Makes `process_vm_readv` fail on this thread, as a container's filter does.
fn forbid_single_copies() {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_process_vm_readv as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel only reads the filter, which outlives the call.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter) }, 0);
}

#[test]
fn ranks_that_may_not_read_each_other_use_the_link() {
    Scenario::of(2).over_shared_memory(|world, _| {
        forbid_single_copies();
        (0..2).for_each(|_| assert_eq!(gather(&world).unwrap(), Route::Link));
    });
}
