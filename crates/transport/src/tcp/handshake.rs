//! Makes the connections, without blocking. Of each pair of ranks, the higher calls.
//!
//! The lower one hands it a [`Ticket`] over QUIC. The caller starts with the ticket's first token,
//! and is answered with the second, so each end knows that the other holds the job's secret.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, Read, Write},
    net::SocketAddr,
    time::{Duration, Instant},
};

use aws_lc_rs::{constant_time::verify_slices_are_equal, rand};
use mio::{
    Interest,
    net::{TcpListener, TcpStream},
};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, TcpKeepalive, Type};

type Token = [u8; 16];

/// How many connections may wait to show a token, beyond the ranks that are expected.
const MAX_STRANGERS: usize = 32;

/// The pause before a failed call is made again.
const REDIAL_PAUSE: Duration = Duration::from_millis(20);

/// The sockets' buffers when a test has shrunk the links.
const SHRUNK_BUFFER_BYTES: usize = 4 << 10;

/// Often enough that no firewall forgets a connection while the ranks compute.
const KEEPALIVE: Duration = Duration::from_secs(30);

/// Lets one rank connect to another, once.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Ticket {
    pub port: u16,
    call: Token,
    answer: Token,
}

/// The connections of one rank, while they are being made.
pub(crate) struct Handshakes {
    poll: mio::Poll,
    is_shrunk: bool,
    /// Open only while a caller is expected.
    listener: Option<TcpListener>,
    expected: BTreeMap<usize, Ticket>,
    /// Those who have connected but not yet shown a token, oldest first.
    strangers: VecDeque<Greeting>,
    calls: BTreeMap<usize, Call>,
    /// By rank.
    pub sockets: BTreeMap<usize, TcpStream>,
}

struct Call {
    address: SocketAddr,
    ticket: Ticket,
    greeting: Option<Greeting>,
    is_token_sent: bool,
    due: Instant,
    last_error: Option<io::Error>,
}

/// A connection, and as much of the other end's token as has come.
struct Greeting {
    socket: TcpStream,
    token: Token,
    filled: usize,
}

impl Handshakes {
    /// `is_shrunk` gives the sockets the smallest buffers.
    pub fn new(is_shrunk: bool) -> io::Result<Self> {
        Ok(Self {
            poll: mio::Poll::new()?,
            is_shrunk,
            listener: None,
            expected: BTreeMap::new(),
            strangers: VecDeque::new(),
            calls: BTreeMap::new(),
            sockets: BTreeMap::new(),
        })
    }

    /// Listens at `address`, and tells the port. The unspecified IPv6 address serves IPv4 as well.
    pub fn listen(&mut self, address: SocketAddr) -> io::Result<u16> {
        let socket = new_socket(address, self.is_shrunk)?;
        if address.is_ipv6() && address.ip().is_unspecified() {
            socket.set_only_v6(false)?;
        }
        // The last job's connections to a fixed port may linger. On Windows this would share the port.
        socket.set_reuse_address(cfg!(unix))?;
        socket.bind(&address.into())?;
        socket.listen(i32::MAX)?;
        let listener = self.listener.insert(TcpListener::from_std(socket.into()));
        self.poll.registry().register(listener, mio::Token(0), Interest::READABLE)?;
        Ok(listener.local_addr()?.port())
    }

    /// Expects a call from `rank`, which reaches the listener at `port`.
    pub fn invite(&mut self, rank: usize, port: u16) -> io::Result<Ticket> {
        let mut tokens = [Token::default(); 2];
        rand::fill(tokens.as_flattened_mut()).map_err(|_| io::Error::other("no random numbers"))?;
        let ticket = Ticket { port, call: tokens[0], answer: tokens[1] };
        self.expected.insert(rank, ticket.clone());
        Ok(ticket)
    }

    /// Starts calling `rank`, whose QUIC connection leads to `address`.
    pub fn call(&mut self, rank: usize, mut address: SocketAddr, ticket: Ticket) {
        address.set_port(ticket.port);
        let due = Instant::now();
        self.calls.insert(
            rank,
            Call { address, ticket, greeting: None, is_token_sent: false, due, last_error: None },
        );
    }

    /// The first rank that was called and has not answered, with what was tried.
    pub fn unanswered(&self) -> Option<(usize, String)> {
        let (&rank, Call { address, last_error, .. }) = self.calls.first_key_value()?;
        let outcome = last_error.as_ref().map_or_else(|| "no answer".into(), io::Error::to_string);
        Some((rank, format!("{address} ({outcome})")))
    }

    #[cfg(test)]
    pub fn is_listening(&self) -> bool {
        self.listener.is_some()
    }

    /// Does what can be done. It fails only for what this host refuses.
    pub fn advance(&mut self) -> io::Result<()> {
        self.hear_strangers();
        self.accept()?;
        if self.expected.is_empty() {
            (self.listener, self.strangers) = (None, VecDeque::new());
        }
        for (rank, mut call) in std::mem::take(&mut self.calls) {
            match call.advance(self.poll.registry(), self.is_shrunk)? {
                Some(socket) => self.keep(rank, socket),
                None => drop(self.calls.insert(rank, call)),
            }
        }
        Ok(())
    }

