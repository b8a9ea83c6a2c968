//! A rank's end of the connections from `allfold status`.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock, Weak},
    time::{Duration, Instant},
};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use mio::Token;
use parking_lot::Mutex;

use super::{Answer, Handler, Proof, Query, Reply};
use crate::{
    WIRE_VERSION,
    fork::Owner,
    links::shm,
    reactor::Service,
    sockets::{
        Connection, Endpoint, Protocol, quic,
        system::{Acceptor, SystemSocket},
    },
};

/// Beyond this many the oldest is dropped.
const MAX_CLIENTS: usize = 16;

/// A client that is killed may never hang up.
const CLIENT_LIMIT: Duration = Duration::from_secs(60);

/// Filled once the runtime is there to answer.
pub(crate) type HandlerSlot = Arc<OnceLock<Handler>>;

pub(crate) struct Server {
    this: Weak<Self>,
    quic: Arc<quic::Endpoint>,
    handler: HandlerSlot,
    /// The Unix socket, and the proof of the secret if the job was given one.
    local: Option<(Acceptor, Option<Proof>)>,
    owner: Owner,
    token: Token,
    /// Oldest first.
    clients: Mutex<BTreeMap<Token, Client>>,
}

struct Client {
    connection: Connection,
    since: Instant,
}

impl Drop for Server {
    fn drop(&mut self) {
        // A forked child would keep the socket open, and the job would seem to be stopped.
        if let Some((acceptor, _)) = self.local.as_ref().filter(|_| !self.owner.is_forked()) {
            acceptor.refuse_all();
        }
    }
}

impl Server {
    /// Answers at `endpoint`, and at `local`, until the endpoint stops.
    pub fn start(endpoint: &Endpoint, handler: HandlerSlot, local: Option<(Acceptor, Option<Proof>)>) {
        let (reactor, token) = (&endpoint.reactor, endpoint.reactor.token());
        let local = local.and_then(|mut local| local.0.register(reactor, token).ok().map(|()| local));
        let (quic, clients) = (endpoint.quic.clone(), Mutex::default());
        reactor.add(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            quic,
            handler,
            local,
            owner: Owner::this_process(),
            token,
            clients,
        }));
        reactor.signal(token);
    }

    fn accept(&self, ready: &[Token]) -> Vec<Connection> {
        let reactor = &self.quic.reactor;
        let over_quic = self.quic.accept_status().into_iter().map(|it| Connection::over_quic(it, reactor));
        let local = self.local.as_ref().filter(|_| ready.contains(&self.token));
        let local = local.and_then(|(acceptor, _)| shm::accept(acceptor).ok()?);
        // One at a time, so that a flood of them starves nothing else.
        let local = local.inspect(|_| reactor.signal(self.token));
        let local = local.and_then(|socket| SystemSocket::new(socket, reactor).ok());
        over_quic.chain(local.map(|socket| Connection::over_unix(socket, reactor))).collect()
    }

    /// Why `query` gets no answer, if it does not.
    fn objection(&self, query: &Query, protocol: Protocol) -> Option<String> {
        let wanted = self.local.as_ref().and_then(|(_, proof)| *proof).filter(|_| protocol == Protocol::Unix);
        match (wanted, query.proof) {
            (Some(_), None) => {
                Some("wrong secret: the job has an ALLFOLD_SECRET, and none is set here".into())
            }
            (Some(wanted), Some(given)) if verify_slices_are_equal(&wanted, &given).is_err() => {
                Some("wrong secret: ALLFOLD_SECRET is not the job's".into())
            }
            _ if query.wire != WIRE_VERSION => {
                Some(format!("incompatible versions: the job runs allfold {}", env!("CARGO_PKG_VERSION")))
            }
            _ => self.handler.get().is_none().then(|| "the job is still being set up".into()),
        }
    }

    fn reply_to(&self, token: Token) -> Reply {
        let this = self.this.clone();
        Arc::new(move |part| {
            if let Some(this) = this.upgrade()
                && let Some(client) = this.clients.lock().get(&token)
            {
                client.connection.send(&Answer::Part(part.to_vec()));
            }
        })
    }
}

impl Service for Server {
    fn run(&self, ready: &[Token]) {
        let (mut clients, mut asking) = (self.clients.lock(), Vec::new());
        for connection in self.accept(ready).into_iter().filter(|it| it.handshake() == Ok(true)) {
            if clients.len() == MAX_CLIENTS {
                clients.pop_first();
            }
            clients.insert(connection.token, Client { connection, since: Instant::now() });
        }
        clients.retain(|&token, Client { connection, since }| {
            self.quic.reactor.wake_by(*since + CLIENT_LIMIT);
            loop {
                match connection.receive() {
                    Ok(None) => return since.elapsed() < CLIENT_LIMIT,
                    Ok(Some(query)) => match self.objection(&query, connection.protocol()) {
                        Some(reason) => connection.send(&Answer::Refusal(reason)),
                        None => asking.push(token),
                    },
                    Err(_) => return false,
                }
            }
        });
        asking.dedup();
        asking.retain(|token| clients.contains_key(token));
        drop(clients);
        if let Some(handler) = self.handler.get() {
            asking.into_iter().for_each(|token| handler(self.reply_to(token)));
        }
    }
}
