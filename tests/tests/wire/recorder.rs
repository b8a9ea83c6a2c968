//! Two ranks in memory, whose frames are written down.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use allfold::{
    Communicator,
    transport::{Doorbell, Header, Link, Listener, MemoryTransport, Result, Sender, Transport},
};
use allfold_tests::{Links, run_ranks};
use allfold_transport::Leases;

/// The frames that one rank sent, each a header and its payload.
pub type Recording = Arc<Mutex<Vec<Vec<u8>>>>;

/// Runs `rank` on two ranks, whose links hold eight frames of `max_payload` bytes.
pub fn record(max_payload: usize, rank: impl Fn(&Communicator) + Sync) -> [Recording; 2] {
    record_on([0, 0], max_payload, rank)
}

/// The same, where the ranks are on these `hosts`.
pub fn record_on(
    hosts: [usize; 2],
    max_payload: usize,
    rank: impl Fn(&Communicator) + Sync,
) -> [Recording; 2] {
    let recordings = <[Recording; 2]>::default();
    let transports =
        MemoryTransport::world_with_capacity(2, max_payload, 8).into_iter().zip(recordings.clone());
    let join = |(inner, recording)| {
        Links::Memory.builder(2).hosts(hosts).connect_over(Recorder(inner, recording)).unwrap()
    };
    run_ranks(transports.map(join).collect(), rank);
    recordings
}

struct Recorder(MemoryTransport, Recording);

impl Transport for Recorder {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn world_size(&self) -> usize {
        self.0.world_size()
    }

    fn open(&self, peer: usize) -> Result<Link> {
        let mut link = self.0.open(peer)?;
        link.sender = Box::new(Tap { inner: link.sender, payload: Vec::new(), log: self.1.clone() });
        Ok(link)
    }

    fn doorbell(&self) -> &Doorbell {
        self.0.doorbell()
    }

    fn notify(&self, peer: usize, message: &[u8]) {
        self.0.notify(peer, message);
    }

    fn listen(&self, listener: Listener) {
        self.0.listen(listener);
    }

    fn close(&self, timeout: Duration) {
        self.0.close(timeout);
    }
}

struct Tap {
    inner: Box<dyn Sender>,
    payload: Vec<u8>,
    log: Recording,
}

impl Sender for Tap {
    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        self.payload.resize(len, 0);
        Ok(self.inner.reserve(len)?.map(|_| &mut self.payload[..]))
    }

    fn commit(&mut self, header: &Header) -> Result<()> {
        self.log.lock().unwrap().push([header.as_bytes(), &self.payload[..]].concat());
        self.inner.send(header, &self.payload).map(|had_room| assert!(had_room))
    }

    fn leases(&self) -> Option<Leases> {
        self.inner.leases()
    }
}
