//! The address of a NATS account, and its credentials.
//!
//! Every file is read again for each connection, so rotating one needs no restart.

use std::path::PathBuf;

use anyhow::{Context as _, Result, anyhow, ensure};
use async_nats::{Auth, AuthError, ConnectOptions, ServerAddr};
use nkeys::{KeyPair, KeyPairType};
use percent_encoding::percent_decode_str;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::sign::CertifiedKey;
use slipway_resources::text;

use crate::{NatsFiles, NatsSettings, SecretUrl};

#[derive(Clone, Debug)]
pub(super) struct Login {
    pub url: SecretUrl,
    url_flag: &'static str,
    /// The account that holds only public events.
    pub is_public: bool,
    ca: Option<File>,
    credentials: Option<File>,
    /// The client certificate and its key.
    certificate: Option<(File, File)>,
}

impl Login {
    pub fn internal(url: &SecretUrl, files: &NatsFiles) -> Self {
        let certificate = File::given("--nats-cert", &files.nats_cert);
        Self {
            url: url.clone(),
            url_flag: "--nats-url",
            is_public: false,
            ca: File::given("--nats-ca", &files.nats_ca),
            credentials: File::given("--nats-creds", &files.nats_creds),
            certificate: certificate.zip(File::given("--nats-key", &files.nats_key)),
        }
    }

    /// `None` if public events are in the internal account.
    pub fn public(settings: &NatsSettings) -> Option<Self> {
        let credentials = File::given("--nats-public-creds", &settings.nats_public_creds);
        let certificate = File::given("--nats-public-cert", &settings.nats_public_cert)
            .zip(File::given("--nats-public-key", &settings.nats_public_key));
        let mut login = Self::internal(&settings.nats_url, &settings.files);
        if let Some(url) = &settings.nats_public_url {
            // The internal credentials would put public events in the internal account.
            login.url = url.clone();
            login.url_flag = "--nats-public-url";
            login.credentials = None;
        } else if credentials.is_none() && certificate.is_none() {
            return None;
        }
        Some(Self {
            is_public: true,
            credentials: credentials.or(login.credentials),
            certificate: certificate.or(login.certificate),
            ..login
        })
    }

    /// Fails if the URL is malformed, or a file cannot be used as it is now.
    pub fn options(&self) -> Result<(ConnectOptions, Vec<ServerAddr>)> {
        let servers = self.url.expose().split(',').map(|server| server.trim().parse());
        let servers: Vec<_> = servers.collect::<Result<_, _>>().map_err(|_| self.malformed())?;
        self.check_files()?;
        let from_url = auth_in(&servers);
        let credentials = self.credentials.clone();
        let mut options = ConnectOptions::with_auth_callback(move |nonce| {
            let sign = |file: &File| file.parse(Credentials::parse)?.sign(&nonce, &from_url);
            let auth = credentials.as_ref().map_or_else(|| Ok(from_url.clone()), sign);
            std::future::ready(auth.map_err(|error| AuthError::new(format!("{error:#}"))))
        });
        if let Some(ca) = &self.ca {
            options = options.add_root_certificates(ca.path.clone()).require_tls(true);
        }
        if let Some((certificate, key)) = self.certificate.clone() {
            options = options.add_client_certificate(certificate.path, key.path).require_tls(true);
        }
        Ok((options, servers))
    }

    /// Names the file that is unusable, which async-nats' own errors do not.
    pub fn check_files(&self) -> Result<()> {
        self.ca.iter().try_for_each(|file| file.parse(certificates).map(drop))?;
        self.credentials.iter().try_for_each(|file| file.parse(Credentials::parse).map(drop))?;
        let Some((certificate, key)) = &self.certificate else { return Ok(()) };
        let chain = certificate.parse(certificates)?;
        crate::install_crypto();
        let provider =
            rustls::crypto::CryptoProvider::get_default().context("TLS is not set up")?;
        key.parse(|pem| {
            let key = PrivateKeyDer::from_pem_slice(pem).ok();
            let key = key.context("it holds no unencrypted private key in PEM")?;
            let pair = CertifiedKey::from_der(chain, key, provider);
            pair.map(drop).with_context(|| format!("it is no key for {}", certificate.flag))
        })
    }

    pub fn malformed(&self) -> anyhow::Error {
        let Self { url_flag, url, .. } = self;
        anyhow!(
            "{url_flag}: {url} is not like nats://user:password@host:4222 \
             (percent-encode punctuation in a password)"
        )
    }
}

/// async-nats ignores credentials in a URL, so they are extracted here.
fn auth_in(servers: &[ServerAddr]) -> Auth {
    let decode = |text| Some(percent_decode_str(text).decode_utf8_lossy().into_owned());
    let mut auth = Auth::new();
    match servers.iter().find_map(|server| Some((server.username()?, server.password()))) {
        Some((user, Some(password))) => {
            auth.username = decode(user);
            auth.password = decode(password);
        }
        Some((token, None)) => auth.token = decode(token),
        None => {}
    }
    auth
}

/// A file, and the flag that named it.
#[derive(Clone, Debug)]
struct File {
    flag: &'static str,
    path: PathBuf,
}

impl File {
    fn given(flag: &'static str, path: &Option<PathBuf>) -> Option<Self> {
        path.clone().map(|path| Self { flag, path })
    }

