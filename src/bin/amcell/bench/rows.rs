//! The rows that a benchmark against a server can have, and what each needs of that server.

/// How an amcell endpoint reaches the server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Udp,
    Xdp,
    Keyed,
    Encrypted,
    SharedMemory,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Row {
    Amcell(Way),
    AmcellBlocking,
    AmcellLoaded,
    AmcellRpc,
    UdpRaw,
    ShmRaw,
    Tcp,
    TcpBatched,
    TcpSpin,
    TcpBlocking,
    TcpLoaded,
}

impl Row {
    /// The row's name in reports, which scripts depend on.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amcell(Way::Udp) => "amcell-udp",
            Self::Amcell(Way::Xdp) => "amcell-xdp",
            Self::Amcell(Way::Keyed) => "amcell-udp-keyed",
            Self::Amcell(Way::Encrypted) => "amcell-udp-encrypted",
            Self::Amcell(Way::SharedMemory) => "amcell-shm",
            Self::AmcellBlocking => "amcell-udp-blocking",
            Self::AmcellLoaded => "amcell-udp-loaded",
            Self::AmcellRpc => "amcell-rpc",
            Self::UdpRaw => "udp-raw",
            Self::ShmRaw => "shm-raw",
            Self::Tcp => "tcp",
            Self::TcpBatched => "tcp-batched",
            Self::TcpSpin => "tcp-spin",
            Self::TcpBlocking => "tcp-blocking",
            Self::TcpLoaded => "tcp-loaded",
        }
    }
}

/// What a benchmark has found out about its server before it measures.
#[derive(Clone, Copy, Default)]
pub struct Abilities {
    /// The server has a key or an identity.
    pub is_protected: bool,
    /// The server takes TCP connections at the number of its UDP port.
    pub has_tcp_port: bool,
    /// The ports that the server opens for single rows can be reached from here.
    pub has_further_ports: bool,
    pub shares_memory: bool,
}

impl Abilities {
    /// Why `row` cannot be measured against this server, if it cannot.
    pub fn obstacle(&self, row: Row) -> Option<&'static str> {
        use Row::*;
        let needs_further_port = match row {
            Amcell(Way::Udp | Way::Xdp) | AmcellBlocking | AmcellRpc => return None,
            _ if self.is_protected => {
                return Some(
                    "with a key, an identity or --encrypt on either side, only the plain amcell rows run, and have that protection",
                );
            }
            Amcell(Way::SharedMemory) | ShmRaw if !self.shares_memory => {
                return Some("the server shares no memory with this process");
            }
            Amcell(Way::SharedMemory) | AmcellLoaded => false,
            Amcell(Way::Keyed | Way::Encrypted) | UdpRaw | ShmRaw => true,
            Tcp | TcpBatched | TcpSpin | TcpBlocking | TcpLoaded => !self.has_tcp_port,
        };
        (needs_further_port && !self.has_further_ports).then_some(
            "it needs a further port of the server's, and a firewall seems to close those",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_open_port_serves_amcell_and_tcp() {
        let (own, keyed) = (Row::Amcell(Way::Udp), Row::Amcell(Way::Keyed));
        let rows = [own, Row::AmcellLoaded, Row::TcpSpin, Row::UdpRaw, keyed];
        let offered = |server: Abilities| rows.map(|row| server.obstacle(row).is_none());
        let none = Abilities::default();
        let one_port = Abilities { has_tcp_port: true, ..none };
        let further_ports = Abilities { has_further_ports: true, ..none };
        assert_eq!(offered(one_port), [true, true, true, false, false]);
        assert_eq!(offered(none), [true, true, false, false, false]);
        assert_eq!(offered(further_ports), [true; 5]);
    }
}
