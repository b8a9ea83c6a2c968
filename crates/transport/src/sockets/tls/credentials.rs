//! Mutual TLS, keyed from the job's secret.
//!
//! Every rank derives the same Ed25519 key from the secret, and accepts only a peer that signs the
//! handshake with it. The key travels raw (RFC 7250), so no certificate, name or clock is involved.

use std::{fmt, num::NonZeroU32, sync::Arc};

use aws_lc_rs::{hmac, pbkdf2, signature::Ed25519KeyPair};
use parking_lot::Mutex;
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme,
    client::{
        AlwaysResolvesClientRawPublicKeys, Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, WebPkiSupportedAlgorithms, aws_lc_rs::sign},
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime},
    server::{
        AlwaysResolvesServerRawPublicKeys,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
    version::TLS13,
};
use serde::{Deserialize, Serialize};

/// rustls needs a name to dial. Nothing checks it.
pub(crate) const SERVER_NAME: &str = "allfold";

/// A secret of this many bytes is taken to be random, and a shorter one to be typed by a person.
const RANDOM_SECRET_BYTES: usize = 32;

/// What one guess at a typed secret costs: about a tenth of a second on a core.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(600_000).unwrap();

const SALT: &[u8] = b"allfold identity";

/// Tells one endpoint from any other that may answer at the same address: another rank of the job,
/// or a later owner of the port. It is the handshake's protocol name, so whoever dials the wrong one
/// is refused before keys are compared. It is no secret.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ProtocolId(pub u64);

impl ProtocolId {
    /// What `allfold status` dials. Every endpoint answers to it, beside its own id.
    pub const STATUS: Self = Self(2);

    pub fn name(self) -> Vec<u8> {
        format!("allfold/{:x}", self.0).into_bytes()
    }
}

/// As in the name of a Unix socket.
impl fmt::Display for ProtocolId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// Proof of holding the job's secret, and the check of a peer's proof.
#[derive(Clone)]
pub(crate) struct Credentials {
    provider: Arc<CryptoProvider>,
    key: Arc<CertifiedKey>,
    verifier: Arc<SameKey>,
}

impl Credentials {
    pub fn new(secret: &str) -> Result<Self, Error> {
        Self::using(super::provider::provider(), secret)
    }

    pub(super) fn using(provider: Arc<CryptoProvider>, secret: &str) -> Result<Self, Error> {
        let pair = Ed25519KeyPair::from_seed_unchecked(&seed(secret)).map_err(general)?;
        let encoded = pair.to_pkcs8v1().map_err(general)?;
        let signer = sign::any_eddsa_type(&PrivatePkcs8KeyDer::from(encoded.as_ref()))?;
        let public_key = signer.public_key().ok_or_else(|| general("no public key"))?.into_owned();
        Ok(Self {
            key: Arc::new(CertifiedKey::new(vec![public_key.to_vec().into()], signer)),
            verifier: Arc::new(SameKey {
                public_key,
                algorithms: provider.signature_verification_algorithms,
            }),
            provider,
        })
    }

    /// For accepting connections as `id`.
    pub fn server(&self, id: ProtocolId) -> Result<Arc<rustls::ServerConfig>, Error> {
        let mut tls = rustls::ServerConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(self.verifier.clone())
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(self.key.clone())));
        tls.alpn_protocols = vec![id.name(), ProtocolId::STATUS.name()];
        tls.send_tls13_tickets = 0;
        Ok(Arc::new(tls))
    }

    /// For dialing `id`.
    pub fn client(&self, id: ProtocolId) -> Result<Arc<rustls::ClientConfig>, Error> {
        let mut tls = rustls::ClientConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(self.verifier.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(self.key.clone())));
        tls.alpn_protocols = vec![id.name()];
        tls.resumption = Resumption::disabled();
        Ok(Arc::new(tls))
    }
}

