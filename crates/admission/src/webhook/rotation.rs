//! The webhook's own certificates, and when each is made, served and dropped.
//!
//! A generation is a CA and the one certificate that it ever signs. The next is made after a third
//! of its life, and takes over after two thirds. The API server trusts all that have not expired,
//! so it knows a CA long before the first handshake that needs it, and long after the last.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::ByteString;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};

use super::tls;

/// For an API server whose clock is behind ours.
const BACKDATING: Duration = Duration::from_hours(1);

type Data = BTreeMap<String, ByteString>;

#[derive(Clone, Debug, PartialEq)]
struct Generation {
    issued: Timestamp,
    expires: Timestamp,
    ca: Vec<u8>,
    /// The certificate and its key.
    pair: [Vec<u8>; 2],
}

/// Oldest first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Generations(Vec<Generation>);

impl Generations {
    /// Skips incomplete and invalid generations.
    pub fn read(data: &Data) -> Self {
        let generation = |key: &String| {
            let second = key.strip_suffix(".ca")?;
            let part = |suffix| Some(data.get(&format!("{second}.{suffix}"))?.0.clone());
            let pair = [part("crt")?, part("key")?];
            let expires = tls::ServingCertificate::new(&pair).ok()?.expires;
            let issued = Timestamp::from_second(second.parse().ok()?).ok()?;
            Some(Generation { issued, expires, ca: part("ca")?, pair })
        };
        Self(data.keys().filter_map(generation).collect())
    }

    pub fn data(&self) -> Data {
        let parts = self.0.iter().cloned().flat_map(|generation| {
            let Generation { issued, ca, pair: [certificate, key], .. } = generation;
            [("ca", ca), ("crt", certificate), ("key", key)]
                .map(|(suffix, pem)| (format!("{}.{suffix}", issued.as_second()), ByteString(pem)))
        });
        parts.collect()
    }

    pub fn advance(&mut self, host: &str, lifetime: SignedDuration, now: Timestamp) -> Result<()> {
        self.0.retain(|generation| now < generation.expires);
        if self.0.last().is_none_or(|newest| now >= newest.after_thirds(1)) {
            self.0.push(Generation::issue(host, lifetime, now)?);
        }
        Ok(())
    }

    /// The CAs that the API server must trust.
    pub fn ca_bundle(&self) -> Vec<u8> {
        self.0.iter().flat_map(|generation| generation.ca.clone()).collect()
    }

    pub fn serving(&self, now: Timestamp) -> Option<&[Vec<u8>; 2]> {
        let fresh = self.0.iter().find(|generation| now < generation.after_thirds(2));
        fresh.map(|generation| &generation.pair)
    }
}

impl Generation {
    fn after_thirds(&self, thirds: i32) -> Timestamp {
        self.issued + self.expires.duration_since(self.issued) * thirds / 3
    }

    fn issue(host: &str, lifetime: SignedDuration, now: Timestamp) -> Result<Self> {
        let issued = Timestamp::from_second(now.as_second())?;
        let expires = Timestamp::from_second(issued.as_second() + lifetime.as_secs())?;
        let params = |name: String| {
            let mut params = CertificateParams::new([host.to_owned()])?;
            params.distinguished_name.push(DnType::CommonName, name);
            params.not_before = (SystemTime::from(issued) - BACKDATING).into();
            params.not_after = SystemTime::from(expires).into();
            anyhow::Ok(params)
        };
        let mut ca = params(format!("slipway-ca-{}", issued.as_second()))?;
        ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let mut leaf = params("slipway-webhook".to_owned())?;
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        leaf.use_authority_key_identifier_extension = true;

        let ca_key = KeyPair::generate()?;
        let key = KeyPair::generate()?;
        let certificate = leaf.signed_by(&key, &Issuer::from_params(&ca, &ca_key))?;
        Ok(Self {
            issued,
            expires,
            ca: ca.self_signed(&ca_key)?.pem().into(),
            pair: [certificate.pem().into(), key.serialize_pem().into()],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: SignedDuration = SignedDuration::from_hours(24);

    #[test]
    fn each_certificate_is_trusted_well_before_it_is_served_and_never_served_late() {
        slipway_runtime::install_crypto();
        let start: Timestamp = "2049-06-01T00:00:00Z".parse().unwrap();
        let mut data = Data::new();
        let mut served = Vec::new();
        for now in (0..365).step_by(5).map(|day| start + DAY * day) {
            let mut generations = Generations::read(&data);
            generations.advance("a.b.svc", DAY * 90, now).unwrap();
            data = generations.data();
            assert_eq!(Generations::read(&data), generations);

            let pair = generations.serving(now).unwrap();
            let serving = generations.0.iter().find(|it| it.pair == *pair).unwrap();
            assert!(serving.issued == start || serving.issued + DAY * 25 <= now);
            assert!(now + DAY * 30 <= serving.expires && generations.0.len() <= 3);
            served.push(serving.issued);
        }
        served.dedup();
        assert!(served.len() > 10 && served.is_sorted());
    }

    #[test]
    fn a_damaged_secret_is_filled_anew() {
        let damaged = ["1.ca", "1.crt", "1.key"].map(|key| (key.to_owned(), ByteString::default()));
        let mut generations = Generations::read(&damaged.into());
        let now = Timestamp::now();
        generations.advance("a.b.svc", DAY, now).unwrap();
        assert!(generations.serving(now).is_some() && !generations.data().contains_key("1.ca"));
    }
}
