//! The proxy of a filtered network, in a container of its own.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf};

use napbox_protocol::{
    control::{self, LIFELINE, PROXY, SOCKET, WATCHDOG_ID},
    settings::Ids,
};
use napbox_proxy::{
    config::{AUTHORITY, CONFIG, Config, PRIVATE, SHARED},
    rules::Rules,
};

use super::{
    EngineBackend,
    api::{Bind, Blueprint, NetworkMode, Startup},
    container::{Container, Role},
    host_network,
    kit::CA_BUNDLE,
    state::{make_folder, write_public},
};
use crate::{
    error::{Doing, Error, Result},
    ids::random_id,
    spec::{Network, Size, Spec},
};

static PROGRAM: &[u8] = include_bytes!(concat!(env!("NAPBOX_GUEST"), "/napbox-proxy"));

impl Container {
    /// What the proxy shares with the watchdog.
    fn proxy_shared(&self) -> PathBuf {
        self.outer_control().join(PROXY)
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

impl EngineBackend {
    /// Returns the proxy's container, which lives until the watchdog that connects to it exits.
    pub(super) async fn start_proxy(&self, container: &Container) -> Result<String> {
        let shared = container.proxy_shared();
        let private = container.proxy_private();
        for stale in [
            shared.join(LIFELINE),
            shared.join(SOCKET),
            private.join(AUTHORITY),
        ] {
            let _ = fs::remove_file(stale);
        }
        make_folder(&private, 0o2770)?;
        self.place_program(&private, "proxy", PROGRAM)?;
        let config = serde_json::to_vec(&container.proxy_config()?)
            .map_err(|error| Error::invalid(error.to_string()))?;
        let blueprint = self.proxy_blueprint(container).await?;
        let id = self.engine.create(blueprint).await?;
        let start = async {
            control::replace(&private.join(CONFIG), &config).doing("write to", &private)?;
            self.engine
                .start_until(&id, Startup::RemovesItself, || {
                    shared.join(LIFELINE).exists()
                })
                .await?;
            if let Ok(authority) =
                control::open(&private.join(AUTHORITY)).and_then(std::io::read_to_string)
            {
                let bundle = container.ca_bundle().unwrap_or_default() + &authority;
                write_public(&container.kit().join(CA_BUNDLE), bundle, 0o644)?;
            }
            Ok(())
        };
        if let Err(error) = start.await {
            let _ = fs::remove_file(private.join(CONFIG));
            self.notices.note_leftover(self.engine.remove(&id).await);
            return Err(error);
        }
        Ok(id)
    }

    /// The proxy shares the host's network, which takes no address and no set-up; it listens on no
    /// port there.
    async fn proxy_blueprint(&self, container: &Container) -> Result<Blueprint> {
        // It joins the group of its folders, which a rootless engine shows as root's.
        let shared = container.proxy_shared();
        let on_host = shared.symlink_metadata().doing("use", &shared)?;
        if !on_host.is_dir() {
            return Err(
                Error::invalid(format!("{} is not a folder", shared.display())).fix("remove it"),
            );
        }
        let group = if self.engine.profile().await?.rootless {
            0
        } else {
            on_host.gid()
        };
        let mut binds = vec![
            Bind::writable(container.proxy_private(), PRIVATE),
            Bind::writable(shared, SHARED),
        ];
        if let Some(server) = self.settings.dns {
            let file = container.kit().join("etc/resolv.conf");
            write_public(&file, format!("nameserver {server}\n"), 0o644)?;
            binds.push(Bind::read_only(file, "/etc/resolv.conf"));
        }
        Ok(Blueprint {
            name: self.container_name(&container.name, &format!("proxy-{}", &random_id()[..6])),
            image: self.empty_image().await?,
            entrypoint: vec![format!("{PRIVATE}/proxy")],
            user: Some(Ids {
                uid: WATCHDOG_ID,
                gid: group,
            }),
            labels: self.labels(&container.name, Role::Proxy),
            limits: self
                .limits(&Spec {
                    memory: Size::mib(256),
                    pids: 2048,
                    ..container.spec.clone()
                })
                .await?,
            network: NetworkMode::Host,
            read_only: true,
            binds,
            auto_remove: true,
            ..Blueprint::default()
        })
    }

    pub(super) async fn lacks_proxy(&self, container: &Container) -> Result<bool> {
        Ok(container.spec.network == Network::Filtered
            && self.outer_link(container).has_lost_proxy().await?)
    }
}