    /// Waits at most `patience` for something to do.
    pub fn wait(&mut self, patience: Duration) {
        let _ = self.poll.poll(&mut mio::Events::with_capacity(64), Some(patience));
    }

    /// Takes in a bounded number of connections, so that a flood of them cannot hold up set-up.
    fn accept(&mut self) -> io::Result<()> {
        for _ in 0..MAX_STRANGERS {
            let Some(listener) = self.listener.as_ref().filter(|_| !self.expected.is_empty()) else { break };
            match listener.accept() {
                Ok((socket, _)) => {
                    self.strangers.push_back(Greeting::new(socket, self.poll.registry())?);
                    self.hear_strangers();
                    // A rank that is dropped here calls again.
                    if self.strangers.len() > MAX_STRANGERS + self.expected.len() {
                        self.strangers.pop_front();
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                // Strangers may have used up the descriptors.
                Err(error) => drop(self.strangers.pop_front().ok_or(error)?),
            }
        }
        Ok(())
    }

    /// Answers those who show a token, and drops those who show anything else.
    fn hear_strangers(&mut self) {
        for mut stranger in std::mem::take(&mut self.strangers) {
            match stranger.listen() {
                Ok(false) => self.strangers.push_back(stranger),
                Ok(true) => {
                    if let Some((&rank, ticket)) =
                        self.expected.iter().find(|(_, t)| stranger.showed(&t.call))
                        && stranger.socket.write_all(&ticket.answer).is_ok()
                    {
                        self.expected.remove(&rank);
                        self.keep(rank, stranger.socket);
                    }
                }
                Err(_) => {}
            }
        }
    }

    fn keep(&mut self, rank: usize, mut socket: TcpStream) {
        // Not every system passes this on from the listener.
        let _ = socket.set_nodelay(true);
        let _ = self.poll.registry().deregister(&mut socket);
        self.sockets.insert(rank, socket);
    }
}

impl Call {
    /// Gives the connection once it has been answered.
    fn advance(&mut self, registry: &mio::Registry, is_shrunk: bool) -> io::Result<Option<TcpStream>> {
        if self.greeting.is_none() && self.due <= Instant::now() {
            let socket = new_socket(self.address, is_shrunk)?;
            match socket.connect(&self.address.into()) {
                Err(error) if !is_in_progress(&error) => self.fail(error),
                _ => self.greeting = Some(Greeting::new(TcpStream::from_std(socket.into()), registry)?),
            }
        }
        match self.is_answered() {
            Ok(true) => return Ok(self.greeting.take().map(|greeting| greeting.socket)),
            Ok(false) => {}
            Err(error) => self.fail(error),
        }
        Ok(None)
    }

    fn is_answered(&mut self) -> io::Result<bool> {
        let Some(greeting) = &mut self.greeting else { return Ok(false) };
        if !self.is_token_sent {
            greeting.socket.take_error()?.map_or(Ok(()), Err)?;
            if greeting.socket.peer_addr().is_err() {
                return Ok(false);
            }
            // A new connection always has room for this.
            greeting.socket.write_all(&self.ticket.call)?;
            self.is_token_sent = true;
        }
        match greeting.listen()? {
            true if !greeting.showed(&self.ticket.answer) => {
                Err(io::Error::other("another program answered"))
            }
            is_complete => Ok(is_complete),
        }
    }

    fn fail(&mut self, error: io::Error) {
        (self.greeting, self.is_token_sent) = (None, false);
        (self.due, self.last_error) = (Instant::now() + REDIAL_PAUSE, Some(error));
    }
}

impl Greeting {
    fn new(mut socket: TcpStream, registry: &mio::Registry) -> io::Result<Self> {
        registry.register(&mut socket, mio::Token(0), Interest::READABLE | Interest::WRITABLE)?;
        Ok(Self { socket, token: Token::default(), filled: 0 })
    }

    /// Reads more of the token, and tells whether all of it is here.
    fn listen(&mut self) -> io::Result<bool> {
        match self.socket.read(&mut self.token[self.filled..]) {
            Ok(0) => return Err(io::Error::other("the other end closed the connection")),
            Ok(count) => self.filled += count,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        Ok(self.filled == self.token.len())
    }

    fn showed(&self, token: &Token) -> bool {
        verify_slices_are_equal(&self.token, token).is_ok()
    }
}

fn new_socket(address: SocketAddr, is_shrunk: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    // Otherwise the system sizes them to the path, beyond what a program may ask for.
    if is_shrunk {
        socket.set_send_buffer_size(SHRUNK_BUFFER_BYTES)?;
        socket.set_recv_buffer_size(SHRUNK_BUFFER_BYTES)?;
    }
    Ok(socket)
}

fn is_in_progress(error: &io::Error) -> bool {
    #[cfg(unix)]
    if error.raw_os_error() == Some(libc::EINPROGRESS) {
        return true;
    }
    error.kind() == io::ErrorKind::WouldBlock
}
