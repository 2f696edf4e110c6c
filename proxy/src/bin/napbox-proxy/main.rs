//! The HTTP and HTTPS proxy of a filtered network. It runs in a container of its own, outside the
//! sandbox, and exits when the sandbox's watchdog does.
//!
//! Every request passes the [`gate`]. A plain one is then sent on by [`forward`], and a CONNECT
//! becomes a [`tunnel`]. Only a tunnel to a host that has a credential is opened, with [`tls`].

#![forbid(unsafe_code)]

mod forward;
mod gate;
mod refusal;
mod tls;
mod tunnel;

use std::{fs, io, path::Path, sync::Arc, time::Duration};

use hyper::{Method, Request, body::Incoming};
use napbox_proxy::config::{AUTHORITY, CONFIG, Config, PRIVATE, SHARED};
use rustix::{fs::Mode, net::sockopt, process::umask};
use tokio::{
    io::AsyncReadExt,
    net::{UnixListener, UnixStream},
    time::{sleep, timeout},
};

use self::{forward::Forwarder, tls::Tls};

/// How long the sandbox gets to start.
const STARTUP: Duration = Duration::from_secs(90);
/// Enough for the watchdog's tunnel to take large reads.
const SOCKET_BUFFER: usize = 512 << 10;

struct Proxy {
    config: Config,
    /// There is none unless some HTTPS origin has a credential.
    tls: Option<Tls>,
}

impl Proxy {
    fn load() -> io::Result<Self> {
        let private = Path::new(PRIVATE);
        let config: Config = serde_json::from_slice(&fs::read(private.join(CONFIG))?)?;
        fs::remove_file(private.join(CONFIG))?;
        let opens_tls = config
            .credentials
            .iter()
            .any(|credential| credential.origin.tls);
        let tls = opens_tls.then(|| Tls::new(&config)).transpose()?;
        if let Some(tls) = &tls {
            fs::write(private.join(AUTHORITY), &tls.authority)?;
        }
        Ok(Self { config, tls })
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<()> {
    // The watchdog and the controller reach our files through the folders' group.
    umask(Mode::from_raw_mode(0o007));
    #[cfg(target_os = "linux")]
    rustix::thread::set_no_new_privs(true)?;
    let proxy = Arc::new(Proxy::load()?);
    let listener = UnixListener::bind(Path::new(SHARED).join("socket"))?;
    let lifeline = UnixListener::bind(Path::new(SHARED).join("lifeline"))?;
    tokio::spawn(accept(listener, proxy));

    let (mut watchdog, _) = timeout(STARTUP, lifeline.accept())
        .await
        .map_err(|_| io::Error::other("the sandbox never started"))??;
    let _ = watchdog.read_u8().await;
    // Returning would wait for name lookups that are under way.
    std::process::exit(0)
}

async fn accept(listener: UnixListener, proxy: Arc<Proxy>) {
    loop {
        match listener.accept().await {
            Ok((client, _)) => drop(tokio::spawn(serve(client, proxy.clone()))),
            // Out of descriptors, until some connection ends.
            Err(_) => sleep(Duration::from_millis(50)).await,
        }
    }
}

async fn serve(client: UnixStream, proxy: Arc<Proxy>) {
    let _ = sockopt::set_socket_send_buffer_size(&client, SOCKET_BUFFER);
    let forwarder = Arc::new(Forwarder::new(proxy.clone()));
    let answer = move |request: Request<Incoming>| {
        let proxy = proxy.clone();
        let forwarder = forwarder.clone();
        async move {
            if request.method() == Method::CONNECT {
                return tunnel::open(proxy, request).await;
            }
            forwarder.send(forward::origin_of(&request)?, request).await
        }
    };
    forward::serve(client, answer).await;
}
