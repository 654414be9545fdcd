//! The API server's keys, in PEM.

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, PKCS_ECDSA_P256_SHA256,
};

pub struct Keys {
    pub authority: String,
    pub certificate: String,
    pub key: String,
    pub token_signing_key: String,
    pub token_checking_key: String,
}

/// An authority and a leaf, because rustls refuses an authority as a server's own certificate.
pub fn generate(server_names: &[&str]) -> Result<Keys> {
    let new_key = || KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256);
    let authority_key = new_key()?;
    let key = new_key()?;
    let token_key = new_key()?;

    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "slipway-sandbox");
    authority.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign];

    let names: Vec<_> = server_names.iter().map(ToString::to_string).collect();
    let mut leaf = CertificateParams::new(names)?;
    leaf.distinguished_name.push(DnType::CommonName, "kubernetes");
    leaf.use_authority_key_identifier_extension = true;

    Ok(Keys {
        authority: authority.self_signed(&authority_key)?.pem(),
        certificate: leaf.signed_by(&key, &Issuer::from_params(&authority, &authority_key))?.pem(),
        key: key.serialize_pem(),
        token_signing_key: token_key.serialize_pem(),
        token_checking_key: token_key.public_key_pem(),
    })
}
