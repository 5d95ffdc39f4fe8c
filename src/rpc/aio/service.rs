//! The macro that declares an async service.

/// Declares an async service: a trait for its server to implement, and a client.
///
/// ```
/// amcell::rpc::aio::service! {
///     /// Doc comments go to the trait, and those of procedures to both sides.
///     pub trait Store for StoreClient {
///         /// Runs as a task.
///         async fn put(key: String, value: Vec<u8>) -> u64;
///         /// Is sent again if its server is lost. Any kind of procedure can be marked so.
///         idempotent async fn get(key: String) -> Option<Vec<u8>>;
///         /// Is a plain `fn` in the trait, and runs on the runtime's pool of threads.
///         blocking fn compact();
///         /// Is an `async fn` that returns `impl Stream<Item = String> + Send`.
///         stream keys(prefix: String) -> String;
///         /// Gets an `Incoming<Vec<u8>>`, where the client gives any stream.
///         async fn upload(key: String, stream chunks: Vec<u8>) -> u64;
///         /// Has a stream each way.
///         stream chat(stream lines: String) -> String;
///     }
/// }
/// ```
///
/// Each method of the trait takes `&self`, a [`Caller`](crate::rpc::aio::Caller), and the arguments,
/// which are owned serde types. Only the last can be a `stream`. The trait also has
/// `into_service(self)`, for [`ServerBuilder::serve`](crate::rpc::aio::ServerBuilder::serve).
///
/// The client has `new(client)`, and for each procedure a method that returns a
/// [`Call`](crate::rpc::aio::Call). So `into_service` and `new` cannot name procedures.
///
/// Names, attributes, `as MessagePack` and defaults are as for the [polled macro](crate::rpc::service!),
/// and a procedure is the same on the wire under both. A default needs MessagePack:
///
/// ```compile_fail
/// amcell::rpc::aio::service! {
///     trait Store for StoreClient { async fn put(key: String, is_durable: bool = false); }
/// }
/// ```
#[doc(hidden)]
#[macro_export]
macro_rules! __aio_service {
    (
        $(#[$meta:meta])*
        $visibility:vis trait $service:ident for $client:ident { $($procedures:tt)* }
    ) => {
        $crate::__aio_service! {
            $(#[$meta])* $visibility trait $service for $client as Postcard { $($procedures)* }
        }
    };
    (
        $(#[$meta:meta])*
        $visibility:vis trait $service:ident for $client:ident as $encoding:ident {
            $($(#[$doc:meta])* $($word:ident)+ ($($args:tt)*) $(-> $result:ty)?;)*
        }
    ) => {
        $(#[$meta])*
        #[allow(dead_code)]
        $visibility trait $service:
            ::core::marker::Send + ::core::marker::Sync + ::core::marker::Sized + 'static
        {
            $($crate::__aio_service! {
                @words [@method] [$service $encoding [$(#[$doc])*] [$($result)?]] false [$($word)+] $($args)*
            })*

            /// The service, for a server to run.
            fn into_service(self) -> $crate::rpc::aio::Service {
                let (this, mut all) = (::std::sync::Arc::new(self), $crate::rpc::aio::Service::empty());
                $($crate::__aio_service! {
                    @words [@serve this all] [$service $encoding [$(#[$doc])*] [$($result)?]] false [$($word)+] $($args)*
                })*
                _ = (&this, &mut all);
                all
            }
        }

        #[doc = ::core::concat!("Calls a server of [`", ::core::stringify!($service), "`]. It is cheap to clone.")]
        #[derive(Clone, Debug)]
        #[allow(dead_code)]
        $visibility struct $client($crate::rpc::aio::Client);

        #[allow(dead_code)]
        impl $client {
            /// A client of the service at the server of `client`.
            pub fn new(client: $crate::rpc::aio::Client) -> Self {
                Self(client)
            }

            $($crate::__aio_service! {
                @words [@client] [$service $encoding [$(#[$doc])*] [$($result)?]] false [$($word)+] $($args)*
            })*
        }
    };
    ($(#[$meta:meta])* $visibility:vis trait $service:ident $(as $encoding:ident)? { $($body:tt)* }) => {
        $crate::__rpc_shared! { @no_client }
    };
    ($(#[$meta:meta])* $visibility:vis trait $($word:ident)+ { $($body:tt)* } $($more:tt)+) => {
        $crate::__rpc_shared! { @several }
    };

    // Reads the words before a procedure's name.
    (@words [@client] $about:tt $repeats:tt [$kind:ident fn new] $($args:tt)*) => {
        ::core::compile_error!("`new` makes the client, so it cannot name a procedure");
    };
    (@words $then:tt $about:tt false [idempotent $kind:ident $($word:ident)+] $($args:tt)*) => {
        $crate::__aio_service! { @words $then $about true [$kind $($word)+] $($args)* }
    };
    (@words $then:tt $about:tt $repeats:tt [async fn $name:ident] $($args:tt)*) => {
        $crate::__aio_service! { @args $then [$about $repeats async $name] [] $($args)* }
    };
    (@words $then:tt $about:tt $repeats:tt [blocking fn $name:ident] $($args:tt)*) => {
        $crate::__aio_service! { @args $then [$about $repeats blocking $name] [] $($args)* }
    };
    (@words $then:tt $about:tt $repeats:tt [stream $name:ident] $($args:tt)*) => {
        $crate::__aio_service! { @args $then [$about $repeats stream $name] [] $($args)* }
    };
    (@words $then:tt $about:tt $repeats:tt [stream fn $name:ident] $($args:tt)*) => {
        $crate::__aio_service! { @words $then $about $repeats [stream $name] $($args)* }
    };
    (@words $then:tt $($rest:tt)*) => {
        $crate::__aio_service! { @refuse $then "a procedure starts with `async fn`, `blocking fn` or `stream`, after `idempotent` if it is" }
    };

    // Reads its arguments, and sets an uploaded stream apart.
    (@args [$($then:tt)*] [$($head:tt)*] $done:tt) => {
        $crate::__aio_service! { $($then)* $($head)* $done [] }
    };
    (@args $then:tt [$about:tt $repeats:tt blocking $name:ident] $done:tt stream $upload:ident: $($rest:tt)*) => {
        $crate::__aio_service! { @refuse $then "a `blocking fn` cannot read a stream; make it an `async fn`" }
    };
    (@args [$($then:tt)*] [$($head:tt)*] $done:tt stream $upload:ident: $item:ty $(,)?) => {
        $crate::__aio_service! { $($then)* $($head)* $done [$upload: $item] }
    };
    (@args $then:tt $head:tt $done:tt $(&)? $(mut)? self $($rest:tt)*) => {
        $crate::__aio_service! { @refuse $then "leave `self` and the `Caller` out here; the macro adds them to the trait" }
    };
    (@args $then:tt $head:tt $done:tt $arg:ident: & $($rest:tt)*) => {
        $crate::__aio_service! { @refuse $then "arguments are owned, so use `String` for `&str`, and `Vec<T>` for `&[T]`" }
    };
    (@args $then:tt $head:tt [$($done:tt)*] $arg:ident: $type:ty $(= $default:expr)? $(, $($rest:tt)*)?) => {
        $crate::__aio_service! { @args $then $head [$($done)* $arg: $type $(= $default)?,] $($($rest)*)? }
    };
    (@args $then:tt $($rest:tt)*) => {
        $crate::__aio_service! { @refuse $then "arguments are `name: Type`, and the last can be `stream name: Item`" }
    };

    // A procedure is read three times, and a mistake in it is reported once.
    (@refuse [@method] $text:literal) => { ::core::compile_error!($text); };
    (@refuse $then:tt $text:literal) => {};

    (@method [$service:ident $encoding:ident [$($doc:tt)*] [$($result:ty)?]] $repeats:tt blocking $name:ident
        [$($arg:ident: $type:ty $(= $default:expr)?,)*] []
    ) => {
        $($doc)*
        #[allow(clippy::too_many_arguments)]
        fn $name(&self, caller: $crate::rpc::aio::Caller, $($arg: $type),*) $(-> $result)?;
    };
    (@method [$service:ident $encoding:ident [$($doc:tt)*] [$($result:ty)?]] $repeats:tt async $name:ident
        [$($arg:ident: $type:ty $(= $default:expr)?,)*] [$($upload:ident: $item:ty)?]
    ) => {
        $($doc)*
        #[allow(clippy::too_many_arguments)]
        fn $name(&self, caller: $crate::rpc::aio::Caller, $($arg: $type,)* $($upload: $crate::rpc::aio::Incoming<$item>)?)
            -> impl ::core::future::Future<Output = $crate::__rpc_shared!(@result $($result)?)> + ::core::marker::Send;
    };
    (@method [$service:ident $encoding:ident [$($doc:tt)*] [$($result:ty)?]] $repeats:tt stream $name:ident
        [$($arg:ident: $type:ty $(= $default:expr)?,)*] [$($upload:ident: $item:ty)?]
    ) => {
        $($doc)*
        #[allow(clippy::too_many_arguments)]
        fn $name(&self, caller: $crate::rpc::aio::Caller, $($arg: $type,)* $($upload: $crate::rpc::aio::Incoming<$item>)?)
            -> impl ::core::future::Future<
                Output = impl $crate::rpc::aio::Stream<Item = $crate::__rpc_shared!(@result $($result)?)> + ::core::marker::Send,
            > + ::core::marker::Send;
    };

    (@serve $this:ident $all:ident [$service:ident $encoding:ident [$($doc:tt)*] [$($result:ty)?]] $repeats:tt $kind:tt $name:ident
        [$($arg:ident: $type:ty $(= $default:expr)?,)*] [$($upload:ident: $item:ty)?]
    ) => {
        let (this, all) = (&$this, &mut $all);
        $crate::__rpc_shared! {
            @if_present [$($doc)*]
            <__Service: $service>(this: &::std::sync::Arc<__Service>, all: &mut $crate::rpc::aio::Service) {
                $($($crate::__rpc_shared! { @allow_default $encoding $default })?)*
                $crate::__rpc_shared! { @arguments $($arg: $type $(= $default)?),* }
                let procedure = $crate::__rpc_shared!(@procedure $service $name $encoding $kind [$($upload: $item)?] [$($result)?]);
                let this = ::std::sync::Arc::clone(this);
                all.add(procedure, move |mut invocation, caller| {
                    let this = ::std::sync::Arc::clone(&this);
                    async move {
                        let ($($arg,)*) = match invocation.arguments::<__Arguments>() {
                            ::core::result::Result::Ok(arguments) => arguments,
                            ::core::result::Result::Err(refusal) => return refusal,
                        };
                        $(let $upload = invocation.incoming::<$item>();)?
                        $crate::__aio_service!(@run $kind invocation caller $service::$name(&*this, caller, $($arg,)* $($upload)?))
                    }
                });
            }
        }
    };
    (@run async $invocation:ident $caller:ident $($call:tt)*) => {{
        $invocation.begin();
        let result = $($call)*.await;
        $invocation.result(result)
    }};
    (@run blocking $invocation:ident $caller:ident $($call:tt)*) => {
        $invocation.on_pool($caller, move |$caller| $($call)*).await
    };
    (@run stream $invocation:ident $caller:ident $($call:tt)*) => {{
        let items = $($call)*.await;
        $invocation.stream(items).await
    }};

    (@client [$service:ident $encoding:ident [$($doc:tt)*] [$($result:ty)?]] $repeats:tt $kind:tt $name:ident
        [$($arg:ident: $type:ty $(= $default:expr)?,)*] [$($upload:ident: $item:ty)?]
    ) => {
        $($doc)*
        #[allow(clippy::too_many_arguments)]
        pub fn $name(
            &self,
            $($arg: $type,)*
            $($upload: impl $crate::rpc::aio::Stream<Item = $item> + ::core::marker::Send + 'static)?
        ) -> $crate::rpc::aio::Call<$crate::__aio_service!(@output $kind $crate::__rpc_shared!(@result $($result)?))> {
            $crate::__rpc_shared! { @arguments $($arg: $type $(= $default)?),* }
            let procedure = $crate::__rpc_shared!(@procedure $service $name $encoding $kind [$($upload: $item)?] [$($result)?]);
            let draft = $crate::rpc::aio::__macros::Draft::new(&self.0, procedure, $repeats, ($($arg,)*));
            $crate::__aio_service!(@finish $kind draft $(.upload($upload))?)
        }
    };
    (@output stream $item:ty) => { $crate::rpc::aio::Streaming<$item> };
    (@output $kind:tt $result:ty) => { $result };
    (@finish stream $draft:expr) => { $draft.with_stream() };
    (@finish $kind:tt $draft:expr) => { $draft.with_result() };
}
