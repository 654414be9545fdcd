//! The key pair by which an MPI job's pods log in to each other.

use serde_json::{Value, json};
use ssh_key::getrandom::SysRng;
use ssh_key::rand_core::UnwrapErr;
use ssh_key::{Algorithm, EcdsaCurve, LineEnding, PrivateKey};

/// A Secret's `stringData`. The curve is upstream's, which images in FIPS mode accept too.
pub fn generate() -> ssh_key::Result<Value> {
    let algorithm = Algorithm::Ecdsa { curve: EcdsaCurve::NistP521 };
    let key = PrivateKey::random(&mut UnwrapErr(SysRng), algorithm)?;
    Ok(json!({
        "ssh-privatekey": *key.to_openssh(LineEnding::LF)?,
        "ssh-publickey": key.public_key().to_openssh()? + "\n",
    }))
}
