//! Loopback ports that no other sandbox will pick.

use std::net::{Ipv4Addr, TcpListener};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use anyhow::{Context, Result};

/// Below node ports and outgoing connections, so a port stays free while its program restarts.
const RANGE: std::ops::Range<u16> = 20_000..30_000;

pub struct Port {
    pub number: u16,
    pub listener: TcpListener,
    /// An abstract socket named after the port: a lock that ends with its process.
    pub reservation: UnixListener,
}

pub fn reserve() -> Result<Port> {
    let attempt = |number| {
        let name = SocketAddr::from_abstract_name(format!("slipway-port-{number}")).ok()?;
        let reservation = UnixListener::bind_addr(&name).ok()?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
        Some(Port { number, listener, reservation })
    };
    (0..1000).find_map(|_| attempt(fastrand::u16(RANGE))).context("no free port on 127.0.0.1")
}
