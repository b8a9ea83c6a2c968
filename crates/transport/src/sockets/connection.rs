//! A connection that carries control messages, each as one record.

use std::sync::Arc;

use bytes::Bytes;
use mio::Token;
use serde::{Serialize, de::DeserializeOwned};

use super::{End, Inbox, Stream, quic, record, system::SystemSocket};
use crate::reactor::Reactor;

/// The longest control message: the largest world's list of who shares memory is the longest.
pub(crate) const MAX_MESSAGE: usize = 128 << 10;

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("these types always have an encoding")
}

/// Reads `bytes` from a peer or a store. No list can claim more items than there are bytes.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    (bytes.len() <= MAX_MESSAGE).then(|| postcard::from_bytes(bytes).ok())?
}

/// Dropping it hangs up.
pub(crate) struct Connection {
    /// What the reactor reports when there may be something to receive.
    pub token: Token,
    pub quic: Option<Arc<quic::Connection>>,
    stream: Arc<Stream>,
    inbox: Inbox,
    received: u64,
}

impl Connection {
    pub fn over_quic(quic: Arc<quic::Connection>, reactor: &Arc<Reactor>) -> Self {
        let stream = Stream::new(quic.control_stream(), reactor);
        Self { token: quic.token, quic: Some(quic), stream, inbox: Inbox::new(0..=MAX_MESSAGE), received: 0 }
    }

    pub fn over(socket: SystemSocket, token: Token, reactor: &Arc<Reactor>) -> Self {
        let stream = Stream::new(socket, reactor);
        Self { token, quic: None, stream, inbox: Inbox::new(0..=MAX_MESSAGE), received: 0 }
    }

    pub fn send(&self, message: &impl Serialize) {
        let bytes = encode(message);
        self.stream.send(Bytes::from([&record::prefix(bytes.len())[..], &bytes].concat()));
    }

    /// The next message, if it has come. Fails once no more will.
    pub fn receive<M: DeserializeOwned>(&mut self) -> Result<Option<M>, End> {
        let malformed = || End::Broke("it sent a malformed message".into());
        while !self.inbox.has_record().map_err(|error| End::Broke(error.to_string()))? {
            match self.stream.read(self.inbox.room()) {
                0 => {
                    let Some(end) = self.stream.end() else { return Ok(None) };
                    return match self.quic.as_ref().and_then(|quic| quic.take_last_message()) {
                        Some(bytes) => decode(&bytes).map(Some).ok_or_else(malformed),
                        None => Err(end.err().unwrap_or(End::HungUp)),
                    };
                }
                count => self.inbox.fill(count),
            }
        }
        let message = decode(self.inbox.record()).ok_or_else(malformed)?;
        self.inbox.release();
        self.received += 1;
        Ok(Some(message))
    }

    /// A count that rises whenever the peer shows that it lives.
    pub fn heard(&self) -> u64 {
        self.quic.as_ref().map_or(self.received, |quic| quic.frames_heard())
    }

    /// Hangs up with a short `message`, which is not sent again if it is lost.
    pub fn close_with(self, message: &impl Serialize) {
        match &self.quic {
            Some(quic) => quic.close(encode(message).into()),
            None => self.send(message),
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.stream.close();
        if let Some(quic) = &self.quic {
            quic.close(Bytes::new());
        }
    }
}
