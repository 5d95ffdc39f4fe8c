//! Binding several endpoints to one address.

use std::io;
use std::net::{ToSocketAddrs, UdpSocket};
use std::sync::Arc;

use super::Endpoint;
use super::bind::bind_first;
use super::builder::Builder;
use super::error::{Error, Result};
use super::sharing::new_door;
use crate::io::{Port, Udp};
use crate::key::Key;
use crate::proto::{Member, STEERING_BYTE};
use crate::runtime::{Host, System};

impl Endpoint {
    /// Binds an endpoint for each of `builders`, all at one address, so that a server can give each
    /// a thread. New clients are dealt out among them in turn. A client stays with its endpoint,
    /// also when its own address changes.
    ///
    /// - The endpoints only accept connections, and use no AF_XDP.
    /// - The builders must have the same [`key`](Builder::key), [`identity`](Builder::identity) and
    ///   [`encrypt`](Builder::encrypt).
    /// - Keep all of them until the server ends. One that is dropped still gets its share of new
    ///   clients, who then hear nothing, and the first is needed to admit any.
    ///
    /// ```
    /// # #[cfg(target_os = "linux")] {
    /// use amcell::Endpoint;
    ///
    /// let builders = [Endpoint::builder(), Endpoint::builder()];
    /// for mut endpoint in Endpoint::bind_group(builders, "127.0.0.1:0")? {
    ///     std::thread::spawn(move || endpoint.poll_until(|_| false));
    /// }
    /// # }
    /// # Ok::<(), amcell::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Builder::bind`]. There can be 1 to 256 builders. More than one need Linux, and
    /// cannot be [`bare`](Builder::bare).
    pub fn bind_group(
        builders: impl IntoIterator<Item = Builder>,
        address: impl ToSocketAddrs,
    ) -> Result<Vec<Self>> {
        let mut builders = Vec::from_iter(builders.into_iter().take(Member::MAX + 1));
        if let [only] = &mut builders[..] {
            return Ok(vec![only.bind(address)?]);
        }
        Self::form_group(builders, |buffers| {
            bind_first(address, |address| {
                Udp::bind_group(Port::Address(address), buffers, STEERING_BYTE)
            })
        })
    }

    /// As [`bind_group`](Self::bind_group), at the address of a socket that is
    /// [bound already](Builder::bind_socket). The first endpoint gets that socket.
    ///
    /// # Errors
    /// As for `bind_group` and `bind_socket`. Linux lets more than one endpoint join only a socket that this
    /// process's user owns.
    pub fn bind_group_socket(
        builders: impl IntoIterator<Item = Builder>,
        socket: UdpSocket,
    ) -> Result<Vec<Self>> {
        let mut builders = Vec::from_iter(builders.into_iter().take(Member::MAX + 1));
        if let [only] = &mut builders[..] {
            return Ok(vec![only.bind_socket(socket)?]);
        }
        Self::form_group(builders, |buffers| {
            Udp::bind_group(Port::Socket(socket), buffers, STEERING_BYTE).map_err(|error| {
                if error.kind() != io::ErrorKind::AddrInUse {
                    return error;
                }
                io::Error::new(
                    error.kind(),
                    "a group can join only a socket that its own user has made",
                )
            })
        })
    }

    /// `bind` gets the size of each member's receive buffer.
    fn form_group(
        mut builders: Vec<Builder>,
        bind: impl FnOnce(&[usize]) -> io::Result<Vec<Udp>>,
    ) -> Result<Vec<Self>> {
        let refuse = |why: &str| Err(Error::Config(why.into()));
        match &builders[..] {
            all if !(1..=Member::MAX).contains(&all.len()) => {
                return refuse("a group has from 1 to 256 endpoints");
            }
            all if all.iter().any(|builder| builder.bare.is_some()) => {
                return refuse("a bare link has no connection ID, by which a group shares clients");
            }
            all if all.iter().any(|builder| builder.xdp.is_some()) => {
                return refuse(
                    "AF_XDP serves one endpoint, and cannot share its clients among a group",
                );
            }
            [first, rest @ ..] if rest.iter().any(|other| other.security != first.security) => {
                return refuse(
                    "the endpoints of a group must have the same key, identity and `encrypt`",
                );
            }
            all => all.iter().try_for_each(Builder::validate)?,
        }
        let buffers = Vec::from_iter(builders.iter().map(|builder| builder.receive_buffer_bytes));
        let sockets = bind(&buffers)?;
        // Cookies expire by the clock, so the members must have the same one.
        let host: Arc<dyn Host> = Arc::new(System::new());
        // The first member names the doors of all, so they differ only as its cookies do.
        let door = new_door()?;
        let members = Member::all(builders.len(), Key::generate()?.into());
        (builders.iter_mut().zip(sockets).zip(members))
            .map(|((builder, udp), member)| {
                let accepts = builder.accepts_connections.unwrap_or(true);
                builder.assemble_on_host(
                    udp,
                    member.own(door),
                    Arc::clone(&host),
                    Some(member),
                    accepts,
                )
            })
            .collect()
    }
}
