//! Whether a spec has the hardware isolation that a caller may require.

use super::{Isolation, Spec};
use crate::error::{Error, ErrorKind, Result};

impl Spec {
    /// Why it has none.
    pub(crate) fn isolation_shortfall(&self) -> Option<&'static str> {
        match self.isolation {
            Isolation::Container => Some("it shares the host's kernel"),
            Isolation::Gvisor => Some("its kernel is a process on the host's"),
            Isolation::Microvm => self.emulated.then_some("it is emulated in software"),
        }
    }

    pub(crate) fn check_hardware_isolated(&self) -> Result<()> {
        match self.isolation_shortfall() {
            Some(why) => Err(self.not_hardware_isolated(why)),
            None => Ok(()),
        }
    }

    pub(crate) fn not_hardware_isolated(&self, why: &str) -> Error {
        let message = format!(
            "hardware isolation is required, and the active level is {}: {why}",
            self.isolation
        );
        Error::new(ErrorKind::IsolationRequired, message).fix(
            "use a host with working KVM and `napbox setup --isolation microvm`, \
             or drop --require-isolation and NAPBOX_REQUIRE_ISOLATION",
        )
    }
}
