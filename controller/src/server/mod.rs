//! `napbox serve`: the library over HTTP, as napbox's own API under `/v1` and as isol8's.

mod body;
mod caller;
mod checkpoints;
mod commands;
mod connections;
mod files;
mod http;
mod isol8;
mod keys;
mod metrics;
mod pause;
mod sandboxes;
mod streams;
mod tenants;

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use axum::{
    Json, Router, middleware,
    routing::get,
    serve::{Listener, ListenerExt},
};
use serde_json::json;
use tokio::{
    net::{TcpListener, UnixListener},
    signal::unix::{SignalKind, signal},
};
use utoipa::{
    OpenApi,
    openapi::security::{Http, HttpAuthScheme, SecurityScheme},
};
use utoipa_axum::router::OpenApiRouter;

use self::{
    metrics::Metrics,
    tenants::{Audience, Tenants},
};
use crate::{
    CancellationToken, Error, ErrorKind, Result, Settings, Size,
    error::Doing,
    service::wire::{Encoding, StreamEvent},
};

/// The most that a JSON body may hold. Files and archives stream, and have limits of their own.
const MAX_BODY: Size = Size::mib(64);
/// How long requests get to finish after SIGTERM.
const DRAIN: Duration = Duration::from_secs(30);

/// How to serve.
#[derive(clap::Args)]
#[group(skip)]
pub struct Serve {
    /// The port; 0 takes any free one
    #[arg(long, default_value_t = 3000)]
    port: u16,
    /// The address to listen on. The server speaks plain HTTP, so beyond loopback put TLS in front
    #[arg(long, default_value = "127.0.0.1", value_name = "ADDRESS")]
    bind: IpAddr,
    /// Listen on this unix socket instead
    #[arg(long, value_name = "PATH", conflicts_with_all = ["port", "bind"])]
    socket: Option<PathBuf>,
    /// A file of keys, one a line, each optionally after a name and a space
    #[arg(long, value_name = "FILE", env = "NAPBOX_KEY_FILE")]
    key_file: Option<PathBuf>,
    /// Serve the calling user: the CLI's own sandboxes, with no policy, until the parent process
    /// ends
    #[arg(long, requires = "socket")]
    private: bool,
}

struct Server {
    tenants: Tenants,
    metrics: Metrics,
}

type Api = OpenApiRouter<Arc<Server>>;

#[derive(OpenApi)]
#[openapi(
    info(title = "napbox", description = "Sandboxes that stop themselves."),
    security(("key" = [])),
    components(schemas(StreamEvent, Encoding, Error)),
)]
struct Document;

fn router(server: Arc<Server>) -> Router {
    let api = Api::with_openapi(Document::openapi())
        .merge(sandboxes::routes())
        .merge(commands::routes());
    let (v1, mut document) = api
        .merge(files::routes())
        .merge(checkpoints::routes())
        .split_for_parts();
    document
        .components
        .get_or_insert_default()
        .add_security_scheme(
            "key",
            SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)),
        );
    let document = http::with_error_responses(json!(document));
    let no_route = async || {
        http::Failure::from(
            Error::new(ErrorKind::NotFound, "there is no such route").fix("see /openapi.json"),
        )
    };
    v1.merge(isol8::routes())
        .route("/metrics", get(metrics::show))
        .route("/openapi.json", get(Json(document)))
        .fallback(no_route)
        .method_not_allowed_fallback(async || {
            http::Failure(
                axum::http::StatusCode::METHOD_NOT_ALLOWED,
                Error::invalid("this route has no such method").fix("see /openapi.json"),
            )
        })
        .layer(middleware::from_fn_with_state(
            server.clone(),
            caller::authenticate,
        ))
        .route(
            "/health",
            get(Json(
                json!({ "status": "ok", "version": env!("CARGO_PKG_VERSION") }),
            )),
        )
        .layer(middleware::from_fn_with_state(
            server.clone(),
            metrics::count,
        ))
        .with_state(server)
}

/// Serves until told to stop. `ready` gets the address once requests are accepted.
pub async fn serve(
    options: Serve,
    keys: Vec<String>,
    settings: Settings,
    ready: impl FnOnce(&str),
) -> Result<()> {
    let audience = if options.private {
        Audience::Operator
    } else {
        Audience::Clients
    };
    let tenants = Tenants::open(keys, options.key_file.as_deref(), &settings, audience)?;
    let server = Arc::new(Server {
        tenants,
        metrics: Metrics::default(),
    });
    let orphaned = if options.private {
        client_gone()
    } else {
        CancellationToken::new()
    };
    let stop = stop_signal(options.private, orphaned.child_token())?;
    tokio::spawn(isol8::expire_sessions(server.clone()));
    if let Some(path) = &options.socket {
        let listener = listen_at(path)?;
        ready(&format!("unix://{}", path.display()));
        // A private server's client has gone, so nobody is left to finish for.
        run(
            listener,
            server.clone(),
            stop,
            if options.private {
                Duration::ZERO
            } else {
                DRAIN
            },
        )
        .await;
        let _ = fs::remove_file(path);
        let _ = path
            .parent()
            .filter(|_| options.private)
            .map(fs::remove_dir);
        if orphaned.is_cancelled() {
            for tenant in server.tenants.all() {
                tenant.remove_temporaries().await;
            }
        }
    } else {
        let address = SocketAddr::new(options.bind, options.port);
        let cannot_listen = |error| {
            Error::io(format_args!("listen on {address}"), &error).fix("choose another --port")
        };
        let listener = TcpListener::bind(address).await.map_err(cannot_listen)?;
        ready(&format!(
            "http://{}",
            listener.local_addr().map_err(cannot_listen)?
        ));
        run(
            listener.tap_io(|stream| drop(stream.set_nodelay(true))),
            server,
            stop,
            DRAIN,
        )
        .await;
    }
    Ok(())
}

async fn run(
    listener: impl Listener,
    server: Arc<Server>,
    stop: CancellationToken,
    drain: Duration,
) {
    let serving = connections::serve(listener, router(server), stop.clone());
    tokio::select! {
        () = serving => {}
        () = async { stop.cancelled().await; tokio::time::sleep(drain).await } => {}
    }
}

fn listen_at(path: &Path) -> Result<UnixListener> {
    let is_stale = path.metadata().is_ok_and(|it| it.file_type().is_socket())
        && std::os::unix::net::UnixStream::connect(path).is_err();
    if is_stale {
        fs::remove_file(path).doing("replace", path)?;
    }
    let listener = UnixListener::bind(path).doing("listen on", path)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o660)).doing("protect", path)?;
    Ok(listener)
}

fn stop_signal(with_parent: bool, stop: CancellationToken) -> Result<CancellationToken> {
    // Ctrl-C reaches a private server with its client, which may want to clean up through it.
    for (kind, stops) in [
        (SignalKind::terminate(), true),
        (SignalKind::interrupt(), !with_parent),
    ] {
        let mut signals = signal(kind).map_err(|error| Error::io("trap signals", &error))?;
        let stop = stop.clone();
        tokio::spawn(async move {
            if signals.recv().await.is_some() && stops {
                stop.cancel();
            }
        });
    }
    Ok(stop)
}

/// A private server's client and its forks hold the other end of standard input, so it ends with
/// the last of them.
fn client_gone() -> CancellationToken {
    let gone = CancellationToken::new();
    let signal = gone.clone();
    std::thread::spawn(move || {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        signal.cancel();
    });
    gone
}
