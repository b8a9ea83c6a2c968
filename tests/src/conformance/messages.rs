//! The suite's sends and receives.

use std::borrow::{Borrow, BorrowMut};

use allfold::{Communicator, Message};

use super::{Failure, Suite, reference::PREFILL};
use crate::{Random, TestDevice};

/// On both sides of the length from which a send waits for its receive.
const LENGTHS: [usize; 5] = [0, 1, 67, 16 << 10, (16 << 10) + 3];

impl Suite {
    /// Passes messages to the next rank, by a batch and by single calls.
    pub(super) fn check_messages(
        &self,
        world: &Communicator,
        device: &impl TestDevice,
    ) -> Result<usize, Failure> {
        for len in LENGTHS {
            for batched in [false, true] {
                let fail =
                    |fault| Failure::new(world, fault, format_args!("{len} bytes, batched: {batched}"));
                match pass_on(world, device, len, batched) {
                    Ok(true) => {}
                    Ok(false) => return Err(fail("a message arrived wrong".to_owned())),
                    Err(error) => return Err(fail(format!("the call failed with {error:?}"))),
                }
            }
        }
        Ok(2 * LENGTHS.len())
    }
}

fn pass_on(
    world: &Communicator,
    device: &impl TestDevice,
    len: usize,
    batched: bool,
) -> allfold::Result<bool> {
    let (on, rank, size) = (world.on(device.device()), world.rank(), world.world_size());
    let (next, previous, tag) = ((rank + 1) % size, (rank + size - 1) % size, len as u64);
    let message_of = |rank: usize| -> Vec<u8> {
        let mut random = Random::new(&[rank as u64, tag, batched.into()]);
        (0..len).map(|_| random.bits() as u8).collect()
    };
    let (mut sent, mut received) = (device.upload(&message_of(rank)), device.upload(&vec![PREFILL; len]));
    if batched {
        let receive = Message::new(received.borrow_mut(), previous, tag);
        on.batch(&[Message::new(sent.borrow(), next, tag)], &mut [receive])?;
    } else {
        let sending = on.non_blocking().send(sent, next, tag);
        on.receive(received.borrow_mut(), previous, tag)?;
        sent = sending.wait()?.0;
    }
    Ok(device.download(received.borrow()) == message_of(previous)
        && device.download(sent.borrow()) == message_of(rank))
}
