//! Plain servers to compare with. Each serves one client, and ends when that does.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use bytemuck::Zeroable;
use socket2::{Domain, SockRef, Socket, Type};

use crate::Result;
use crate::protocol::{Side, SideRequest, has_matching_stamps};
use crate::spin::{self, Buffer, Spinning, TIMEOUT};

/// A port, and the server to run on it.
pub type Opened = (u16, Box<dyn FnOnce() -> Result + Send>);

pub fn udp(address: SocketAddr, client: IpAddr, spin_time: Duration) -> Result<Opened> {
    let socket = UdpSocket::bind(address)?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    let port = socket.local_addr()?.port();
    let serve = move || {
        let mut buffer = Buffer::zeroed(1 << 16);
        let (_, from) = socket.peek_from(&mut buffer)?;
        check_client(from, client)?;
        socket.connect(from)?;
        socket.set_nonblocking(true)?;
        loop {
            let length = next(SockRef::from(&socket), spin_time, || socket.recv(&mut buffer))?;
            if length == 0 {
                return Ok(());
            }
            // A datagram that cannot be sent is lost like any other.
            let _ = socket.send(&buffer[..length]);
        }
    };
    Ok((port, Box::new(serve)))
}

#[cfg(target_os = "linux")]
pub fn shared_memory(
    address: SocketAddr,
    client: IpAddr,
    size: usize,
    spin_time: Duration,
) -> Result<Opened> {
    use std::os::fd::AsRawFd;

    use crate::mailbox::Mailbox;

    let doorbell = UdpSocket::bind(address)?;
    let file = Mailbox::create(size)?;
    doorbell.set_read_timeout(Some(TIMEOUT))?;
    let port = doorbell.local_addr()?.port();
    let mut mailbox = Mailbox::open(&file, size, 1)?;
    let serve = move || {
        let mut message = Buffer::zeroed(size);
        let place = [std::process::id(), file.as_raw_fd() as u32];
        while let (1.., from) = doorbell.recv_from(&mut [0])? {
            check_client(from, client)?;
            doorbell.send_to(bytemuck::bytes_of(&place), from)?;
            while spin::retry(spin_time, || mailbox.try_receive(&mut message)).is_ok() {
                mailbox.send(&message);
            }
        }
        Ok(())
    };
    Ok((port, Box::new(serve)))
}

pub fn tcp(address: SocketAddr, client: IpAddr, side: Side, wanted: SideRequest) -> Result<Opened> {
    let listener = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if side == Side::TcpSink && client.is_loopback() {
        listener.set_tcp_mss(spin::ETHERNET_MSS)?;
    }
    listener.bind(&address.into())?;
    listener.listen(1)?;
    listener.set_read_timeout(Some(TIMEOUT))?;
    let listener = std::net::TcpListener::from(listener);
    let port = listener.local_addr()?.port();
    let serve = move || {
        let (stream, from) = listener.accept()?;
        drop(listener);
        check_client(from, client)?;
        Ok(serve_stream(&stream, side, wanted)?)
    };
    Ok((port, Box::new(serve)))
}

/// Serves a connection to the main port, which starts with a [`SideRequest`]. The client needs no
/// check, as TCP's handshake has shown that its address is not forged.
pub fn tcp_on_main_port(mut stream: TcpStream) -> Result {
    let mut wanted = SideRequest::zeroed();
    stream.set_read_timeout(Some(TIMEOUT / 6))?;
    stream.read_exact(bytemuck::bytes_of_mut(&mut wanted))?;
    let is_tcp = |side: &Side| {
        matches!(side, Side::TcpSpin | Side::TcpBlocking | Side::TcpBatched | Side::TcpSink)
    };
    let side = Side::from_number(wanted.side).filter(is_tcp).ok_or("no such TCP baseline")?;
    stream.write_all(&[1])?;
    Ok(serve_stream(&stream, side, wanted)?)
}

fn serve_stream(mut stream: &TcpStream, side: Side, wanted: SideRequest) -> io::Result<()> {
    let size = wanted.size().max(1);
    let spin_time = wanted.spin_time();
    spin::tune(stream, side != Side::TcpBlocking)?;
    // Small messages are read many at a time, as any sensible server would.
    let mut buffer = Buffer::zeroed(size * ((256 << 10) / size).max(1));
    let mut held = 0;
    loop {
        let read = match side {
            Side::TcpBlocking => stream.read(&mut buffer[held..])?,
            _ => next(SockRef::from(stream), spin_time, || { stream }.read(&mut buffer[held..]))?,
        };
        if read == 0 {
            return Ok(());
        }
        held += read;
        let whole = held - held % size;
        if side == Side::TcpBatched {
            Spinning(stream).write_all(&buffer[..whole])?;
        }
        for message in buffer[..whole].chunks(size).filter(|_| side != Side::TcpBatched) {
            match side {
                Side::TcpSink if !has_matching_stamps(message) => {
                    return Err(ErrorKind::InvalidData.into());
                }
                Side::TcpSink if message[0] == 0 => Spinning(stream).write_all(&[0])?,
                Side::TcpSink => {}
                _ => Spinning(stream).write_all(message)?,
            }
        }
        if whole > 0 {
            buffer.copy_within(whole..held, 0);
            held -= whole;
        }
    }
}

/// Spins on `read`, and blocks in it once the client has paused.
#[inline]
fn next(
    socket: SockRef,
    spin_time: Duration,
    mut read: impl FnMut() -> io::Result<usize>,
) -> io::Result<usize> {
    match spin::retry(spin_time, &mut read) {
        Err(error) if error.kind() == ErrorKind::TimedOut => {
            socket.set_nonblocking(false)?;
            let outcome = read();
            socket.set_nonblocking(true)?;
            outcome
        }
        outcome => outcome,
    }
}

/// Echoing to anyone but the client would let a stranger aim traffic with a forged address.
fn check_client(from: SocketAddr, client: IpAddr) -> Result {
    if from.ip().to_canonical() == client {
        Ok(())
    } else {
        Err(format!("{from} is not the client").into())
    }
}
