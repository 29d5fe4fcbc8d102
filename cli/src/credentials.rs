//! `outboard credentials`: one file for each role in a cluster.

use std::fs::{DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use outboard_proto::{FABRIC_KEY_LABEL, Role};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

const USES: [(Role, &str); 3] = [
    (Role::Agent, "for every agent, as `credentials` in its config; no user may read it"),
    (Role::Client, "for the users of every host, as OUTBOARD_CREDENTIALS"),
    (Role::Admin, "for operators, as OUTBOARD_CREDENTIALS"),
];

#[derive(clap::Args)]
pub struct CredentialsArgs {
    /// The folder for agent.pem, client.pem and admin.pem.
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

pub fn main(CredentialsArgs { folder }: &CredentialsArgs) -> Result<ExitCode> {
    let file = |role: Role| folder.join(format!("{role}.pem"));
    for (role, _) in USES {
        ensure!(!file(role).exists(), "{} exists; choose another folder", file(role).display());
    }
    let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    created.with_context(|| format!("cannot create {}", folder.display()))?;

    // The authority's key is not kept, so there is nothing to steal that could make more.
    let mut authority = certificate("outboard cluster", Vec::new())?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    for (role, purpose) in USES {
        let key = KeyPair::generate()?;
        let own =
            certificate(&format!("outboard {role}"), vec![role.dns_name()])?.signed_by(&key, &authority)?;
        let mut text = [own.pem(), key.serialize_pem(), authority.pem()].concat();
        if role == Role::Agent {
            let mut secret = [0; 32];
            getrandom::fill(&mut secret).map_err(anyhow::Error::msg)?;
            let lines = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
            text += &pem::encode_config(&pem::Pem::new(FABRIC_KEY_LABEL, secret), lines);
        }
        let opened = OpenOptions::new().write(true).create_new(true).mode(0o600).open(file(role));
        let written = opened.and_then(|mut opened| opened.write_all(text.as_bytes()));
        written.with_context(|| format!("cannot write {}", file(role).display()))?;
        writeln!(io::stdout(), "{}: {purpose}", file(role).display())?;
    }
    Ok(ExitCode::SUCCESS)
}

/// It is valid at any date, since a card's clock is often wrong until it has been set up.
fn certificate(common_name: &str, dns_names: Vec<String>) -> Result<CertificateParams> {
    let mut certificate = CertificateParams::new(dns_names)?;
    certificate.distinguished_name.push(DnType::CommonName, common_name);
    certificate.not_before = rcgen::date_time_ymd(1970, 1, 1);
    Ok(certificate)
}