    fn parse<T>(&self, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        let parsed = std::fs::read(&self.path).map_err(Into::into).and_then(|bytes| parse(&bytes));
        parsed.with_context(|| format!("{}: cannot read {}", self.flag, self.path.display()))
    }
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    all.ok().filter(|all| !all.is_empty()).context("it holds no certificate in PEM")
}

/// A user's NKey, with the JWT that a server in operator mode wants.
struct Credentials {
    key: KeyPair,
    jwt: Option<String>,
}

impl Credentials {
    /// Finds the seed and the JWT by their form, and ignores the text around them.
    fn parse(bytes: &[u8]) -> Result<Self> {
        let text = text::decode(bytes).ok().context("it is not UTF-8 text")?;
        let mut keys = text.split_whitespace().filter_map(|word| KeyPair::from_seed(word).ok());
        let key = keys.find(|key| key.key_pair_type() == KeyPairType::User);
        let key = key.context("it holds no user's NKey seed, which starts with SU")?;
        let jwt = text.split_whitespace().find(|word| word.starts_with("eyJ"));
        ensure!(
            jwt.map_or(!text.contains("USER JWT"), |jwt| jwt.split('.').count() == 3),
            "its JWT is not whole, on one line"
        );
        Ok(Self { key, jwt: jwt.map(str::to_owned) })
    }

    /// Includes the URL's password or token, for a server that has an authorization callout.
    fn sign(self, nonce: &[u8], from_url: &Auth) -> Result<Auth> {
        let mut auth = from_url.clone();
        auth.signature = Some(self.key.sign(nonce)?);
        auth.nkey = self.jwt.is_none().then(|| self.key.public_key());
        auth.jwt = self.jwt;
        Ok(auth)
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    const JWT: &str = "eyJhIjoxfQ.eyJiIjoyfQ.c2ln";

    fn decorated(jwt: &str, seed: &str) -> String {
        format!(
            "-----BEGIN NATS USER JWT-----\n{jwt}\n------END NATS USER JWT------\n\n\
             *** SUCH a seed is a secret ***\n\n\
             -----BEGIN USER NKEY SEED-----\n{seed}\n------END USER NKEY SEED------\n"
        )
    }

    #[test]
    fn credentials_are_read_however_they_were_saved() {
        let key = KeyPair::new_user();
        let seed = key.seed().unwrap();
        let file = decorated(JWT, &seed);
        for (text, jwt) in [
            (file.clone(), Some(JWT)),
            (file.trim_end().replace('\n', " \r\n"), Some(JWT)),
            (format!("\u{feff}{seed}"), None),
        ] {
            let auth = Credentials::parse(text.as_bytes()).unwrap().sign(b"n", &Auth::new());
            let auth = auth.unwrap();
            key.verify(b"n", &auth.signature.unwrap()).unwrap();
            assert_eq!(auth.jwt.as_deref(), jwt);
            assert_eq!(auth.nkey, jwt.is_none().then(|| key.public_key()));
        }
    }

    #[test]
    fn a_seed_that_spells_jwt_is_still_a_seed() {
        let mut bytes = [0; 32];
        bytes[3] = 0x4d;
        bytes[4] = 0xa6;
        let seed = KeyPair::new_from_raw(KeyPairType::User, bytes).unwrap().seed().unwrap();
        assert!(seed.contains("JWT"), "{seed}");
        assert_eq!(Credentials::parse(seed.as_bytes()).unwrap().jwt, None);
    }

    #[test]
    fn damaged_credentials_are_refused_without_showing_them() {
        let seed = KeyPair::new_user().seed().unwrap();
        for (text, cause) in [
            (String::new(), "no user's NKey seed"),
            (decorated(JWT, &seed[..50]), "no user's NKey seed"),
            (decorated(JWT, &KeyPair::new_account().seed().unwrap()), "no user's NKey seed"),
            (decorated(&JWT.replace('.', ".\n"), &seed), "JWT is not whole"),
            (decorated("", &seed), "JWT is not whole"),
        ] {
            let error = format!("{:#}", Credentials::parse(text.as_bytes()).err().unwrap());
            assert!(error.contains(cause) && !error.contains(&seed[..10]), "{error}");
        }
    }

    #[test]
    fn the_public_login_takes_what_it_lacks_from_the_internal_one() {
        #[derive(Parser)]
        struct Flags {
            #[command(flatten)]
            nats: NatsSettings,
        }
        let public = |more: &str| {
            let flags = format!("x --nats-url=in --nats-creds=c --nats-cert=t --nats-key=k {more}");
            let login = Login::public(&Flags::parse_from(flags.split_whitespace()).nats)?;
            let (certificate, key) = login.certificate.unzip();
            let files = [login.credentials, certificate, key].into_iter().flatten();
            let files = String::from_iter(files.map(|file| format!(" {}", file.path.display())));
            Some(format!("{}{files}", login.url))
        };
        assert_eq!(public(""), None);
        assert_eq!(public("--nats-public-creds=C").unwrap(), "in C t k");
        assert_eq!(public("--nats-public-cert=T --nats-public-key=K").unwrap(), "in c T K");
        assert_eq!(public("--nats-public-url=out").unwrap(), "out t k");
    }
}
