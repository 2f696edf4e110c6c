//! Taking a controller's settings. The first ones also finish the start.

use std::{
    io,
    net::{Ipv4Addr, TcpListener},
    os::unix::net::UnixStream,
    path::Path,
};

use napbox_protocol::{
    control::{CONTROL, LIFELINE, PROXY, PROXY_PORT},
    messages::{Reply, StopReason},
    settings::Settings,
};

use super::{DiskWatch, Lease, Supervisor, startup::execute};
use crate::{
    OWN_FAILURE, cgroup, channel::has_hung_up, context, identity, keeper::Order, log, seccomp, sys,
};

const BACKLOG: i32 = 4096;

/// The way out of a filtered network.
pub struct Proxy {
    /// The port that leads to it.
    pub listener: TcpListener,
    /// The proxy lives for as long as this connection does.
    lifeline: UnixStream,
}

impl Proxy {
    fn open() -> io::Result<Self> {
        let lifeline = connect_lifeline().map_err(context("reach the proxy"))?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, PROXY_PORT))?;
        listener.set_nonblocking(true)?;
        rustix::net::listen(&listener, BACKLOG)?;
        Ok(Self { listener, lifeline })
    }

    pub fn is_lost(&self) -> bool {
        has_hung_up(&self.lifeline)
    }
}

fn connect_lifeline() -> io::Result<UnixStream> {
    let lifeline = UnixStream::connect(Path::new(CONTROL).join(PROXY).join(LIFELINE))?;
    lifeline.set_nonblocking(true)?;
    Ok(lifeline)
}

impl Supervisor {
    pub(super) fn configure(&mut self, settings: Settings) -> Reply {
        if settings.generation != self.settings.generation {
            return Reply::Failed("the control folder belongs to another container".into());
        }
        self.deadlines.apply(&settings);
        let old = std::mem::replace(&mut self.settings, settings);
        if self.is_configured {
            self.dismiss_changed_residents(&old.residents);
            self.adopt_new_proxy();
            if let Some(limit) = &self.settings.disk {
                self.order_all(&Order::DiskLimit(limit.bytes));
            }
        } else if let Err(error) = self.finish_start() {
            log(&error.to_string());
            self.begin_stop(StopReason::Requested);
            self.exit_code = OWN_FAILURE;
            return Reply::Failed(error.to_string());
        }
        self.is_configured = true;
        self.mark_active();
        Reply::Configured(cgroup::limits())
    }

    fn finish_start(&mut self) -> io::Result<()> {
        let settings = &self.settings;
        identity::settle_in(settings)?;
        let allocations = if settings.user.capable {
            None
        } else {
            seccomp::install(settings).map_err(context("install the seccomp filter"))?
        };
        if settings.filter.is_some() {
            self.proxy = Some(Proxy::open()?);
        }
        self.lease = Lease::new(settings);
        self.disk = DiskWatch::new(settings, allocations);
        if let [program, arguments @ ..] = &settings.main[..] {
            self.main = sys::fork()?;
            if self.main.is_none() {
                identity::become_workload(settings.user).unwrap_or_else(|_| sys::exit(OWN_FAILURE));
                execute(program, arguments);
            }
        }
        Ok(())
    }

    /// The controller replaces a proxy that has died, and then sends the settings again.
    fn adopt_new_proxy(&mut self) {
        if let Some(proxy) = &mut self.proxy
            && proxy.is_lost()
            && let Ok(lifeline) = connect_lifeline()
        {
            proxy.lifeline = lifeline;
        }
    }
}
