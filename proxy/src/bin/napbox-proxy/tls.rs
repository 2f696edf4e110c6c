//! Both ends of TLS for the hosts that have a credential.

use std::{io, sync::Arc};

use napbox_proxy::{
    config::Config,
    rules::{Endpoint, Host, HostRule, any_matches},
};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::gate::Stream;

pub struct Tls {
    /// The certificate, in PEM, of an authority whose key was dropped once it had signed ours.
    pub authority: String,
    acceptor: TlsAcceptor,
    verifying: TlsConnector,
    trusting: TlsConnector,
    unverified: Vec<HostRule>,
}

#[allow(
    deprecated,
    reason = "the post-quantum provider needs a C toolchain for the sandbox's platform"
)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Certificates name an IPv6 address without brackets.
fn bare_name(host: &Host) -> String {
    match host {
        Host::Name(name) => name.clone(),
        Host::Address(address) => address.to_string(),
    }
}

impl Tls {
    pub fn new(config: &Config) -> io::Result<Self> {
        let origins = config
            .credentials
            .iter()
            .map(|credential| &credential.origin)
            .filter(|origin| origin.tls);
        let names = origins
            .map(|origin| bare_name(&origin.endpoint.host))
            .collect();
        let identity = Identity::issue(names).map_err(io::Error::other)?;
        let server = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .and_then(|it| {
                it.with_no_client_auth()
                    .with_single_cert(vec![identity.certificate], identity.key)
            })
            .map_err(io::Error::other)?;

        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(
            CertificateDer::pem_slice_iter(config.trusted.as_bytes()).flatten(),
        );
        let verifying = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let mut trusting = verifying.clone();
        trusting
            .dangerous()
            .set_certificate_verifier(Arc::new(AnyCertificate));
        Ok(Self {
            authority: identity.authority,
            acceptor: Arc::new(server).into(),
            verifying: Arc::new(verifying).into(),
            trusting: Arc::new(trusting).into(),
            unverified: config.unverified.clone(),
        })
    }

    pub async fn accept<S: Stream>(&self, client: S) -> io::Result<impl Stream + use<S>> {
        self.acceptor.accept(client).await
    }

    pub async fn connect<S: Stream>(
        &self,
        target: &Endpoint,
        server: S,
    ) -> io::Result<impl Stream + use<S>> {
        let name = ServerName::try_from(bare_name(&target.host)).map_err(io::Error::other)?;
        let is_unverified = any_matches(&self.unverified, &target.host, target.port);
        let connector = if is_unverified {
            &self.trusting
        } else {
            &self.verifying
        };
        connector.connect(name, server).await
    }
}

/// What the sandbox sees in place of the real hosts.
struct Identity {
    authority: String,
    certificate: CertificateDer<'static>,
    key: PrivateKeyDer<'static>,
}

impl Identity {
    /// Python 3.13 verifies strictly, and wants the key usages and identifiers.
    fn issue(names: Vec<String>) -> Result<Self, rcgen::Error> {
        let mut authority = CertificateParams::default();
        authority
            .distinguished_name
            .push(DnType::CommonName, "napbox proxy authority");
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

        let mut leaf = CertificateParams::new(names)?;
        leaf.distinguished_name
            .push(DnType::CommonName, "napbox proxy");
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        leaf.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let certificate = leaf.signed_by(&key, &authority)?.der().clone();
        Ok(Self {
            authority: authority.pem(),
            certificate,
            key: PrivateKeyDer::Pkcs8(key.serialize_der().into()),
        })
    }
}

/// For pip's `trusted-host` and npm's `strict-ssl=false`.
#[derive(Debug)]
struct AnyCertificate;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _certificate: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _message: &[u8],
        _certificate: &CertificateDer<'_>,
        _signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _message: &[u8],
        _certificate: &CertificateDer<'_>,
        _signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider()
            .signature_verification_algorithms
            .supported_schemes()
    }
}
