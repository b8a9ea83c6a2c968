//! The suite's sends and receives.

use std::borrow::{Borrow, BorrowMut};

use allfold::{Communicator, Message};

use super::{Failure, Suite, reference::PREFILL};
use crate::{Random, TestDevice};

/// On both sides of the length from which a send waits for its receive.
const LENGTHS: [usize; 5] = [0, 1, 67, 16 << 10, (16 << 10) + 3];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Receive,
    ReceiveNew,
    Batch,
}

impl Suite {
    /// Passes messages to the next rank, in each [`Way`].
    pub(super) fn check_messages(
        &self,
        world: &Communicator,
        device: &impl TestDevice,
    ) -> Result<usize, Failure> {
        for len in LENGTHS {
            for way in [Way::Receive, Way::ReceiveNew, Way::Batch] {
                let fail = |fault| Failure::new(world, fault, format_args!("{len} bytes by {way:?}"));
                match pass_on(world, device, len, way) {
                    Ok(true) => {}
                    Ok(false) => return Err(fail("a message arrived wrong".to_owned())),
                    Err(error) => return Err(fail(format!("the call failed with {error:?}"))),
                }
            }
        }
        Ok(3 * LENGTHS.len())
    }
}

fn pass_on(world: &Communicator, device: &impl TestDevice, len: usize, way: Way) -> allfold::Result<bool> {
    let (on, rank, size) = (world.on(device.device()), world.rank(), world.world_size());
    let (next, previous, tag) = ((rank + 1) % size, (rank + size - 1) % size, len as u64);
    let message_of = |rank: usize| -> Vec<u8> {
        let mut random = Random::new(&[rank as u64, tag, way as u64]);
        (0..len).map(|_| random.bits() as u8).collect()
    };
    let (mut sent, mut received) = (device.upload(&message_of(rank)), device.upload(&vec![PREFILL; len]));
    if way == Way::Batch {
        let receive = Message::new(received.borrow_mut(), previous, tag);
        on.batch(&[Message::new(sent.borrow(), next, tag)], &mut [receive])?;
    } else {
        let sending = on.non_blocking().send(sent, next, tag);
        if way == Way::Receive {
            on.receive(received.borrow_mut(), previous, tag)?;
        } else {
            received = on.receive_new(Some(previous), tag)?.buffer;
        }
        sent = sending.wait()?.0;
    }
    Ok(device.download(received.borrow()) == message_of(previous)
        && device.download(sent.borrow()) == message_of(rank))
}
