//! The algorithms that rustls is given: aws-lc's, but for those in which ring is faster.
//!
//! rustls's own `ring` feature stays off. Beside `aws_lc_rs`, it makes every program panic that
//! relies on a default provider.

use std::sync::{Arc, LazyLock};

use ring::{
    aead::{AES_128_GCM, Aad, LessSafeKey, MAX_TAG_LEN, UnboundKey},
    agreement::{self, EphemeralPrivateKey, PublicKey, UnparsedPublicKey},
    rand::SystemRandom,
};
use rustls::{
    ConnectionTrafficSecrets, ContentType, Error, NamedGroup, PeerMisbehaved, ProtocolVersion,
    Tls13CipherSuite,
    crypto::{
        ActiveKeyExchange, CipherSuiteCommon, CryptoProvider, GetRandomFailed, SecureRandom, SharedSecret,
        SupportedKxGroup, aws_lc_rs,
        cipher::{
            AeadKey, InboundOpaqueMessage, InboundPlainMessage, Iv, MessageDecrypter, MessageEncrypter,
            Nonce, OutboundOpaqueMessage, OutboundPlainMessage, PrefixedPayload, Tls13AeadAlgorithm,
            UnsupportedOperationError, make_tls13_aad,
        },
    },
    quic::{self, HeaderProtectionKey, PacketKey, Tag},
};

/// One cipher suite and one key exchange, since both ends are ours.
pub(super) fn provider() -> Arc<CryptoProvider> {
    with_suite(if aws_lc_is_faster() { aws_lc_suite() } else { &RING_SUITE })
}

fn with_suite(suite: &'static Tls13CipherSuite) -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        cipher_suites: vec![suite.into()],
        // aws-lc spends milliseconds on entropy in each new process and thread that asks it for any.
        kx_groups: vec![&Ring],
        secure_random: &Ring,
        ..aws_lc_rs::default_provider()
    })
}

/// ring has vector AES for AVX2, and aws-lc for AVX-512 and for Arm.
fn aws_lc_is_faster() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("vaes");
    #[cfg(not(target_arch = "x86_64"))]
    true
}

fn aws_lc_suite() -> &'static Tls13CipherSuite {
    aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256.tls13().expect("a suite of TLS 1.3")
}

static RING_SUITE: LazyLock<Tls13CipherSuite> = LazyLock::new(|| {
    let Tls13CipherSuite { common, hkdf_provider, .. } = aws_lc_suite();
    Tls13CipherSuite {
        common: CipherSuiteCommon { ..*common },
        hkdf_provider: *hkdf_provider,
        aead_alg: &Ring,
        quic: Some(&Ring),
    }
});

#[derive(Debug)]
struct Ring;

impl Tls13AeadAlgorithm for Ring {
    fn encrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageEncrypter> {
        Key::new(&key, iv)
    }

    fn decrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageDecrypter> {
        Key::new(&key, iv)
    }

    fn key_len(&self) -> usize {
        AES_128_GCM.key_len()
    }

    fn extract_keys(&self, _: AeadKey, _: Iv) -> Result<ConnectionTrafficSecrets, UnsupportedOperationError> {
        Err(UnsupportedOperationError)
    }
}

impl quic::Algorithm for Ring {
    fn packet_key(&self, key: AeadKey, iv: Iv) -> Box<dyn PacketKey> {
        Key::new(&key, iv)
    }

    fn header_protection_key(&self, key: AeadKey) -> Box<dyn HeaderProtectionKey> {
        aws_lc_suite().quic.expect("the suite serves QUIC").header_protection_key(key)
    }

    fn aead_key_len(&self) -> usize {
        AES_128_GCM.key_len()
    }
}

/// AES-128-GCM in one direction.
struct Key(LessSafeKey, Iv);

impl Key {
    fn new(key: &AeadKey, iv: Iv) -> Box<Self> {
        let key = UnboundKey::new(&AES_128_GCM, key.as_ref()).expect("rustls asked for the length");
        Box::new(Self(LessSafeKey::new(key), iv))
    }

    /// rustls and quinn give each record or packet of a key another `number`.
    fn nonce(&self, number: u64) -> ring::aead::Nonce {
        ring::aead::Nonce::assume_unique_for_key(Nonce::new(&self.1, number).0)
    }
}

impl PacketKey for Key {
    fn encrypt_in_place(&self, number: u64, header: &[u8], payload: &mut [u8]) -> Result<Tag, Error> {
        let tag = self.0.seal_in_place_separate_tag(self.nonce(number), Aad::from(header), payload);
        tag.map(|tag| tag.as_ref().into()).map_err(|_| Error::EncryptError)
    }

    fn decrypt_in_place<'a>(
        &self,
        number: u64,
        header: &[u8],
        payload: &'a mut [u8],
    ) -> Result<&'a [u8], Error> {
        let plain = self.0.open_in_place(self.nonce(number), Aad::from(header), payload);
        plain.map(|plain| &*plain).map_err(|_| Error::DecryptError)
    }

    fn tag_len(&self) -> usize {
        MAX_TAG_LEN
    }

    /// This and the next are from section 6.6 of RFC 9001.
    fn confidentiality_limit(&self) -> u64 {
        1 << 23
    }

    fn integrity_limit(&self) -> u64 {
        1 << 52
    }
}

