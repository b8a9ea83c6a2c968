//! What the Python package uses for memory that other libraries' streams share.

use allfold::{Cuda, CudaBuffer, CudaPointer, Local};
use allfold_device::{free_after_all_streams, wait_for_stream};
use allfold_tests::TypedDevice;

use crate::{
    assert_says, in_processes,
    stand_in::{self, Capture, Hold, PLAIN, gpu},
};

/// Frees a result that another stream has yet to read, and tells how often the host waited.
#[allow(unsafe_code)]
fn free_while_read(ordinal: usize, is_held: bool) -> u64 {
    let (home, reader) = (gpu(ordinal), gpu(ordinal));
    let (result, mut copy) = (home.put(&[7_u8; 99]), reader.put(&[0_u8; 99]));
    home.stream().synchronize().unwrap();
    let hold = is_held.then(|| Hold::new(reader.stream()));
    // SAFETY: it is freed only after the reader's work, which is what this tests.
    let mut shared = unsafe { CudaPointer::<u8>::new(result.address(), 99) };
    let buffers = [(&reader, &mut shared as &mut dyn CudaBuffer<u8>), (&reader, &mut copy as _)];
    Local::<u8, Cuda>::new(buffers).broadcast(0).unwrap();

    let allocated = stand_in::allocated_blocks();
    let waits = stand_in::count(|| free_after_all_streams(result).unwrap()).waits;
    // This runs every stream that is not held.
    home.stream().context().synchronize().unwrap();
    assert_eq!(stand_in::allocated_blocks(), allocated - u64::from(!is_held));
    drop(hold);
    assert!(reader.get(&copy) == [7; 99]);
    home.stream().context().synchronize().unwrap();
    assert_eq!(stand_in::allocated_blocks(), allocated - 1);
    waits
}

#[test]
fn a_result_is_freed_after_every_stream_and_the_host_does_not_wait() {
    in_processes(1, &[("STAND_IN_VERSION", "12050")], |_| assert_eq!(free_while_read(0, true), 0));
}

#[test]
fn on_an_older_driver_the_host_waits() {
    in_processes(1, &[("STAND_IN_VERSION", "12040")], |_| assert_eq!(free_while_read(0, false), 1));
}

#[test]
fn without_memory_pools_the_host_waits() {
    in_processes(1, &[("STAND_IN_VERSION", "12050")], |_| assert_eq!(free_while_read(PLAIN, false), 1));
}

#[test]
fn waiting_after_a_failure_spoils_no_capture() {
    in_processes(1, &[], |_| {
        let (captured, other) = (gpu(0), gpu(0));
        let capture = Capture::begin(captured.stream());
        assert_says(wait_for_stream(captured.stream()), "cannot be captured");
        assert_eq!(stand_in::count(|| wait_for_stream(other.stream()).unwrap()).waits, 1);
        assert!(capture.ends_empty());
    });
}
