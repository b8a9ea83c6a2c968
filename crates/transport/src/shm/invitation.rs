//! What a rank sets up, and tells the others, before they look for each other.

use std::{fmt, io};

use aws_lc_rs::{constant_time, rand};
use serde::{Deserialize, Serialize};

use super::{
    Mesh,
    meeting::Meeting,
    socket::{Door, Name},
};
use crate::{Result, TransportError, TransportErrorKind};

/// A socket at which local peers can find this rank.
pub(crate) struct Invitation {
    door: Door,
    offer: Offer,
    world_size: usize,
}

/// Where an [`Invitation`] listens, and the secret that it asks for. Send it only to the job's ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub(super) name: Name,
    pub(super) token: Token,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Token(pub(super) [u8; 16]);

impl Invitation {
    /// Listens on an abstract Unix socket with a random name.
    pub(crate) fn new(world_size: usize) -> io::Result<Self> {
        let offer = Offer { name: Name(random()?), token: Token(random()?) };
        Ok(Self { door: Door::open(offer.name).map_err(name_the_limit)?, offer, world_size })
    }

    pub(crate) fn offer(&self) -> Offer {
        self.offer.clone()
    }

    /// Swaps segments with those `candidates` that turn out to be local, who must be doing the same.
    ///
    /// `max_payload` shrinks the links to the least that carries it. `give_up` is asked at least
    /// every 100 ms.
    pub(crate) fn meet(
        self,
        rank: usize,
        candidates: &[(usize, Offer)],
        max_payload: Option<usize>,
        give_up: &dyn Fn() -> bool,
    ) -> Result<Mesh> {
        let failed = |error| {
            let message = format!("rank {rank} cannot share memory: {}", name_the_limit(error));
            TransportError::new(TransportErrorKind::Io, message)
        };
        let mut meeting =
            Meeting::new(rank, self.door, self.offer.token, candidates, max_payload).map_err(failed)?;
        while !meeting.is_over() {
            if give_up() {
                let message = format!("rank {rank} gave up waiting for local ranks {:?}", meeting.awaited());
                return Err(TransportError::new(TransportErrorKind::Setup, message));
            }
            meeting.step().map_err(failed)?;
        }
        Ok(meeting.into_mesh(self.world_size))
    }
}

impl PartialEq for Token {
    fn eq(&self, other: &Self) -> bool {
        constant_time::verify_slices_are_equal(&self.0, &other.0).is_ok()
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("<secret>")
    }
}

fn random() -> io::Result<[u8; 16]> {
    let mut bytes = [0; 16];
    rand::fill(&mut bytes).map_err(|_| io::Error::other("the system gives no random numbers"))?;
    Ok(bytes)
}

fn name_the_limit(error: io::Error) -> io::Error {
    use rustix::{
        io::Errno,
        process::{Resource, getrlimit},
    };
    match (Errno::from_io_error(&error), getrlimit(Resource::Nofile).current) {
        (Some(Errno::MFILE | Errno::TOOMANYREFS), Some(limit)) => {
            io::Error::other(format!("{error}; the limit of {limit} open files (ulimit -n) is too low"))
        }
        _ => error,
    }
}
