//! Mutual TLS for the control API.
//!
//! A credentials file is PEM: the holder's certificate and key, then the authorities that it trusts. An agent's also
//! has the fabric's key, or two while the key is being replaced. A certificate gives its holder's role as a DNS name.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::rustls::client::verify_server_name;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{self, CertificateError, ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

/// The label of the PEM block that holds the fabric's key.
pub const FABRIC_KEY_LABEL: &str = "OUTBOARD FABRIC KEY";

const MAX_FILE_BYTES: u64 = 1 << 20;
/// About the year 4000. A certificate that is valid until then is one that does not expire.
const END_OF_TIME: Duration = Duration::from_secs(2030 * 365 * 24 * 3600);
/// Replaces the PEM parsers' own error messages, which would quote the file and so its keys.
const BAD_PEM: &str = "it is not well-formed PEM (were its line breaks changed?)";

/// What the holder of a certificate may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// May serve ranks.
    Agent,
    /// May run collectives.
    Client,
    /// May run collectives, and may also see and drain all jobs.
    Admin,
}

impl Role {
    /// The DNS name that stands for it in a certificate.
    pub fn dns_name(self) -> String {
        format!("{self}.outboard.internal")
    }

    fn server_name(self) -> ServerName<'static> {
        self.dns_name().try_into().expect("it is a DNS name")
    }

    fn is_given_by(self, certificate: &CertificateDer<'_>) -> bool {
        certificate.try_into().and_then(|parsed| verify_server_name(&parsed, &self.server_name())).is_ok()
    }

    fn of(certificate: &CertificateDer<'_>) -> Option<Self> {
        [Self::Admin, Self::Agent, Self::Client].into_iter().find(|role| role.is_given_by(certificate))
    }
}

/// One role's credentials in one cluster.
#[derive(Clone)]
pub struct Credentials {
    role: Role,
    connector: TlsConnector,
    acceptor: TlsAcceptor,
    fabric_keys: Vec<Vec<u8>>,
    expiry: Option<SystemTime>,
}

impl Credentials {
    /// Reads the file that `OUTBOARD_CREDENTIALS` names, if it names one.
    pub fn from_env() -> io::Result<Option<Self>> {
        let file = std::env::var_os("OUTBOARD_CREDENTIALS").filter(|file| !file.is_empty());
        file.map(|file| Self::load(file.as_ref())).transpose()
    }

    /// Reads a file that `outboard credentials` wrote.
    pub fn load(file: &Path) -> io::Result<Self> {
        let read = || {
            let mut text = String::new();
            File::open(file)?.take(MAX_FILE_BYTES).read_to_string(&mut text)?;
            Self::parse(text.trim_start_matches('\u{feff}').as_bytes())
        };
        read().map_err(|cause| {
            let remedy = "use a file that `outboard credentials` wrote";
            io::Error::other(format!("cannot use the credentials in {}: {cause}; {remedy}", file.display()))
        })
    }

    fn parse(text: &[u8]) -> Result<Self, Box<dyn std::error::Error>> {
        let mut certificates = CertificateDer::pem_slice_iter(text);
        let own = certificates.next().ok_or("there is no certificate")?.map_err(|_| BAD_PEM)?;
        let role = Role::of(&own).ok_or("the first certificate names no role")?;
        let key = PrivateKeyDer::from_pem_slice(text).map_err(|_| "there is no private key")?;
        let mut authorities = RootCertStore::empty();
        for authority in certificates {
            authorities.add(authority.map_err(|_| BAD_PEM)?)?;
        }
        #[allow(deprecated)] // For lacking post-quantum key exchange. It builds with a C compiler alone.
        let provider = Arc::new(tokio_rustls::rustls::crypto::ring::default_provider());
        let authorities = Arc::new(authorities);
        let verifier =
            WebPkiClientVerifier::builder_with_provider(authorities.clone(), provider.clone()).build()?;
        let expiry = match verifier.verify_client_cert(&own, &[], UnixTime::since_unix_epoch(END_OF_TIME)) {
            Err(rustls::Error::InvalidCertificate(CertificateError::ExpiredContext {
                not_after, ..
            })) => Some(SystemTime::UNIX_EPOCH + Duration::from_secs(not_after.as_secs())),
            _ => None,
        };
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(vec![own.clone()], key.clone_key())?;
        let mut client = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(authorities)
            .with_client_auth_cert(vec![own], key)?;
        (server.alpn_protocols, client.alpn_protocols) = (vec![b"h2".into()], vec![b"h2".into()]);
        let blocks = pem::parse_many(text).map_err(|_| BAD_PEM)?;
        let keys = blocks.into_iter().filter(|block| block.tag() == FABRIC_KEY_LABEL);
        let (connector, acceptor) = (Arc::new(client).into(), Arc::new(server).into());
        Ok(Self {
            role,
            connector,
            acceptor,
            fabric_keys: keys.map(pem::Pem::into_contents).collect(),
            expiry,
        })
    }

    /// What their holder may do.
    pub fn role(&self) -> Role {
        self.role
    }

    /// When the holder's certificate expires, if it does.
    pub fn expiry(&self) -> Option<SystemTime> {
        self.expiry
    }

    /// The secrets that the cluster's agents share. An agent signs with the first, and accepts any of them.
    pub fn fabric_keys(&self) -> &[Vec<u8>] {
        &self.fabric_keys
    }

    /// Secures a connection to an agent of the same cluster.
    pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: S,
    ) -> io::Result<client::TlsStream<S>> {
        self.connector.connect(Role::Agent.server_name(), stream).await.map_err(|error| {
            let remedy = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(CertificateError::ExpiredContext { .. })) => {
                    "the agent's credentials have expired, so replace them, or correct this machine's clock"
                }
                _ => "the agent and OUTBOARD_CREDENTIALS need files of the same set",
            };
            io::Error::new(error.kind(), format!("TLS failed ({error}); {remedy}"))
        })
    }

    /// Secures a connection from a member of the same cluster, and returns the member's role with it.
    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: S,
    ) -> io::Result<(server::TlsStream<S>, Role)> {
        let stream = self.acceptor.accept(stream).await?;
        let role = stream.get_ref().1.peer_certificates().and_then(|chain| Role::of(chain.first()?));
        Ok((
            stream,
            role.ok_or(io::Error::new(ErrorKind::PermissionDenied, "its certificate names no role"))?,
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::{BAD_PEM, Credentials};

    #[test]
    fn a_file_without_its_line_breaks_is_not_quoted() {
        let text = "-----BEGIN CERTIFICATE----- AAAA -----END CERTIFICATE----- \
                    -----BEGIN PRIVATE KEY----- c2VjcmV0 -----END PRIVATE KEY-----\n";
        let message = Credentials::parse(text.as_bytes()).err().map(|error| error.to_string());
        assert_eq!(message.as_deref(), Some(BAD_PEM));
    }
}
