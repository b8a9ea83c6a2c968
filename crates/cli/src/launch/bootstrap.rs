//! A job's bootstrap address and secret.

use std::{
    env,
    io::{self, ErrorKind},
    net::{Ipv4Addr, TcpListener, UdpSocket},
    ops::Range,
};

use anyhow::{Context, Result, anyhow, bail};

const ADDRESS: Ipv4Addr = Ipv4Addr::LOCALHOST;
const SECRET: &str = "ALLFOLD_SECRET";

/// Below the ports that systems hand to sockets that ask for any, so that no such socket takes the
/// job's port before rank 0 binds it.
const PORTS: Range<u16> = 16384..32768;

/// A port and a secret. No other launcher picks the port while this exists.
pub struct Bootstrap {
    port: u16,
    /// `None` if the user has set one.
    secret: Option<String>,
    /// The port itself has to stay free for rank 0. So jobs use even ports, and claim one by
    /// holding the odd port above it.
    _claim: UdpSocket,
}

impl Bootstrap {
    pub fn new() -> Result<Self> {
        let has_secret = env::var_os(SECRET).is_some_and(|secret| !secret.is_empty());
        let secret = if has_secret { None } else { Some(format!("{:016x}{:016x}", random()?, random()?)) };

        let ports = PORTS.step_by(2);
        let start = random()? as usize % ports.len();
        for port in ports.clone().cycle().skip(start).take(ports.len()) {
            match claim(port) {
                Ok(claim) => return Ok(Self { port, secret, _claim: claim }),
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                Err(error) => return Err(error).context(format!("cannot use port {port} of {ADDRESS}")),
            }
        }
        bail!("no port of {ADDRESS} from {} to {} is free", PORTS.start, PORTS.end - 1)
    }

    /// The variables that give a rank the address and the secret.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, String)> {
        let place = [("MASTER_ADDR", ADDRESS.to_string()), ("MASTER_PORT", self.port.to_string())];
        place.into_iter().chain(self.secret.clone().map(|secret| (SECRET, secret)))
    }
}

fn claim(port: u16) -> io::Result<UdpSocket> {
    let claim = UdpSocket::bind((ADDRESS, port + 1))?;
    UdpSocket::bind((ADDRESS, port))?;
    // PyTorch's store listens on the same number.
    TcpListener::bind((ADDRESS, port))?;
    Ok(claim)
}

fn random() -> Result<u64> {
    getrandom::u64().map_err(|error| anyhow!("the system gives no random numbers: {error}"))
}
