//! How the driver and NVRTC are found, and what the build asks of cudarc.

use allfold::{Cuda, CudaKernel};
use allfold_tests::{cuda_checks, processes};

use crate::{LONG, assert_says, in_processes, stand_in};

/// Features add up over a whole build, and cudarc refuses two ways to link.
#[test]
fn the_way_to_link_is_left_to_other_crates() {
    let manifest = include_str!("../../../Cargo.toml");
    let cudarc = manifest.lines().find(|line| line.starts_with("cudarc = ")).unwrap();
    for choice in ["\"dynamic-", "\"static-"] {
        assert!(!cudarc.contains(choice), "{cudarc}");
    }
}

/// The variable hides the GPUs of a machine that has a driver.
#[test]
fn with_no_driver_the_error_says_so_and_host_calls_work() {
    in_processes(2, &[("CUDA_VISIBLE_DEVICES", "")], |world| {
        assert_says(Cuda::new(0), "CUDA driver");
        assert_says(Cuda::count(), "CUDA driver");
        processes::checked_sum(world, LONG).unwrap();
    });
}

#[test]
fn a_stub_that_hides_the_driver_is_named() {
    in_processes(1, &[], |_| {
        ["stub.so", "libcuda.so.1"].into_iter().for_each(stand_in::load_library);
        assert_says(Cuda::new(0), "take its `stubs` folder off the library path");
    });
}

#[test]
fn an_old_driver_is_named() {
    in_processes(1, &[("STAND_IN_VERSION", "11080")], |_| {
        stand_in::load_driver();
        assert_says(Cuda::new(0), "the driver is for CUDA 11.8");
    });
}

#[test]
fn nvrtc_13_serves_a_driver_for_cuda_13() {
    in_processes(1, &[("STAND_IN_VERSION", "13020")], |_| {
        stand_in::load_driver();
        stand_in::load_library("libnvrtc.so.13");
        cuda_checks::snippets_compile(&Cuda::new(0).unwrap());
    });
}

#[test]
fn a_driver_for_cuda_12_asks_for_its_own_nvrtc_and_takes_it_later() {
    in_processes(1, &[], |_| {
        stand_in::load_driver();
        stand_in::load_library("libnvrtc.so.13");
        let cuda = Cuda::new(0).unwrap();
        // This machine may have a real one.
        if let Err(error) = CudaKernel::<u32>::new(&cuda, "__device__ T combine(T a, T) { return a; }") {
            assert!(error.to_string().contains("put libnvrtc.so.12 or libnvrtc.so on"), "{error}");
        }
        stand_in::load_library("libnvrtc.so.12");
        cuda_checks::snippets_compile(&cuda);
    });
}
