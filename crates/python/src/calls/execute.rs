//! Running or starting a call whose arrays have been borrowed, on the device that holds them.

use std::borrow::BorrowMut;

use allfold::{Host, ReduceOp};
use pyo3::{IntoPyObjectExt, prelude::*};

use super::{Calls, Returned};
use crate::{
    borrows::Borrows,
    call::{Call, Options, Outcome, Running},
    callback_order,
    devices::{Device, Locations},
    interrupt::released,
    late_host::LateHost,
    memory::{Item, Place, Region},
    values::seconds,
    work::Work,
};

enum Made {
    Ended(Outcome),
    Started(Box<dyn Running>),
}

impl Calls {
    pub(super) fn execute(
        &self,
        py: Python<'_>,
        call: Call,
        borrows: &mut Borrows,
        timeout: Option<f64>,
    ) -> Returned {
        borrows.check_apart()?;
        let with_timeout;
        let options = match timeout {
            None => &self.options,
            Some(timeout) => {
                with_timeout =
                    Options { timeout: Some(seconds("timeout", timeout)?), ..self.options.clone() };
                &with_timeout
            }
        };
        let (membership, item, blocks) = (&self.membership, borrows.item, self.blocks);
        let (world, is_receive) = (membership.open()?, call.is_receive());
        let is_collective = call.is_collective();
        if is_collective
            && membership.order.is_overtaken()
            && options.label.is_none()
            && world.world_size() > 1
        {
            callback_order::warn(&membership.name);
        }
        let mut claims = None;
        let made = match borrows.place {
            Place::Host => {
                let group = is_collective.then_some(&membership.last_begun);
                let claims = claims.insert(borrows.claim(py, membership.claims, group, blocks)?);
                if let Call::Locate(values, locations, op) = call {
                    released(py, move || {
                        locate(options.on(&world, &Host, item), values, locations, op, blocks)
                    })
                } else if claims.is_queued || borrows.has_unwritten_output {
                    let host = LateHost(borrows.copies.queued.clone());
                    released(py, move || make_on(options.on(&world, &host, item), call, item, blocks))
                } else {
                    released(py, move || call.run(options.on(&world, &Host, item), item).map(Made::Ended))
                }
            }
            #[cfg(feature = "cuda")]
            Place::Cuda { ordinal, stream } => released(py, move || {
                crate::devices::cuda::with(ordinal, stream, |cuda| {
                    make_on(options.on(&world, cuda, item), call, item, blocks)
                })
                .inspect_err(|_| crate::devices::settle(Place::Cuda { ordinal, stream }))
            }),
            #[cfg(not(feature = "cuda"))]
            Place::Cuda { .. } => Err(crate::errors::raise(
                allfold::ErrorKind::Unsupported,
                "CUDA is not in this build of allfold",
            )),
        };
        let failed = |error| {
            borrows.copies.end(false);
            membership.silence_at_exit(error)
        };
        match made.map_err(failed)? {
            Made::Ended(outcome) => {
                borrows.copies.end(true);
                outcome.finish(py, borrows.finish.as_ref())
            }
            Made::Started(running) => {
                let work = Work::new(py, running, claims, borrows, membership)?;
                if is_receive {
                    work.note_receive();
                }
                work.into_py_any(py)
            }
        }
    }
}

#[inline]
fn make_on<D: Device>(
    on: allfold::DeviceCollective<'_, u8, D>,
    call: Call,
    item: Item,
    blocks: bool,
) -> allfold::Result<Made> {
    if blocks { call.run(on, item).map(Made::Ended) } else { Ok(Made::Started(call.start(on, item))) }
}

fn locate(
    on: allfold::DeviceCollective<'_, u8, Host>,
    values: Region,
    locations: Region,
    op: ReduceOp,
    blocks: bool,
) -> allfold::Result<Made> {
    let (mut values, mut locations) = (Host::span(values), Locations(locations));
    if blocks {
        Ok(Made::Ended(Outcome::Stats(on.all_reduce_loc(values.borrow_mut(), locations.borrow_mut(), op)?)))
    } else {
        Ok(Made::Started(Box::new((on.non_blocking().all_reduce_loc(values, locations, op), Outcome::Stats))))
    }
}
