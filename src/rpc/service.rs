//! Declaring services, and running their procedures.

use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::responder::{ReplyHandle, Responder, Sink};
use super::wire::{self, ANSWER, AnswerCode, ONE_WAY};
use super::{Rpc, codec};
use crate::{Builder, Context, Peer, Request, RequestId, State};

/// Declares a service: a trait for its server to implement, and a client.
///
/// ```
/// amcell::rpc::service! {
///     /// Doc comments go to the trait, and those of procedures to both sides.
///     pub trait Store for StoreClient {
///         /// Returns its result.
///         fn put(key: String, value: u64) -> Option<u64>;
///         /// Gets a `Responder<u64>` as its last argument.
///         deferred watch(key: String) -> u64;
///         /// Gets a `Sink<String>` as its last argument.
///         stream keys() -> String;
///         /// Returns `()`.
///         fn clear();
///     }
/// }
/// ```
///
/// Each method of the trait takes `&mut self`, a [`Caller`](crate::rpc::Caller), and the
/// arguments, which are owned serde types. The trait also has `serve(self, &mut Builder)`, which
/// installs the service and returns its state key. The client has `new(rpc, peer)`, and for each
/// procedure a method that returns a [`Call`](crate::rpc::Call) or a
/// [`StreamCall`](crate::rpc::StreamCall). So `serve` and `new` cannot name procedures; no other
/// name will ever be taken.
///
/// A procedure is known to peers by the names of its trait and itself. Adding, removing and
/// reordering procedures, or changing between `fn` and `deferred`, does not affect the others.
#[doc(hidden)]
#[macro_export]
macro_rules! __rpc_service {
    (
        $(#[$meta:meta])*
        $visibility:vis trait $service:ident for $client:ident {
            $($(#[$doc:meta])* $kind:ident $name:ident($($arg:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*
        }
    ) => {
        $(#[$meta])*
        #[allow(dead_code)]
        $visibility trait $service: ::core::marker::Send + ::core::marker::Sized + 'static {
            $($crate::__rpc_service! { @method $kind [$(#[$doc])*] $name($($arg: $type),*) [$($result)?] })*

            /// Adds the service to an endpoint, and returns the key to it.
            fn serve(self, builder: &mut $crate::Builder) -> $crate::State<Self> {
                let (rpc, key) = ($crate::rpc::Rpc::install(builder), builder.state(self));
                $($crate::__rpc_service! {
                    @serve $kind rpc builder key $service $name($($arg: $type),*)
                })*
                key
            }
        }

        #[doc = ::core::concat!("Calls a peer that serves [`", ::core::stringify!($service), "`].")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(dead_code)]
        $visibility struct $client($crate::rpc::Rpc, $crate::Peer);

        #[allow(dead_code)]
        impl $client {
            /// A client of the service at `peer`.
            pub fn new(rpc: $crate::rpc::Rpc, peer: $crate::Peer) -> Self {
                Self(rpc, peer)
            }

            $(
                $(#[$doc])*
                #[inline]
                #[allow(clippy::too_many_arguments)]
                pub fn $name(&self, $($arg: $type),*) -> $crate::__rpc_service!(@call $kind ($($type,)*), $($result)?) {
                    let procedure = $crate::__rpc_service!(@id $service $name);
                    <$crate::__rpc_service!(@call $kind ($($type,)*), $($result)?)>::new(self.0, self.1, procedure, ($($arg,)*))
                }
            )*
        }
    };

    (@id $service:ident $name:ident) => {
        const { $crate::RequestId::named(::core::concat!(::core::stringify!($service), ".", ::core::stringify!($name))) }
    };
    (@result) => { () };
    (@result $result:ty) => { $result };
    (@call stream $args:ty, $($result:ty)?) => { $crate::rpc::StreamCall<$args, $crate::__rpc_service!(@result $($result)?)> };
    (@call $kind:ident $args:ty, $($result:ty)?) => { $crate::rpc::Call<$args, $crate::__rpc_service!(@result $($result)?)> };

    (@method fn [$($doc:tt)*] $name:ident($($arg:ident: $type:ty),*) [$($result:ty)?]) => {
        $($doc)*
        #[allow(clippy::too_many_arguments)]
        fn $name(&mut self, caller: &mut $crate::rpc::Caller<'_>, $($arg: $type),*) $(-> $result)?;
    };
    (@method deferred [$($doc:tt)*] $name:ident($($arg:ident: $type:ty),*) [$($result:ty)?]) => {
        $($doc)*
        #[allow(clippy::too_many_arguments)]
        fn $name(&mut self, caller: &mut $crate::rpc::Caller<'_>, $($arg: $type,)* responder: $crate::rpc::Responder<$crate::__rpc_service!(@result $($result)?)>);
    };
    (@method stream [$($doc:tt)*] $name:ident($($arg:ident: $type:ty),*) [$($result:ty)?]) => {
        $($doc)*
        #[allow(clippy::too_many_arguments)]
        fn $name(&mut self, caller: &mut $crate::rpc::Caller<'_>, $($arg: $type,)* sink: $crate::rpc::Sink<$crate::__rpc_service!(@result $($result)?)>);
    };
    (@method $kind:ident $($rest:tt)*) => {
        ::core::compile_error!("a procedure starts with `fn`, `deferred` or `stream`");
    };

    (@serve fn $rpc:ident $builder:ident $key:ident $service:ident $name:ident($($arg:ident: $type:ty),*)) => {
        $rpc.serve_fn($builder, $crate::__rpc_service!(@id $service $name), $key, |service, caller, ($($arg,)*): ($($type,)*)| {
            <Self as $service>::$name(service, caller, $($arg),*)
        });
    };
    (@serve $kind:ident $rpc:ident $builder:ident $key:ident $service:ident $name:ident($($arg:ident: $type:ty),*)) => {
        $rpc.serve_later($builder, $crate::__rpc_service!(@id $service $name), $key, |service, caller, ($($arg,)*): ($($type,)*), later| {
            <Self as $service>::$name(service, caller, $($arg,)* later.into())
        });
    };
}

/// The call that a procedure is serving. It dereferences to the endpoint's [`Context`].
#[derive(Debug)]
pub struct Caller<'a> {
    context: &'a mut Context,
    rpc: Rpc,
    peer: Peer,
    deadline: Option<Instant>,
}

impl Caller<'_> {
    /// Who is calling. A client made with it calls back over the same connection.
    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// The endpoint's RPC layer, for making clients.
    pub fn rpc(&self) -> Rpc {
        self.rpc
    }

    /// How much of the call's timeout is left, if it has one.
    pub fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(self.now()))
    }
}

impl Deref for Caller<'_> {
    type Target = Context;

    fn deref(&self) -> &Context {
        self.context
    }
}

impl DerefMut for Caller<'_> {
    fn deref_mut(&mut self) -> &mut Context {
        self.context
    }
}

/// Becomes a procedure's responder or sink.
#[doc(hidden)]
#[expect(missing_debug_implementations, reason = "only the macro sees it")]
pub struct Later(ReplyHandle);

impl<R: Serialize> From<Later> for Responder<R> {
    fn from(later: Later) -> Self {
        Self::new(later.0)
    }
}

impl<T: Serialize> From<Later> for Sink<T> {
    fn from(later: Later) -> Self {
        Self::new(later.0)
    }
}

impl Rpc {
    #[doc(hidden)]
    pub fn serve_fn<S: 'static, A: DeserializeOwned, R: Serialize>(
        self,
        builder: &mut Builder,
        id: RequestId<[u8]>,
        key: State<S>,
        procedure: impl Fn(&mut S, &mut Caller<'_>, A) -> R + Send + 'static,
    ) {
        let mut answer = codec::Message::new();
        builder.on_request_with(id, key, move |service, request, message| {
            let Some((mut request, number, deadline, args)) = unpack(request, message) else {
                return;
            };
            let peer = request.peer();
            let result = procedure(
                service,
                &mut Caller { context: &mut request, rpc: self, peer, deadline },
                args,
            );
            if number == ONE_WAY {
                return;
            }
            match answer.encode(&result) {
                Some(()) => {
                    request.reply(ANSWER, answer.with_header(AnswerCode::Done.header(number, 0)))
                }
                None => refuse(request, number, AnswerCode::BadResult),
            }
            answer.trim();
        });
    }

    #[doc(hidden)]
    pub fn serve_later<S: 'static, A: DeserializeOwned>(
        self,
        builder: &mut Builder,
        id: RequestId<[u8]>,
        key: State<S>,
        procedure: impl Fn(&mut S, &mut Caller<'_>, A, Later) + Send + 'static,
    ) {
        builder.on_request_with(id, key, move |service, request, message| {
            let Some((mut request, number, deadline, args)) = unpack(request, message) else {
                return;
            };
            let peer = request.peer();
            let entered = request.with_state(self.pending, |pending, context| {
                pending.enter(context, (peer, number), deadline)
            });
            let Ok(Some(handle)) = entered else {
                return refuse(request, number, AnswerCode::Busy);
            };
            let mut caller = Caller { context: &mut request, rpc: self, peer, deadline };
            // The responder reports a panic as it is dropped, unless the call is one-way.
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                procedure(service, &mut caller, args, Later(handle))
            }));
            if let (Err(panic), ONE_WAY) = (outcome, number) {
                std::panic::resume_unwind(panic);
            }
        });
    }
}

/// Gives a call's number, deadline and arguments, or answers that it has none.
#[inline(always)]
fn unpack<'a, A: DeserializeOwned>(
    request: Request<'a>,
    message: &[u8],
) -> Option<(Request<'a>, u32, Option<Instant>, A)> {
    let (number, word, bytes) = wire::split(message)?;
    let Some(args) = codec::decode(bytes) else {
        refuse(request, number, AnswerCode::BadArguments);
        return None;
    };
    let deadline = wire::timeout_of(word).map(|timeout| request.now() + timeout);
    Some((request, number, deadline, args))
}

#[cold]
fn refuse(request: Request<'_>, number: u32, status: AnswerCode) {
    request.reply(ANSWER, &status.header(number, 0));
}
