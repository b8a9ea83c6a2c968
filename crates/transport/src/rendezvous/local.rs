//! Shared memory as set-up sees it, on the systems that have it and on those that do not.

#[cfg(not(target_os = "linux"))]
pub(crate) use self::absent::Mesh;
#[cfg(not(target_os = "linux"))]
use self::absent::{Invitation, Offer};
use super::message::{Card, decode, encode};
#[cfg(target_os = "linux")]
pub(crate) use crate::shm::Mesh;
#[cfg(target_os = "linux")]
use crate::shm::{Invitation, Offer};
use crate::{Result, TransportKind};

/// This rank's willingness to share memory.
pub(super) struct Sharing(Option<Invitation>);

impl Sharing {
    pub fn new(kind: TransportKind, world_size: usize) -> Result<Self> {
        if matches!(kind, TransportKind::Quic | TransportKind::Tcp) {
            return Ok(Self(None));
        }
        match Invitation::new(world_size) {
            Ok(invitation) => Ok(Self(Some(invitation))),
            Err(error) if kind == TransportKind::Shm => Err(super::refused("cannot share memory", &error)),
            Err(error) => {
                tracing::debug!(%error, "no shared memory; using QUIC");
                Ok(Self(None))
            }
        }
    }

    pub fn offer(&self) -> Option<Vec<u8>> {
        self.0.as_ref().map(|invitation| encode(&invitation.offer()))
    }

    /// Maps memory with the ranks of this host that offered to.
    pub fn meet(
        self,
        own: &Card,
        others: &[Card],
        max_payload: Option<usize>,
        give_up: &dyn Fn() -> bool,
    ) -> Result<Option<Mesh>> {
        let neighbours = others.iter().filter(|card| card.host == own.host);
        let offers: Vec<(usize, Offer)> =
            neighbours.filter_map(|card| Some((card.rank, decode(card.offer.as_ref()?)?))).collect();
        let invitation = self.0.filter(|_| !offers.is_empty());
        invitation.map(|invitation| invitation.meet(own.rank, &offers, max_payload, give_up)).transpose()
    }
}

/// Types of which no value can exist, so that their users need no conditions of their own.
#[cfg(not(target_os = "linux"))]
mod absent {
    use std::io;

    use crate::{Doorbell, Link, Result, TransportError};

    #[derive(serde::Serialize, serde::Deserialize)]
    pub enum Offer {}
    pub enum Invitation {}
    pub enum Mesh {}

    impl Invitation {
        pub fn new(_: usize) -> io::Result<Self> {
            Err(io::Error::new(io::ErrorKind::Unsupported, "that needs Linux"))
        }

        pub fn offer(&self) -> Offer {
            match *self {}
        }

        pub fn meet(
            self,
            _: usize,
            _: &[(usize, Offer)],
            _: Option<usize>,
            _: &dyn Fn() -> bool,
        ) -> Result<Mesh> {
            match self {}
        }
    }

    impl Mesh {
        pub fn reaches(&self, _: usize) -> bool {
            match *self {}
        }

        pub fn open(&self, _: usize) -> Link {
            match *self {}
        }

        pub fn doorbell(&self) -> &Doorbell {
            match *self {}
        }

        pub fn fail(&self, _: usize, _: TransportError) {
            match *self {}
        }

        pub fn close(&self) {
            match *self {}
        }
    }
}
