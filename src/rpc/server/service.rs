//! The macro that declares a polled service.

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
/// Attributes such as `#[cfg]` apply to both sides. The names of the arguments are part of the
/// procedure's definition, and a call fails if the two sides' definitions differ.
///
/// `trait Store for StoreClient as MessagePack` chooses that [`Encoding`](crate::rpc::Encoding).
/// With it, an argument that is added at the end can have a default for older callers, as in
/// `fn put(key: String, value: u64, is_durable: bool = false)`.
#[doc(hidden)]
#[macro_export]
macro_rules! __rpc_service {
    (
        $(#[$meta:meta])*
        $visibility:vis trait $service:ident for $client:ident { $($procedures:tt)* }
    ) => {
        $crate::__rpc_service! {
            $(#[$meta])* $visibility trait $service for $client as Postcard { $($procedures)* }
        }
    };
    (
        $(#[$meta:meta])*
        $visibility:vis trait $service:ident for $client:ident as $encoding:ident {
            $(
                $(#[$doc:meta])*
                $kind:ident $name:ident($($arg:ident: $type:ty $(= $default:expr)?),* $(,)?) $(-> $result:ty)?;
            )*
        }
    ) => {
        $(#[$meta])*
        #[allow(dead_code)]
        $visibility trait $service: ::core::marker::Send + ::core::marker::Sized + 'static {
            $($crate::__rpc_service! { @method $kind [$(#[$doc])*] $name($($arg: $type),*) [$($result)?] })*

            /// Adds the service to an endpoint, and returns the key to it.
            fn serve(self, builder: &mut $crate::Builder) -> $crate::State<Self> {
                let (rpc, key) = ($crate::rpc::Rpc::install(builder), builder.state(self));
                $($crate::__rpc_shared! {
                    @if_present [$(#[$doc])*]
                    <__Service: $service>(rpc: $crate::rpc::Rpc, builder: &mut $crate::Builder, key: $crate::State<__Service>) {
                        $($($crate::__rpc_shared! { @allow_default $encoding $default })?)*
                        $crate::__rpc_shared! { @arguments $($arg: $type $(= $default)?),* }
                        let procedure = || $crate::__rpc_shared!(@procedure $service $name $encoding $kind [] [$($result)?]);
                        $crate::__rpc_service! { @serve $kind rpc builder key procedure $service $name($($arg),*) }
                    }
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
                    $crate::__rpc_shared! { @arguments $($arg: $type $(= $default)?),* }
                    let procedure = $crate::__rpc_shared!(@procedure $service $name $encoding $kind [] [$($result)?]);
                    <$crate::__rpc_service!(@call $kind ($($type,)*), $($result)?)>::new::<__Arguments>(self.0, self.1, procedure, ($($arg,)*))
                }
            )*
        }
    };
    ($(#[$meta:meta])* $visibility:vis trait $service:ident $(as $encoding:ident)? { $($body:tt)* }) => {
        $crate::__rpc_shared! { @no_client }
    };
    ($(#[$meta:meta])* $visibility:vis trait $($word:ident)+ { $($body:tt)* } $($more:tt)+) => {
        $crate::__rpc_shared! { @several }
    };
    ($(#[$meta:meta])* $visibility:vis trait $($word:ident)+ { $(#[$doc:meta])* async $($rest:tt)* }) => {
        ::core::compile_error!("this macro is for polled services; for `async fn`, use `amcell::rpc::aio::service!`");
    };

    (@call stream $args:ty, $($result:ty)?) => { $crate::rpc::StreamCall<$args, $crate::__rpc_shared!(@result $($result)?)> };
    (@call $kind:ident $args:ty, $($result:ty)?) => { $crate::rpc::Call<$args, $crate::__rpc_shared!(@result $($result)?)> };

    (@method fn [$($doc:tt)*] $name:ident($($arg:ident: $type:ty),*) [$($result:ty)?]) => {
        $($doc)*
        #[allow(clippy::too_many_arguments)]
        fn $name(&mut self, caller: &mut $crate::rpc::Caller<'_>, $($arg: $type),*) $(-> $result)?;
    };
    (@method deferred [$($doc:tt)*] $name:ident($($arg:ident: $type:ty),*) [$($result:ty)?]) => {
        $($doc)*
        #[allow(clippy::too_many_arguments)]
        fn $name(&mut self, caller: &mut $crate::rpc::Caller<'_>, $($arg: $type,)* responder: $crate::rpc::Responder<$crate::__rpc_shared!(@result $($result)?)>);
    };
    (@method stream [$($doc:tt)*] $name:ident($($arg:ident: $type:ty),*) [$($result:ty)?]) => {
        $($doc)*
        #[allow(clippy::too_many_arguments)]
        fn $name(&mut self, caller: &mut $crate::rpc::Caller<'_>, $($arg: $type,)* sink: $crate::rpc::Sink<$crate::__rpc_shared!(@result $($result)?)>);
    };
    (@method $kind:ident $($rest:tt)*) => {
        ::core::compile_error!("a procedure starts with `fn`, `deferred` or `stream`; for async ones, use `aio::service!`");
    };

    (@serve fn $rpc:ident $builder:ident $key:ident $procedure:ident $service:ident $name:ident($($arg:ident),*)) => {
        $rpc.serve_fn::<_, __Arguments, _>($builder, $procedure, $key, |service, caller, ($($arg,)*)| {
            $service::$name(service, caller, $($arg),*)
        });
    };
    (@serve $kind:ident $rpc:ident $builder:ident $key:ident $procedure:ident $service:ident $name:ident($($arg:ident),*)) => {
        $rpc.serve_later::<_, __Arguments>($builder, $procedure(), $key, |service, caller, ($($arg,)*), later| {
            $service::$name(service, caller, $($arg,)* later.into())
        });
    };
}
