//! The endpoints that this one has called, or has been called by.

use std::time::{Duration, Instant};

use amcell::job::Site;
use amcell::{Context, Peer, RequestId};
use rustc_hash::FxHashMap;

use super::abi::complain;
use super::name::{Id, NO_HOST, Name};
use super::queue::Fault;

/// The caller, and the endpoint that it means to call.
pub const INTRODUCE: RequestId<[Id; 2]> = RequestId::named("amcell.fabric.introduce");
/// A lost contact is remembered, so this limits all that an endpoint has in its life.
pub const MAX_CONTACTS: usize = 1 << 20;

/// A contact that is silent at this many looks in a row, this far apart, is named on stderr.
const SILENT_LOOKS: u32 = 3;
const LOOK_INTERVAL: Duration = Duration::from_secs(5);

pub struct Contact {
    /// The connection that this endpoint's requests go on.
    pub peer: Peer,
    /// The one that the other's come on. It differs if their calls have crossed by different addresses.
    pub incoming: Peer,
    /// Where it is, for a message to the user.
    pub place: String,
    /// Whether the program has been told that a send is done which has then not been confirmed.
    pub has_unconfirmed: bool,
    /// How many copies of sends wait for it.
    pub copies: usize,
    /// At how many looks in a row it has been silent.
    silent_looks: u32,
    /// Why it has gone. It is not called again, as messages between the two may be missing.
    pub loss: Option<Fault>,
}

pub struct Contacts {
    site: Site,
    own: Id,
    /// The connection to this endpoint itself, once there is one.
    pub own_peer: Option<Peer>,
    /// By their numbers.
    pub all: Vec<Contact>,
    by_id: FxHashMap<Id, usize>,
    by_peer: FxHashMap<Peer, usize>,
    look_at: Instant,
}

impl Contacts {
    pub fn new(site: Site, own: Id) -> Self {
        Self {
            site,
            own,
            own_peer: None,
            all: Vec::new(),
            by_id: <_>::default(),
            by_peer: <_>::default(),
            look_at: Instant::now(),
        }
    }

    #[inline]
    pub fn number_of(&self, peer: Peer) -> Option<usize> {
        self.by_peer.get(&peer).copied()
    }

    /// The number of the endpoint with this name, which is called if it is no contact yet.
    #[inline]
    pub fn reach(&mut self, context: &Context, (id, name): &(Id, Name)) -> Result<usize, Fault> {
        match self.by_id.get(id) {
            Some(&number) => Ok(number),
            None => self.call(context, *id, name),
        }
    }

    #[cold]
    fn call(&mut self, context: &Context, id: Id, name: &Name) -> Result<usize, Fault> {
        let unreachable = |why: &dyn std::fmt::Display| {
            complain(format_args!("cannot call the endpoint at {name}: {why}"));
            Fault::new(libc::EHOSTUNREACH, "the endpoint cannot be called; stderr says why")
        };
        if self.all.len() >= MAX_CONTACTS {
            return Err(unreachable(&"this one has had 1,048,576 peers"));
        }
        let addresses = match name.host() {
            NO_HOST => Vec::from_iter(name.ips().into_iter().map(|ip| (ip, name.port()).into())),
            host => self
                .site
                .addresses(host, name.port(), &name.ips())
                .map_err(|it| unreachable(&it))?,
        };
        let key = Some(name.key());
        let greeting = [self.own, id];
        let peer = context.start_connect_with_greeting(&addresses[..], key, INTRODUCE, greeting);
        let peer = peer.map_err(|error| unreachable(&error))?;
        if self.by_peer.contains_key(&peer) {
            return Err(unreachable(&"it has gone, and another has its port"));
        }
        Ok(self.add(id, peer, name.to_string()))
    }

    fn add(&mut self, id: Id, peer: Peer, place: String) -> usize {
        let number = self.all.len();
        self.all.push(Contact {
            peer,
            incoming: peer,
            place,
            has_unconfirmed: false,
            copies: 0,
            silent_looks: 0,
            loss: None,
        });
        self.by_id.insert(id, number);
        if id == self.own {
            self.own_peer = Some(peer);
        }
        self.by_peer.insert(peer, number);
        number
    }

    /// Notes who is calling on `peer`, and returns whether that is to be believed.
    pub fn introduce(&mut self, context: &Context, peer: Peer, [from, to]: [Id; 2]) -> bool {
        match (self.number_of(peer), self.by_id.get(&from).copied()) {
            _ if to != self.own => return false,
            (Some(known), named) => return named == Some(known),
            (None, Some(number)) => {
                let contact = &mut self.all[number];
                if contact.loss.is_some() || contact.incoming != contact.peer {
                    return false;
                }
                contact.incoming = peer;
                self.by_peer.insert(peer, number);
            }
            (None, None) if self.all.len() >= MAX_CONTACTS => return false,
            (None, None) => {
                let place = context.peer_addr(peer).map(|address| address.to_string());
                self.add(from, peer, place.unwrap_or_default());
            }
        }
        true
    }

    /// Names the contacts that have long been silent. Those are waited for while their hosts answer, as they may
    /// be in a debugger, and MPI has no hang reports.
    pub fn watch(&mut self, context: &mut Context) {
        if context.now() >= self.look_at {
            self.look_at = context.now() + LOOK_INTERVAL;
            for contact in &mut self.all {
                contact.silent_looks =
                    if context.is_silent(contact.peer) { contact.silent_looks + 1 } else { 0 };
                if contact.silent_looks == SILENT_LOOKS {
                    let place = &contact.place;
                    complain(format_args!(
                        "waiting for the endpoint at {place}, which is silent; is it stopped, or does a firewall drop UDP?"
                    ));
                }
            }
        }
        context.wake_at(self.look_at);
    }

    /// Forgets a connection that has ended, and returns whose it was.
    pub fn on_ended(&mut self, peer: Peer) -> Option<usize> {
        self.by_peer.remove(&peer)
    }
}
