//! Whether KVM works here. That `/dev/kvm` opens proves nothing, so a guest is booted.

use std::{fs, path::Path, time::Duration};

use super::{EngineBackend, container::Role, lease::Launch, microvm::KVM, state::write_public};
use crate::{
    backend::Provisions,
    error::Result,
    spec::{Image, Isolation, Recipe, Runtime, Source, Spec},
};

const BOOTS_WITHIN: Duration = Duration::from_secs(20);

impl EngineBackend {
    /// Why it does not work, if so. A guest is booted once for each boot of the host.
    pub(super) async fn kvm_obstacle(&self) -> Result<Option<String>> {
        if !Path::new(KVM).exists() {
            return Ok(Some(format!("there is no {KVM}")));
        }
        let flags = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        if !flags
            .split_whitespace()
            .any(|flag| flag == "vmx" || flag == "svm")
        {
            return Ok(Some(format!(
                "{KVM} is unusable: the CPU has neither vmx nor svm"
            )));
        }
        let proof = self.state.root().join("kvm-proof");
        let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        if fs::read(&proof).is_ok_and(|proven| proven == boot) {
            return Ok(None);
        }
        let has_toolkit = self
            .find_image(&Recipe::TOOLKIT.reference())
            .await?
            .is_some();
        let Some(bash) = self
            .find_image(Runtime::Bash.reference())
            .await?
            .filter(|_| has_toolkit)
        else {
            return Ok(Some(
                "its toolkit is not built, so no boot has proven KVM".into(),
            ));
        };
        if let Some(failure) = Box::pin(self.try_a_guest(bash)).await? {
            return Ok(Some(format!("{KVM} is unusable: {failure}")));
        }
        write_public(&proof, boot, 0o644)?;
        Ok(None)
    }

    async fn try_a_guest(&self, bash: Image) -> Result<Option<String>> {
        let spec = Spec {
            source: Source::Runtime(Runtime::Bash),
            isolation: Isolation::Microvm,
            emulated: false,
            read_only: true,
            ..self.settings.default_spec()
        };
        // Now, so that unpacking does not count as booting.
        self.rootfs(&bash.id).await?;
        let reservation = self.reserve(Role::SingleUse, "proof")?;
        let name = reservation.name.clone();
        let owner = self.owner_of(&spec).await?;
        let launch = Launch {
            reservation,
            spec,
            owner,
            provisions: Provisions::new(bash, Vec::new()),
            indexes: None,
        };
        let booted = tokio::time::timeout(BOOTS_WITHIN, self.launch(launch)).await;
        self.remove_spare(&name).await?;
        Ok(match booted {
            Ok(Ok(_)) => None,
            Ok(Err(error)) => Some(format!("a guest failed to boot: {}", error.message)),
            Err(_) => Some(format!(
                "a guest did not boot within {} seconds",
                BOOTS_WITHIN.as_secs()
            )),
        })
    }
}