/// The seed of the key. Whoever dials a rank sees the public half, and can test guesses against it.
fn seed(secret: &str) -> [u8; 32] {
    static LAST_TYPED: Mutex<Option<(String, [u8; 32])>> = Mutex::new(None);

    let mut seed = [0; 32];
    if secret.is_empty() || secret.len() >= RANDOM_SECRET_BYTES {
        // This is HKDF's extraction step.
        seed.copy_from_slice(
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, SALT), secret.as_bytes()).as_ref(),
        );
    } else if let Some((_, known)) = LAST_TYPED.lock().as_ref().filter(|(last, _)| last == secret) {
        seed = *known;
    } else {
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ITERATIONS, SALT, secret.as_bytes(), &mut seed);
        *LAST_TYPED.lock() = Some((secret.to_owned(), seed));
    }
    seed
}

pub(super) fn general(error: impl ToString) -> Error {
    Error::General(error.to_string())
}

/// Accepts only a peer that holds our own key.
#[derive(Debug)]
struct SameKey {
    public_key: SubjectPublicKeyInfoDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl SameKey {
    fn check_key(&self, presented: &[u8]) -> Result<(), Error> {
        // rustls reports this error with the alert `access_denied`.
        let wrong = CertificateError::ApplicationVerificationFailure;
        if presented == self.public_key.as_ref() { Ok(()) } else { Err(wrong.into()) }
    }
}

/// The methods that rustls's two verifier traits have in common.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(general("only TLS 1.3 is offered"))
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let Self { public_key, algorithms } = self;
            rustls::crypto::verify_tls13_signature_with_raw_key(message, public_key, signature, algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for SameKey {
    verify_signatures!();

    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check_key(presented).map(|()| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for SameKey {
    verify_signatures!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check_key(presented).map(|()| ClientCertVerified::assertion())
    }
}

#[cfg(test)]
mod tests {
    use rustls::quic::{ClientConnection, Connection, ServerConnection, Version};

    use super::*;

    /// Runs a handshake in memory, and tells whether the server accepted the client.
    #[allow(deprecated, reason = "its successor wants each flight's packet space, which QUIC tracks")]
    fn server_accepts(server: &Credentials, client: &Credentials) -> bool {
        let (server, client) = (server.server(ProtocolId(0)).unwrap(), client.client(ProtocolId(0)).unwrap());
        let name = "allfold".try_into().unwrap();
        let mut ends: [Connection; 2] = [
            ClientConnection::new(client, Version::V1, name, Vec::new()).unwrap().into(),
            ServerConnection::new(server, Version::V1, Vec::new()).unwrap().into(),
        ];
        for turn in 0..8 {
            let mut flight = Vec::new();
            ends[turn % 2].write_hs(&mut flight);
            if ends[1 - turn % 2].read_hs(&flight).is_err() {
                assert_eq!(turn % 2, 0, "the client was meant to trust the server");
                return false;
            }
        }
        !ends[1].is_handshaking()
    }

    #[test]
    fn a_typed_secret_gets_the_slow_derivation_and_a_long_one_the_fast() {
        // From Python's `hashlib.pbkdf2_hmac` and `hmac`.
        assert_eq!(seed("sixteen letters!")[..4], [99, 139, 20, 166]);
        assert_eq!(seed("sixteen letters!")[..4], [99, 139, 20, 166]);
        assert_eq!(seed(&"0123456789abcdef".repeat(2))[..4], [173, 158, 213, 212]);
    }

    /// An honest client with the wrong secret hangs up first, which hides the server's own check.
    #[test]
    fn a_server_checks_the_client_too() {
        let (ours, theirs) = (Credentials::new("ours").unwrap(), Credentials::new("theirs").unwrap());
        assert!(server_accepts(&ours, &ours));

        let own_key = Credentials { key: theirs.key.clone(), ..ours.clone() };
        assert!(!server_accepts(&ours, &own_key));

        let key = Arc::new(CertifiedKey::new(ours.key.cert.clone(), theirs.key.key.clone()));
        assert!(!server_accepts(&ours, &Credentials { key, ..ours.clone() }));
    }
}
