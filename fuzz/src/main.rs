//! Gives a rank whatever a peer that holds the secret could send.

#![no_main]

mod allocator;
mod clock;
mod mirror;

use std::sync::Arc;

use allfold::{Algorithm, Communicator, Host, Message, ReduceOp};
use allfold_transport::fuzzing::{read_message, read_stream};
use arbitrary::Arbitrary;
use clock::Clock;
use mirror::{Mirror, Move};

#[derive(Debug, Arbitrary)]
enum Input<'a> {
    Message(&'a [u8]),
    Stream { piece_len: u8, stream: &'a [u8] },
    Peer { is_first: bool, is_narrow: bool, calls: [Call; 3], script: Vec<Move> },
}

#[derive(Debug, Arbitrary)]
struct Call {
    kind: Kind,
    count: u16,
    algorithm: u8,
}

#[derive(Debug, Arbitrary)]
enum Kind {
    Barrier,
    Sum,
    BoolMax,
    Broadcast,
    AllGather,
    AllToAll,
    Exchange,
    ReceiveAny,
}

libfuzzer_sys::fuzz_target!(|input: Input| match input {
    Input::Message(bytes) => read_message(bytes),
    Input::Stream { piece_len, stream } => read_stream(stream, usize::from(piece_len) + 1),
    Input::Peer { is_first, is_narrow, calls, script } => {
        let mirror = Mirror::new(usize::from(!is_first), if is_narrow { 64 } else { 32 << 10 }, script);
        let builder = Communicator::builder().simulated_clock(Arc::new(Clock::default()));
        let world = builder.timeout(clock::TIMEOUT).connect_over(mirror).expect("a world of two");
        for call in calls {
            // Any error is a right answer to a peer like this.
            let _ = make(&world, &call);
        }
    }
});

fn make(world: &Communicator, call: &Call) -> allfold::Result<()> {
    let (count, peer) = (usize::from(call.count) % 10_000, 1 - world.rank());
    let on = match Algorithm::ALL.get(usize::from(call.algorithm)) {
        Some(&algorithm) => world.on(&Host).algorithm(algorithm),
        None => world.on(&Host),
    };
    let (input, mut output) = (vec![1f32; count], vec![0f32; 2 * count]);
    match call.kind {
        Kind::Barrier => on.barrier(),
        Kind::Sum => on.all_reduce(&mut output, ReduceOp::Sum),
        Kind::BoolMax => {
            let mut flags = vec![false; count];
            let outcome = world.on(&Host).all_reduce(&mut flags, ReduceOp::Max);
            assert!(allfold::bytemuck::cast_slice::<_, u8>(&flags).iter().all(|&byte| byte <= 1));
            outcome
        }
        Kind::Broadcast => on.broadcast(&mut output, 0),
        Kind::AllGather => on.all_gather_into(&input, &mut output),
        Kind::AllToAll => on.all_to_all(&mut output),
        Kind::Exchange => {
            on.batch(&[Message::new(&input[..], peer, 7)], &mut [Message::new(&mut output[..count], peer, 7)])
        }
        Kind::ReceiveAny => on.receive_any(&mut output, 7).map(|(_, stats)| stats),
    }
    .map(drop)
}