impl MessageEncrypter for Key {
    fn encrypt(
        &mut self,
        plain: OutboundPlainMessage<'_>,
        number: u64,
    ) -> Result<OutboundOpaqueMessage, Error> {
        let len = self.encrypted_payload_len(plain.payload.len());
        let mut record = PrefixedPayload::with_capacity(len);
        record.extend_from_chunks(&plain.payload);
        record.extend_from_slice(&[plain.typ.into()]);
        let tag = self.encrypt_in_place(number, &make_tls13_aad(len), record.as_mut())?;
        record.extend_from_slice(tag.as_ref());
        Ok(OutboundOpaqueMessage::new(ContentType::ApplicationData, ProtocolVersion::TLSv1_2, record))
    }

    /// The content's type takes one byte.
    fn encrypted_payload_len(&self, len: usize) -> usize {
        len + 1 + MAX_TAG_LEN
    }
}

impl MessageDecrypter for Key {
    fn decrypt<'a>(
        &mut self,
        mut record: InboundOpaqueMessage<'a>,
        number: u64,
    ) -> Result<InboundPlainMessage<'a>, Error> {
        let header = make_tls13_aad(record.payload.len());
        let len = self.decrypt_in_place(number, &header, &mut record.payload)?.len();
        record.payload.truncate(len);
        record.into_tls13_unpadded_message()
    }
}

impl SecureRandom for Ring {
    fn fill(&self, bytes: &mut [u8]) -> Result<(), GetRandomFailed> {
        getrandom::fill(bytes).map_err(|_| GetRandomFailed)
    }
}

impl SupportedKxGroup for Ring {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let private = EphemeralPrivateKey::generate(&agreement::X25519, &SystemRandom::new());
        let private = private.map_err(|_| GetRandomFailed)?;
        let public = private.compute_public_key().map_err(|_| GetRandomFailed)?;
        Ok(Box::new(KeyExchange(private, public)))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::X25519
    }
}

struct KeyExchange(EphemeralPrivateKey, PublicKey);

impl ActiveKeyExchange for KeyExchange {
    fn complete(self: Box<Self>, theirs: &[u8]) -> Result<SharedSecret, Error> {
        let theirs = UnparsedPublicKey::new(&agreement::X25519, theirs);
        agreement::agree_ephemeral(self.0, &theirs, |secret| secret.into())
            .map_err(|_| PeerMisbehaved::InvalidKeyShare.into())
    }

    fn pub_key(&self) -> &[u8] {
        self.1.as_ref()
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::X25519
    }
}

/// Ours with ring's AES-GCM, and one with nothing of ours.
#[cfg(test)]
pub(super) fn ring_and_reference() -> [Arc<CryptoProvider>; 2] {
    [with_suite(&RING_SUITE), Arc::new(aws_lc_rs::default_provider())]
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use rustls::{Side, quic::Version};

    use super::*;

    /// The keys of a connection's first packets, which depend only on its id.
    fn keys(suite: &'static Tls13CipherSuite, side: Side) -> quic::Keys {
        suite.quic_suite().unwrap().keys(b"an id", side, Version::V1)
    }

    #[test]
    fn packets_are_those_of_aws_lc_and_a_changed_one_is_refused() {
        let (ours, theirs) = (keys(&RING_SUITE, Side::Client), keys(aws_lc_suite(), Side::Server));
        for (from, to) in [(&ours, &theirs), (&theirs, &ours)] {
            let mut packet = vec![7; 1400];
            let tag = from.local.packet.encrypt_in_place(9, b"header", &mut packet).unwrap();
            packet.extend(tag.as_ref());
            let open = |number, header: &[u8]| {
                to.remote.packet.decrypt_in_place(number, header, &mut packet.clone()).map(<[u8]>::to_vec)
            };
            assert_eq!(open(9, b"header"), Ok(vec![7; 1400]));
            assert!(open(8, b"header").is_err() && open(9, b"Header").is_err());
        }
    }

    #[test]
    #[ignore = "a measurement"]
    fn the_speed_of_each_aes_gcm() {
        for len in [1400, 16 << 10].repeat(3) {
            for (name, suite) in [("ring", &*RING_SUITE), ("aws-lc", aws_lc_suite())] {
                let (key, mut bytes, started) =
                    (keys(suite, Side::Client).local.packet, vec![0; len], Instant::now());
                assert!(
                    (0..50_000).all(|number| key.encrypt_in_place(number, b"header", &mut bytes).is_ok())
                );
                println!(
                    "{name}, {len} B: {:.1} GB/s",
                    50_000.0 * len as f64 / started.elapsed().as_nanos() as f64
                );
            }
        }
    }
}
