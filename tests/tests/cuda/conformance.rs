//! The conformance suite, and the checks that the GPU check shares.

use allfold::{Communicator, Cuda, Host};
use allfold_tests::{Links, Suite, cuda_checks};

use crate::{
    in_processes,
    stand_in::{self, gpu},
};

#[test]
fn staged_calls_conform() {
    for size in [1, 2, 3] {
        Links::Shm.run(size, |world| Suite::default().run(world, &gpu(0).direct(false)).unwrap());
    }
}

#[test]
fn staged_calls_conform_with_least_segments_and_links() {
    Links::Memory
        .run_narrow(3, |world| Suite::with_least_segments().run(world, &gpu(0).direct(false)).unwrap());
}

#[test]
fn calls_on_the_default_stream_conform() {
    stand_in::load();
    Links::Memory.run(2, |world| Suite::default().run(world, &Cuda::new(world.rank()).unwrap()).unwrap());
}

/// Whichever ranks are on the host, those on a GPU must find that out and stage.
#[test]
fn cuda_ranks_conform_among_host_ranks() {
    let suite = Suite { segment_bytes: Some(200), long_count: 601, ..Suite::default() };
    let run = |world: &Communicator, suite: &Suite, hosts: &[usize]| {
        if hosts.contains(&world.rank()) { suite.run(world, &Host) } else { suite.run(world, &gpu(0)) }
            .unwrap()
    };
    Links::Shm.run(2, |world| run(world, &Suite::default(), &[0]));
    Links::Memory.run_narrow(4, |world| run(world, &suite, &[2]));
    Links::Mixed.run(5, |world| run(world, &suite, &[0, 1, 3]));
}

#[test]
fn compressed_calls_keep_their_bound() {
    Links::Mixed.run(3, |world| Suite::default().check_compressed(world, &gpu(0), 36).unwrap());
}

#[test]
fn unaligned_views_give_the_hosts_bits() {
    for size in [2, 3] {
        Links::Memory.run(size, |world| cuda_checks::unaligned_views(world, &gpu(0)));
    }
}

#[test]
fn snippets_reduce_or_show_the_compilers_text() {
    cuda_checks::snippets_compile(&gpu(0));
    Links::Shm.run(3, |world| cuda_checks::snippets_reduce(world, &gpu(0)));
}

#[test]
#[ignore = "needs NVRTC on the library path, which `kernels/cuda/build_ptx.py --library-path` prints"]
fn the_real_nvrtc_compiles_snippets() {
    in_processes(1, &[("STAND_IN_VERSION", "13000")], |_| {
        stand_in::load_driver();
        cuda_checks::snippets_compile(&Cuda::new(0).unwrap());
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU and NVRTC; the GPU check runs the same"]
fn a_real_gpu_conforms() {
    in_processes(3, &[], |world| {
        let cuda = Cuda::new(0).unwrap();
        Suite::default().run(world, &cuda).unwrap();
        cuda_checks::unaligned_views(world, &cuda);
        cuda_checks::foreign_memory(world, 0);
        cuda_checks::freed_and_reused(world, &cuda);
        cuda_checks::long_messages(world, &cuda);
        cuda_checks::snippets_reduce(world, &cuda);
    });
}
