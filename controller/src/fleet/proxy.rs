//! The proxy of a filtered network: starting it, and starting it again if it has died.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf};

use napbox_protocol::control::{self, LIFELINE, PROXY, SOCKET, WATCHDOG_ID};
use napbox_proxy::{
    config::{AUTHORITY, CONFIG, Config, PRIVATE, SHARED},
    rules::Rules,
};

use super::{
    Fleet, NAME_LABEL, ROLE_LABEL,
    cell::{Cell, Role},
    home::{SANDBOXES, make_folder, write_public},
    host_network,
    kit::CA_BUNDLE,
    random_id,
};
use crate::{
    engine::{Bind, Blueprint, NetworkMode},
    error::{Doing, Error, Result},
    spec::{Network, Size, Spec},
};

static PROGRAM: &[u8] = include_bytes!(concat!(env!("NAPBOX_GUEST"), "/napbox-proxy"));

impl Cell {
    /// What the proxy shares with the watchdog.
    fn proxy_shared(&self) -> PathBuf {
        self.container_control().join(PROXY)
    }

    /// What only the proxy's container has mounted.
    fn proxy_private(&self) -> PathBuf {
        self.folder.join("proxy")
    }

    fn proxy_config(&self) -> Result<Config> {
        let indexes = self.indexes.as_deref().cloned().unwrap_or_default();
        Ok(Config {
            rules: Rules {
                allow: self.spec.allow.iter().cloned().collect(),
                deny: self.spec.deny.iter().cloned().collect(),
                mirrors: indexes.mirrors,
            },
            upstream: host_network::upstream_proxy()?,
            trusted: if indexes.credentials.is_empty() {
                String::new()
            } else {
                self.ca_bundle().unwrap_or_default()
            },
            credentials: indexes.credentials,
            unverified: indexes.unverified,
        })
    }
}

impl Fleet {
    /// Returns the proxy's container, which lives until the watchdog that connects to it exits.
    pub(super) async fn start_proxy(&self, cell: &Cell) -> Result<String> {
        let shared = cell.proxy_shared();
        let private = cell.proxy_private();
        for stale in [shared.join(LIFELINE), shared.join(SOCKET), private.join(AUTHORITY)] {
            let _ = fs::remove_file(stale);
        }
        make_folder(&private, 0o2770)?;
        self.place_program(&private, "proxy", PROGRAM)?;
        let config =
            serde_json::to_vec(&cell.proxy_config()?).map_err(|error| Error::invalid(error.to_string()))?;
        let blueprint = self.proxy_blueprint(cell).await?;
        let id = self.engine().create(blueprint).await?;
        let start = async {
            control::replace(&private.join(CONFIG), &config).doing("write to", &private)?;
            self.start_until(&id, true, || shared.join(LIFELINE).exists()).await?;
            if let Ok(authority) = control::open(&private.join(AUTHORITY)).and_then(std::io::read_to_string) {
                let bundle = cell.ca_bundle().unwrap_or_default() + &authority;
                write_public(&cell.kit().join(CA_BUNDLE), bundle, 0o644)?;
            }
            Ok(())
        };
        if let Err(error) = start.await {
            let _ = fs::remove_file(private.join(CONFIG));
            self.note_leftover(self.engine().remove(&id).await);
            return Err(error);
        }
        Ok(id)
    }

    /// The proxy shares the host's network, which takes no address and no set-up; it listens on no port there.
    async fn proxy_blueprint(&self, cell: &Cell) -> Result<Blueprint> {
        // It joins the group of its folders, which a rootless engine shows as root's.
        let shared = cell.proxy_shared();
        let on_host = shared.symlink_metadata().doing("use", &shared)?;
        if !on_host.is_dir() {
            return Err(Error::invalid(format!("{} is not a folder", shared.display())).fix("remove it"));
        }
        let group = if self.engine().traits().await?.rootless { 0 } else { on_host.gid() };
        let mut binds =
            vec![Bind::ours(cell.proxy_private(), PRIVATE, true), Bind::ours(shared, SHARED, true)];
        if let Some(server) = self.settings().dns {
            let file = cell.kit().join("etc/resolv.conf");
            write_public(&file, format!("nameserver {server}\n"), 0o644)?;
            binds.push(Bind::ours(file, "/etc/resolv.conf", false));
        }
        Ok(Blueprint {
            name: self.container_name(&cell.name, &format!("proxy-{}", &random_id()[..6])),
            image: self.empty_image().await?,
            entrypoint: vec![format!("{PRIVATE}/proxy")],
            user: (WATCHDOG_ID, group),
            labels: self.labels(&cell.name, Role::Proxy),
            limits: self.limits(&Spec { memory: Size::mib(256), pids: 2048, ..cell.spec.clone() }).await?,
            network: NetworkMode::Host,
            read_only: true,
            binds,
            auto_remove: true,
            ..Blueprint::default()
        })
    }

    pub(super) async fn lacks_proxy(&self, cell: &Cell) -> Result<bool> {
        Ok(cell.spec.network == Network::Filtered && self.container_link(cell).has_lost_proxy().await?)
    }

    /// Gives a running sandbox a new proxy if its own has died. The caller holds the sandbox's lock.
    pub(super) async fn replace_dead_proxy(&self, cell: &Cell) -> Result<()> {
        if !self.lacks_proxy(cell).await? {
            return Ok(());
        }
        self.check_engine(cell).await?;
        let labels = [
            format!("{NAME_LABEL}={}", cell.name),
            format!("{ROLE_LABEL}={}", Role::Proxy),
            self.scope_filter(),
        ];
        for old in self.engine().list(labels.into()).await? {
            self.engine().remove(&old.id).await?;
        }
        self.start_proxy(cell).await?;
        self.configure(cell, Vec::new()).await?;
        self.notices.warn(format!("the proxy of {} had died, and was started again", cell.name));
        Ok(())
    }

    /// The same, for a caller that does not hold the lock.
    pub(super) async fn restore_proxy(&self, name: &str) -> Result<()> {
        let _lock = self.home().lock(SANDBOXES, name).await?;
        match self.cell(name, &self.existing_record(name).await?) {
            Some(cell) => self.replace_dead_proxy(&cell).await,
            None => Ok(()),
        }
    }
}
