//! libfabric's endpoints.

use std::error::Error;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use amcell::job::Site;
use amcell::{Context, Endpoint, EndpointGuard, SharedEndpoint, State};

use super::abi::{ADDR_UNSPEC, CLAIM, PEEK, Result, broken, complain, guard};
use super::contacts::{Contacts, MAX_CONTACTS};
use super::layer::{self, Layer};
use super::name::{NO_HOST, Name};
use super::operation::Request;
use super::queue::Queue;
use super::vector::Vector;

/// How long a close waits for a peer to receive any of the messages that lacked credit.
const CLOSE_PATIENCE: Duration = Duration::from_secs(10);

pub struct Port {
    endpoint: Arc<SharedEndpoint>,
    layer: State<Layer>,
    /// It is there once the port is enabled.
    vector: OnceLock<Arc<Vector>>,
}

impl Port {
    fn open(source: &Name) -> std::result::Result<(Self, Name), Box<dyn Error>> {
        let site = Site::here();
        let mut builder = Endpoint::builder();
        let secret = Name::generate()?;
        builder.key(secret.key()).outlast_stops();
        builder.allow_more_peers(MAX_CONTACTS as u32).trust_neighbours();
        site.use_xdp(&mut builder, "libfabric")?;
        let layer = layer::install(&mut builder, Contacts::new(site.clone(), secret.id()));
        let ips = source.ips();
        let any = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
        let choices = if ips.is_empty() { &any[..] } else { &ips };
        let choices = Vec::from_iter(choices.iter().map(|&ip| SocketAddr::new(ip, source.port())));
        let endpoint = builder.bind(&choices[..])?;
        // This starts the watch for silent contacts.
        endpoint.waker().wake();
        let bound = endpoint.local_addr();
        let name = match ips.is_empty() {
            true => secret.at(site.host(), bound.port(), &site.offer(bound)?),
            false => secret.at(NO_HOST, bound.port(), &[bound.ip()]),
        };
        let endpoint = Arc::new(SharedEndpoint::new(endpoint)?);
        Ok((Self { endpoint, layer, vector: OnceLock::new() }, name))
    }

    #[inline]
    fn vector(&self) -> &Vector {
        self.vector.get().expect("the C side has checked that it is enabled")
    }

    #[inline]
    fn with_layer<R>(
        &self,
        endpoint: &mut EndpointGuard<'_>,
        body: impl FnOnce(&mut Layer, &mut Context) -> R,
    ) -> R {
        endpoint.with_state(self.layer, body).expect("no handler is running")
    }

    /// Waits for what the endpoint has sent to itself, as programs count on their next probe finding that.
    #[inline]
    fn deliver_own(&self, endpoint: &mut EndpointGuard<'_>) -> Result {
        let Some(peer) = endpoint[self.layer].contacts.own_peer else { return Ok(()) };
        endpoint.wait_until(None, |context| context.unconfirmed(peer) == 0).map_err(broken)
    }

    fn close(self) -> Result {
        let queues = std::mem::take(&mut self.endpoint.lock().map_err(broken)?[self.layer].queues);
        queues.iter().flatten().for_each(|queue| queue.unbind(&self.endpoint));
        let mut endpoint = self.endpoint.take().map_err(broken)?;
        endpoint.with_state(self.layer, Layer::start_closing).map_err(broken)?;
        while let left @ 1.. = endpoint[self.layer].copied_bytes {
            let wait = endpoint.wait().timeout(CLOSE_PATIENCE);
            if wait.until(|context| context[self.layer].copied_bytes < left).is_err() {
                complain("an endpoint has been closed with messages that nobody has received");
                break;
            }
        }
        let is_settled = endpoint.is_settled();
        if endpoint.close_all().is_err() && !is_settled {
            complain("an endpoint has been closed with messages that may not have arrived");
        }
        Ok(())
    }
}

/// Replaces the source address in `name` by the endpoint's name. Returns null if it fails, and has then said why.
#[unsafe(no_mangle)]
extern "C" fn amcell_fabric_open(name: &mut Name) -> Option<Box<Port>> {
    let mut opened = None;
    guard(|| {
        let failed = |error| complain(format_args!("cannot open an endpoint: {error}"));
        opened = Port::open(name).map_err(failed).ok();
        Ok(0)
    });
    let port;
    (port, *name) = opened?;
    Some(Box::new(port))
}

#[unsafe(no_mangle)]
extern "C" fn amcell_fabric_enable(
    port: &Port,
    vector: &Arc<Vector>,
    sends: Option<&Arc<Queue>>,
    receives: Option<&Arc<Queue>>,
    is_open_mpis: bool,
) -> isize {
    guard(|| {
        let mut endpoint = port.endpoint.lock().map_err(broken)?;
        endpoint[port.layer].queues = [sends.cloned(), receives.cloned()];
        endpoint[port.layer].is_open_mpis = is_open_mpis;
        drop(endpoint);
        sends.into_iter().chain(receives).for_each(|queue| queue.bind(&port.endpoint));
        port.vector.get_or_init(|| Arc::clone(vector));
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn amcell_fabric_close(port: Box<Port>) -> isize {
    guard(|| port.close().map(|()| 0))
}

#[unsafe(no_mangle)]
extern "C" fn amcell_fabric_send(port: &Port, request: &Request) -> isize {
    guard(|| {
        let to = port.vector().get(request.address)?;
        let mut endpoint = port.endpoint.lock().map_err(broken)?;
        match port.with_layer(&mut endpoint, |layer, context| layer.send(context, request, &to))? {
            true => _ = endpoint.poll().map_err(broken)?,
            false => endpoint.flush(),
        }
        port.deliver_own(&mut endpoint)?;
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn amcell_fabric_receive(port: &Port, request: &Request) -> isize {
    guard(|| {
        let is_directed = request.address != ADDR_UNSPEC && request.flags & (PEEK | CLAIM) != CLAIM;
        let from = is_directed.then(|| port.vector().get(request.address)).transpose()?;
        let mut endpoint = port.endpoint.lock().map_err(broken)?;
        let from = from.as_ref();
        // A read does not poll while the queue has entries, and each peek leaves one.
        if request.flags & PEEK != 0
            && port.with_layer(&mut endpoint, |layer, context| layer.misses(context, request, from))
        {
            endpoint.poll().map_err(broken)?;
        }
        port.with_layer(&mut endpoint, |layer, context| layer.receive(context, request, from))?;
        endpoint.flush();
        port.deliver_own(&mut endpoint)?;
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn amcell_fabric_cancel(port: &Port, context: usize) -> isize {
    guard(|| {
        port.endpoint.lock().map_err(broken)?[port.layer].cancel(context);
        Ok(0)
    })
}
