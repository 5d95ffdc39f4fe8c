//! Tower layers around the calls of a client or a server. They need the feature `tower`.
//!
//! ```
//! use amcell::rpc::aio::Server;
//! use tower::ServiceBuilder;
//!
//! let server = Server::builder().layer(ServiceBuilder::new().load_shed().concurrency_limit(100));
//! ```
//!
//! Layers run inside the [interceptors](crate::rpc::Interceptor), and the first that is added is the
//! outermost. They are around a call until it has its result or its stream has begun. On a client,
//! that is all attempts of the call.
//!
//! A layer's error is [`Error::Refused`] if the call had not got through, and otherwise
//! [`Error::Failed`]. [`Request::refuse`] gives a refusal its kind, and that of `load_shed` is
//! [`Overloaded`](Refusal::Overloaded). A [`Request`] cannot be cloned, so no layer can make a procedure run twice.

use std::any::Any;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, Service, ServiceExt};

use super::{BoxFuture, ClientBuilder, ServerBuilder};
use crate::rpc::{CallInfo, Error, Refusal, Result};
use crate::unwind::lock;

/// A call on its way through the layers. It dereferences to [`CallInfo`].
pub struct Request {
    info: CallInfo,
    run: Box<dyn FnOnce(CallInfo) -> BoxFuture<Result<Response>> + Send>,
}

impl Request {
    /// The error with which a layer refuses this call for a reason of this `kind`.
    pub fn refuse(&self, kind: Refusal, reason: impl Into<String>) -> BoxError {
        Error::Refused { kind, reason: reason.into() }.into()
    }
}

/// A call that has succeeded. Its value is not for the layers to see.
pub struct Response(Box<dyn Any + Send>);

/// The service that a layer wraps: the layers that were added after it, and then the call itself.
/// The call's own errors are boxed [`Error`]s.
#[derive(Clone, Debug)]
pub struct Inner(BoxCloneSyncService<Request, Response, BoxError>);

impl Service<Request> for Inner {
    type Response = Response;
    type Error = BoxError;
    type Future = BoxFuture<Result<Response, BoxError>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        self.0.call(request)
    }
}

macro_rules! add_layer {
    ($($builder:ident)*) => {$(
        impl $builder {
            /// Adds a [tower layer](self).
            pub fn layer<L>(mut self, layer: L) -> Self
            where
                L: Layer<Inner> + Send + 'static,
                L::Service: Service<Request, Response = Response> + Clone + Send + Sync + 'static,
                <L::Service as Service<Request>>::Error: Into<BoxError>,
                <L::Service as Service<Request>>::Future: Send + 'static,
            {
                self.layers.0.push(Box::new(move |inner| {
                    Inner(BoxCloneSyncService::new(layer.layer(inner).map_err(Into::into)))
                }));
                self
            }
        }
    )*};
}

add_layer!(ClientBuilder ServerBuilder);

#[derive(Default)]
pub(super) struct LayerList(Vec<Box<dyn FnOnce(Inner) -> Inner + Send>>);

pub(super) struct Layers(Option<Inner>);

impl LayerList {
    pub fn build(self) -> Layers {
        let call = tower::service_fn(async |Request { info, run }| {
            run(info).await.map_err(BoxError::from)
        });
        let has_layers = !self.0.is_empty();
        let call = Inner(BoxCloneSyncService::new(call));
        Layers(has_layers.then(|| self.0.into_iter().rfold(call, |inner, wrap| wrap(inner))))
    }
}

impl Layers {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Passes a call through the layers, to `run`.
    pub async fn around<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        info: CallInfo,
        run: impl FnOnce(CallInfo) -> F + Send + 'static,
    ) -> Result<T> {
        let Some(layers) = self.0.clone() else { return run(info).await };
        let stage = Arc::new(Mutex::new(Stage::InLayers));
        let run = Box::new({
            let stage = Arc::clone(&stage);
            move |info| -> BoxFuture<Result<Response>> { Box::pin(pass(stage, || run(info))) }
        });
        let outcome: BoxFuture<_> = Box::pin(async move {
            // Many calls can share a task. When they had used its budget up, tokio's channels would say that
            // they are not ready, which `load_shed` takes for overload.
            let mut layers = tokio::task::coop::unconstrained(layers.ready_oneshot()).await?;
            layers.call(Request { info, run }).await
        });
        let outcome = outcome.await.map_err(|error: BoxError| error.downcast::<Error>());
        let stage = std::mem::replace(&mut *lock(&stage), Stage::Over);
        let mut kind = Refusal::Other;
        let reason = match outcome {
            Ok(Response(value)) => match value.downcast() {
                Ok(value) => return Ok(*value),
                Err(_) => "a layer gave another call's response".into(),
            },
            Err(Ok(error)) if stage == Stage::NotRun => return Err(*error),
            // A layer may pass on the error of a call of its own, which says nothing of this one.
            Err(Ok(error)) if stage == Stage::MayHaveRun && !error.is_safe_to_retry() => {
                return Err(*error);
            }
            Err(Ok(error))
                if stage == Stage::InLayers && matches!(*error, Error::Refused { .. }) =>
            {
                return Err(*error);
            }
            Err(Ok(error)) => error.to_string(),
            Err(Err(error)) => {
                if error.is::<tower::load_shed::error::Overloaded>() {
                    kind = Refusal::Overloaded;
                }
                error.to_string()
            }
        };
        Err(if stage == Stage::InLayers {
            Error::Refused { kind, reason }
        } else {
            Error::Failed { reason }
        })
    }
}

/// How far a call has got.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    InLayers,
    /// It has passed the layers.
    MayHaveRun,
    /// It has passed them, and has then failed before its procedure ran.
    NotRun,
    /// The layers have given its outcome.
    Over,
}

/// Runs a call that has passed the layers. One that a layer has kept, after it has refused it, must not run.
async fn pass<T: Send + 'static, F: Future<Output = Result<T>>>(
    stage: Arc<Mutex<Stage>>,
    run: impl FnOnce() -> F,
) -> Result<Response> {
    if std::mem::replace(&mut *lock(&stage), Stage::MayHaveRun) == Stage::Over {
        return Err(Error::Cancelled);
    }
    let outcome = run().await;
    if outcome.as_ref().is_err_and(Error::is_safe_to_retry) {
        *lock(&stage) = Stage::NotRun;
    }
    outcome.map(|value| Response(Box::new(value)))
}

impl Deref for Request {
    type Target = CallInfo;

    fn deref(&self) -> &CallInfo {
        &self.info
    }
}

impl DerefMut for Request {
    fn deref_mut(&mut self) -> &mut CallInfo {
        &mut self.info
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(&self.info).finish()
    }
}

impl fmt::Debug for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Response").finish_non_exhaustive()
    }
}
