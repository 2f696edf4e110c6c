//! Accepting connections, such that those who have shown no key cannot crowd out those who have.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use axum::{
    Router,
    http::{HeaderValue, Request, StatusCode, header},
    response::{IntoResponse, Response},
    serve::Listener,
};
use hyper::{
    body::{Body, Incoming},
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::{OwnedSemaphorePermit, Semaphore},
};
use tokio_util::task::TaskTracker;

use super::http::Failure;
use crate::{CancellationToken, Error, ErrorKind, Result};

/// How long a request's head may take, and so how long a connection may lie idle. The clients drop
/// theirs sooner.
const HEAD_WITHIN: Duration = Duration::from_secs(75);
/// How long a connection is kept that has shown no key.
const KEY_WITHIN: Duration = Duration::from_secs(10);
const MAX_HEAD: usize = 32 << 10;
/// Past this many connections that have shown no key, the oldest is closed once it has had its
/// chance.
const MAX_STRANGERS: usize = 192;
const STRANGERS_CHANCE: Duration = Duration::from_millis(250);
/// A connection keeps the buffer that its largest request needed, so after one of this size it is
/// closed.
const LARGE_BODY: u64 = 64 << 10;

struct Stranger {
    since: Instant,
    close: CancellationToken,
}

/// By order of arrival.
#[derive(Clone, Default)]
struct Strangers(Arc<Mutex<BTreeMap<u64, Stranger>>>);

impl Strangers {
    fn all(&self) -> MutexGuard<'_, BTreeMap<u64, Stranger>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether there is room for one more.
    fn make_room(&self) -> bool {
        let mut all = self.all();
        if all.len() >= MAX_STRANGERS
            && let Some(oldest) = all
                .first_entry()
                .filter(|oldest| oldest.get().since.elapsed() >= STRANGERS_CHANCE)
        {
            oldest.remove().close.cancel();
        }
        all.len() < MAX_STRANGERS
    }
}

/// The other end of one connection. Each of its requests carries this.
#[derive(Clone)]
pub struct Peer {
    number: u64,
    strangers: Strangers,
    place: Arc<Mutex<Option<OwnedSemaphorePermit>>>,
}

impl Peer {
    /// Counts the connection among those of the key that it has shown.
    pub fn identify(&self, places: &Arc<Semaphore>) -> Result<()> {
        let mut place = self.place.lock().unwrap_or_else(PoisonError::into_inner);
        if place.is_none() {
            let full = |_| {
                Error::new(
                    ErrorKind::TooManyRequests,
                    "this key has too many connections",
                )
                .fix("close some")
            };
            *place = Some(places.clone().try_acquire_owned().map_err(full)?);
            self.strangers.all().remove(&self.number);
        }
        Ok(())
    }
}

/// Serves until `stop`, and then until the requests under way have ended.
pub async fn serve(mut listener: impl Listener, router: Router, stop: CancellationToken) {
    let strangers = Strangers::default();
    let connections = TaskTracker::new();
    for number in 0.. {
        let Some((stream, _)) = stop.run_until_cancelled(listener.accept()).await else {
            break;
        };
        while !strangers.make_room() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        let close = CancellationToken::new();
        strangers.all().insert(
            number,
            Stranger {
                since: Instant::now(),
                close: close.clone(),
            },
        );
        let peer = Peer {
            number,
            strangers: strangers.clone(),
            place: Arc::default(),
        };
        let serving = serve_one(stream, router.clone(), peer.clone(), stop.clone());
        connections.spawn(async move {
            close.run_until_cancelled(serving).await;
            peer.strangers.all().remove(&number);
        });
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

async fn serve_one(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    router: Router,
    peer: Peer,
    stop: CancellationToken,
) {
    let router = TowerToHyperService::new(router);
    let number = peer.number;
    let strangers = peer.strangers.clone();
    let stays_a_stranger = async {
        tokio::time::sleep(KEY_WITHIN).await;
        if !strangers.all().contains_key(&number) {
            std::future::pending::<()>().await;
        }
    };
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(peer.clone());
        let is_large = request
            .body()
            .size_hint()
            .exact()
            .is_none_or(|length| length > LARGE_BODY);
        let answer = (head_size(&request) <= MAX_HEAD).then(|| router.call(request));
        async move {
            let Some(answer) = answer else {
                let error = Error::new(ErrorKind::TooLarge, "the request's head is over 32 KiB");
                return Ok(closing(
                    Failure(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, error).into_response(),
                ));
            };
            answer.await.map(|response| {
                if is_large {
                    closing(response)
                } else {
                    response
                }
            })
        }
    });
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_WITHIN);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    let grace = tokio::select! {
        _ = connection.as_mut() => return,
        () = stop.cancelled() => super::DRAIN,
        // Enough to answer a health check that has just come.
        () = stays_a_stranger => STRANGERS_CHANCE,
    };
    connection.as_mut().graceful_shutdown();
    let _ = tokio::time::timeout(grace, connection).await;
}

fn head_size(request: &Request<Incoming>) -> usize {
    let headers = request
        .headers()
        .iter()
        .map(|(name, value)| name.as_str().len() + value.len());
    headers.sum::<usize>()
        + request
            .uri()
            .path_and_query()
            .map_or(0, |target| target.as_str().len())
}

fn closing(mut response: Response) -> Response {
    response
        .headers_mut()
        .insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}
