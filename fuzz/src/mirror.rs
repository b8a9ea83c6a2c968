//! A peer that returns a rank's own frames, damaged as a script says, and sends notices.
//!
//! In a world of two both ranks send much the same, so the fuzzer starts close to valid traffic.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use allfold::transport::{
    Doorbell, Event, Frame, Header, Link, Listener, Receiver, Result, Sender, Transport, TransportError,
};
use arbitrary::Arbitrary;

/// What the peer does when it is next polled. It leaves when it has no more moves.
#[derive(Debug, Arbitrary)]
pub enum Move {
    Return,
    ReturnTwice,
    Lose,
    Damage {
        at: u8,
        mask: u8,
    },
    Overwrite {
        at: u8,
        value: u64,
    },
    Resize(u16),
    Invent([u8; Header::BYTES], Vec<u8>),
    Notify(Vec<u8>),
    /// A notice for the world, whose id a fuzzer would not guess.
    NotifyWorld(Vec<u8>),
}

type Frames = Arc<Mutex<VecDeque<([u8; Header::BYTES], Vec<u8>)>>>;

pub struct Mirror {
    rank: usize,
    max_payload: usize,
    script: Mutex<Vec<Move>>,
    listener: Arc<OnceLock<Listener>>,
    doorbell: Doorbell,
}

impl Mirror {
    pub fn new(rank: usize, max_payload: usize, script: Vec<Move>) -> Self {
        Self { rank, max_payload, script: script.into(), listener: Arc::default(), doorbell: Doorbell::new() }
    }
}

impl Transport for Mirror {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        2
    }

    fn open(&self, peer: usize) -> Result<Link> {
        let sent = Frames::default();
        let receiver = Returns {
            peer,
            max_payload: self.max_payload,
            sent: sent.clone(),
            script: std::mem::take(&mut *self.script.lock().unwrap()).into_iter(),
            listener: self.listener.clone(),
            frame: None,
        };
        Ok(Link::new(Sends { sent, slot: Vec::new() }, receiver, self.max_payload))
    }

    fn doorbell(&self) -> &Doorbell {
        &self.doorbell
    }

    fn notify(&self, _: usize, _: &[u8]) {}

    fn listen(&self, listener: Listener) {
        self.listener.get_or_init(|| listener);
    }

    fn close(&self, _: Duration) {}
}

struct Sends {
    sent: Frames,
    slot: Vec<u8>,
}

impl Sender for Sends {
    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        self.slot = vec![0; len];
        Ok(Some(&mut self.slot))
    }

    fn commit(&mut self, header: &Header) -> Result<()> {
        self.sent.lock().unwrap().push_back((*header.as_bytes(), std::mem::take(&mut self.slot)));
        Ok(())
    }
}

struct Returns {
    peer: usize,
    max_payload: usize,
    sent: Frames,
    script: std::vec::IntoIter<Move>,
    listener: Arc<OnceLock<Listener>>,
    frame: Option<(Header, Vec<u8>)>,
}

impl Returns {
    fn play(&mut self, next: Move) -> Option<([u8; Header::BYTES], Vec<u8>)> {
        let oldest = || self.sent.lock().unwrap().pop_front();
        let notify = |notice| self.listener.get().map(|hear| hear(Event::Notice(self.peer, notice)));
        match next {
            Move::Return => oldest(),
            Move::ReturnTwice => self.sent.lock().unwrap().front().cloned(),
            Move::Lose => oldest().and(None),
            Move::Damage { at, mask } => oldest().map(|(mut header, mut payload)| {
                header.iter_mut().chain(&mut payload).skip(at.into()).take(1).for_each(|byte| *byte ^= mask);
                (header, payload)
            }),
            Move::Overwrite { at, value } => oldest().map(|(mut header, mut payload)| {
                let bytes = header.iter_mut().chain(&mut payload).skip(at.into());
                bytes.zip(value.to_le_bytes()).for_each(|(byte, new)| *byte = new);
                (header, payload)
            }),
            Move::Resize(len) => oldest().map(|(header, mut payload)| {
                payload.resize(len.into(), 0xff);
                (header, payload)
            }),
            Move::Invent(header, payload) => Some((header, payload)),
            Move::Notify(notice) => notify(notice).and(None),
            Move::NotifyWorld(news) => notify([&[0], &news[..]].concat()).and(None),
        }
    }
}

impl Receiver for Returns {
    fn poll(&mut self) -> Result<bool> {
        if self.frame.is_none() {
            let next = self.script.next().ok_or_else(|| TransportError::left(self.peer))?;
            self.frame = self.play(next).map(|(header, mut payload)| {
                // Every link refuses a longer one.
                payload.truncate(self.max_payload);
                (Header::from_bytes(header), payload)
            });
        }
        Ok(self.frame.is_some())
    }

    fn frame(&self) -> Frame<'_> {
        let (header, payload) = self.frame.as_ref().expect("a frame was found");
        (header, payload)
    }

    fn release(&mut self) {
        self.frame = None;
    }
}
