//! Wrong arguments are errors that send nothing, change nothing and leave the group usable.

use allfold::{
    Algorithm, Collective, Communicator, DType, DeviceCollective, ElementType, Error, ErrorKind, Host,
    Message,
    ReduceOp::{self, Sum},
    Reduction, Result,
};
use allfold_tests::{Links, algorithms_for};

use crate::own_transport::run_on_pipes;

const INPUT: &[u8] = &[1; 48];
const HUGE: usize = usize::MAX;

/// A call on rank 0 of 3 with an output of 48 bytes, and words that its error must have.
type WrongCall = (&'static str, fn(DeviceCollective<u8, Host>, &mut [u8]) -> Result<()>);

macro_rules! wrong_calls {
    (|$on:ident, $output:ident| $($words:literal: $call:expr,)*) => {
        &[$(($words, |$on, #[allow(unused_variables)] $output| $call.map(drop)),)*]
    };
}

const LENGTHS: &[WrongCall] = wrong_calls! { |on, output|
    "47": on.all_reduce_into(&INPUT[1..], output, Sum),
    "47": on.reduce_into(&INPUT[1..], output, Sum, 0),
    "47": on.reduce_scatter(&mut output[1..], Sum),
    "16": on.reduce_scatter_into(INPUT, output, Sum),
    "47": on.reduce_scatter_new(&INPUT[1..], Sum),
    "47": on.broadcast_into(&INPUT[1..], output, 0),
    "47": on.all_gather(&mut output[1..]),
    "144": on.all_gather_into(INPUT, output),
    "47": on.gather(&mut output[1..], 0),
    "144": on.gather_into(INPUT, output, 0),
    "47": on.scatter(&mut output[1..], 0),
    "16": on.scatter_into(INPUT, output, 0),
    "47": on.all_to_all(&mut output[1..]),
    "45": on.all_to_all_into(&INPUT[3..], output),
    "47": on.scan_into(&INPUT[1..], output, Sum),
    "47": on.exclusive_scan_into(&INPUT[1..], output, Sum),
    "2 rows of 5": on.all_reduce_sparse(&[1, 2], INPUT, 5),
    "2 rows": on.all_reduce_sparse(&[1, 2], INPUT, HUGE / 2 + 25),
    "f32": on.as_type(DType::F32).all_reduce(&mut output[1..], Sum),
    "f32": on.as_type(DType::F32).send(&INPUT[1..], 1, 0),
    "f32": on.as_type(DType::F32).all_reduce_coalesced(&mut <[_; 2]>::from(output.split_at_mut(2)), Sum),
    "factor": on.as_type(DType::F32).all_reduce(output, Reduction::premul_sum(&INPUT[..8])),
    "factor": on.as_type(DType::F32).all_reduce(output, Reduction::premul_sum(&INPUT[..0])),
    "not 0": on.as_type(ElementType::Plain(0)).broadcast(output, 0),
};

const RANKS: &[WrongCall] = wrong_calls! { |on, output|
    "root 3": on.reduce(output, Sum, 3),
    "root 3": on.reduce_into(INPUT, output, Sum, 3),
    "root 3": on.reduce_new(INPUT, Sum, 3),
    "root 3": on.broadcast(output, 3),
    "root 4294967296": on.broadcast_into(INPUT, output, 1 << 32),
    "root 3": on.gather(output, 3),
    "root 3": on.broadcast_new(INPUT, 3),
    "root 3": on.gather_v_new(INPUT, 3),
    "root 3": on.scatter_v(output, 3, &[16; 3]),
    "rank 3": on.receive_new(Some(3), 0),
    "root": on.scatter(output, HUGE),
    "rank 3": on.send(INPUT, 3, 0),
    "rank 3": on.receive(output, 3, 0),
    "rank 3": on.batch(&[Message::new(INPUT, 1, 0), Message::new(INPUT, 3, 0)], &mut [Message::new(output, 1, 0)]),
};

const COUNTS: &[WrongCall] = wrong_calls! { |on, output|
    "2 counts": on.reduce_scatter_v(output, Sum, &[24, 24]),
    "47": on.reduce_scatter_v(output, Sum, &[16, 16, 15]),
    "46": on.reduce_scatter_v_into(INPUT, output, Sum, &[46, 1, 1]),
    "0 counts": on.reduce_scatter_v_new(INPUT, Sum, &[]),
    "4 counts": on.all_gather_v(output, &[12; 4]),
    "46": on.all_gather_v_into(INPUT, output, &[46, 1, 1]),
    "2 counts": on.all_to_all_v_into(INPUT, output, &[16; 3], &[16, 32]),
    "49": on.all_to_all_v_into(INPUT, output, &[16, 16, 17], &[16; 3]),
    "itself": on.all_to_all_v_into(INPUT, output, &[16; 3], &[15, 16, 17]),
    "47": on.all_to_all_v_new(INPUT, &[16, 16, 15]),
    "47": on.gather_v(output, 0, &[16, 16, 15]),
    "16": on.gather_v(output, 1, &[16; 3]),
    "16": on.gather_v_into(INPUT, output, 1, &[16; 3]),
    "2 counts": on.scatter_v(output, 0, &[24, 24]),
    "46": on.scatter_v_into(INPUT, output, 1, &[46, 1, 1]),
    // Each of these totals wraps round to the buffer's length.
    "overflows": on.reduce_scatter_v(output, Sum, &[48, HUGE, 1]),
    "overflows": on.reduce_scatter_v_new(INPUT, Sum, &[HUGE, 48, 1]),
    "overflows": on.all_gather_v_into(INPUT, output, &[48, HUGE, 1]),
    "overflows": on.all_to_all_v_into(INPUT, output, &[48, 0, 0], &[48, HUGE, 1]),
    "overflows": on.all_to_all_v_new(INPUT, &[48, HUGE, 1]),
    "needs": on.as_type(DType::U64).all_gather_v(output, &[6, 1 << 61, 0]),
};

const OPERATIONS: &[WrongCall] = wrong_calls! { |on, output|
    "avg": on.all_reduce(output, ReduceOp::Avg),
    "avg": on.all_reduce(&mut [], ReduceOp::Avg),
    "avg": on.as_type(DType::Bool).reduce(output, ReduceOp::Avg, 0),
    "premul-sum": on.as_type(DType::I64).reduce_scatter(output, ReduceOp::PremulSum(2.0)),
    "premul-sum": on.all_reduce(output, Reduction::premul_sum(&INPUT[..1])),
    "no avg": on.as_type(DType::F32).scan(output, ReduceOp::Avg),
    "band": on.as_type(DType::F32).all_reduce(output, ReduceOp::Band),
    "bor": on.as_type(DType::F16).reduce_new(INPUT, ReduceOp::Bor, 0),
    "bxor": on.as_type(DType::F64).all_reduce_coalesced(&mut [output], ReduceOp::Bxor),
    "kernel": on.as_type(ElementType::Plain(12)).all_reduce(output, Sum),
    "kernel": on.as_type(ElementType::Plain(48)).all_reduce_sparse(&[1], INPUT, 1),
};

const OPTIONS: &[WrongCall] = wrong_calls! { |on, output|
    "recursive-halving": on.algorithm(Algorithm::Bruck).all_reduce(output, Sum),
    "dissemination": on.algorithm(Algorithm::Ring).barrier(),
    "pairwise": on.algorithm(Algorithm::Bruck).all_to_all_v_new(INPUT, &[16; 3]),
    "bruck": on.algorithm(Algorithm::Tree).all_gather_v_new(INPUT),
    "bruck": on.algorithm(Algorithm::Tree).all_reduce_sparse(&[1], INPUT, 48),
    "hierarchical": on.algorithm(Algorithm::Bruck).broadcast_new(INPUT, 0),
    "tree": on.algorithm(Algorithm::Ring).gather_v_new(INPUT, 1),
    "circulant": on.algorithm(Algorithm::Bruck).all_reduce_loc(output, &mut [0; 48], ReduceOp::Min),
    "reproducible": on.as_type(DType::F32).reproducible(true).algorithm(Algorithm::Ring).all_reduce(output, Sum),
    "channels": on.algorithm(Algorithm::Ring).channels(0).all_reduce(output, Sum),
    "channels": on.algorithm(Algorithm::Ring).channels(HUGE).all_reduce(output, Sum),
};

fn assert_usable(world: &Communicator) {
    let mut sum = [1u8 << world.rank()];
    world.on(&Host).all_reduce(&mut sum, Sum).unwrap();
    assert_eq!(sum, [7]);
}

/// Only rank 0 makes the calls, so the group stays usable only if they did not count as calls.
fn assert_refused(calls: &[WrongCall], kind: ErrorKind) {
    let refuse_all = |world: &Communicator| {
        for (number, (words, call)) in calls.iter().enumerate().filter(|_| world.rank() == 0) {
            let mut output: Vec<u8> = (0..48).collect();
            let error = call(world.on(&Host), &mut output).expect_err(&format!("call {number}"));
            assert!(error.kind() == kind && error.to_string().contains(words), "call {number}: {error:?}");
            assert!(output.into_iter().eq(0..48), "call {number} changed its buffer");
        }
    };
    assert_eq!(run_on_pipes(3, refuse_all), 0, "frames were sent");
    Links::Memory.run(3, |world| {
        refuse_all(world);
        assert_usable(world);
    });
}

#[test]
fn wrong_lengths() {
    assert_refused(LENGTHS, ErrorKind::InvalidArgument);
}

#[test]
fn roots_and_peers_outside_the_group() {
    assert_refused(RANKS, ErrorKind::InvalidArgument);
}

#[test]
fn wrong_counts_and_overflowing_totals() {
    assert_refused(COUNTS, ErrorKind::InvalidArgument);
}

#[test]
fn undefined_operations() {
    assert_refused(OPERATIONS, ErrorKind::InvalidArgument);
}

#[test]
fn options_that_do_not_apply() {
    assert_refused(OPTIONS, ErrorKind::Unsupported);
}

#[test]
fn an_algorithm_that_does_not_apply_lists_all_that_do() {
    Links::Memory.run(3, |world| {
        let on = world.on(&Host).algorithm(Algorithm::Dissemination);
        let message = on.all_reduce(&mut [1u8], Sum).unwrap_err().to_string();
        for algorithm in algorithms_for(Collective::AllReduce) {
            assert!(message.contains(&algorithm.to_string()), "{message}");
        }
    });
}

#[test]
fn a_refused_non_blocking_call_gives_its_buffers_back() {
    Links::Memory.run(3, |world| {
        if world.rank() == 1 {
            let work = world.on(&Host).non_blocking().all_gather_into(vec![1u8, 2], vec![3, 4, 5]);
            let failed = work.wait().unwrap_err();
            assert_eq!(failed.buffers, (vec![1, 2], vec![3, 4, 5]));
            assert_eq!(Error::from(failed).kind(), ErrorKind::InvalidArgument);
        }
        assert_usable(world);
    });
}

#[test]
fn wrong_groups() {
    Links::Memory.run(3, |world| {
        for (ranks, words) in [(&[0, 1, 2, 1][..], "twice"), (&[0, 1, 2, 3], "rank 3"), (&[], "not in it")] {
            let error = world.group("wrong", ranks).unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(words),
                "{error:?}"
            );
        }
        assert_usable(world);
    });
}

#[test]
fn wrong_settings() {
    let builder = Communicator::builder;
    for (builder, size) in [(builder(), 0), (builder().hosts([0, 1]), 3), (builder().link_capacity(63), 2)] {
        assert_eq!(builder.connect_local(size).unwrap_err().kind(), ErrorKind::Config);
    }
}

#[test]
fn a_local_world_past_the_limit_is_refused() {
    let error = allfold::Communicator::local(1 << 40).unwrap_err();
    assert_eq!(error.kind(), allfold::ErrorKind::Config);
    assert!(error.to_string().contains("at most 32768 ranks"), "{error}");
}

#[test]
fn a_set_up_timeout_names_what_set_it() {
    let timeout = std::time::Duration::from_millis(50);
    let lone =
        || allfold::Communicator::builder().rank(1).world_size(2).store(allfold::MemoryStore::default());
    for (builder, name) in
        [(lone().timeout(timeout), "(Builder::timeout)"), (lone().timeout_from(timeout, "mine"), "(mine)")]
    {
        let error = builder.connect().unwrap_err().to_string();
        assert!(error.contains(name) && !error.contains("ALLFOLD_TIMEOUT"), "{error}");
    }
}
