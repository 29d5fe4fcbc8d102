//! `outboard credentials`: one file for each role in a cluster.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use outboard_proto::{Credentials, FABRIC_KEY_LABEL, Role};
use pem::Pem;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

const USES: [(Role, &str); 3] = [
    (Role::Agent, "for every agent, as `credentials` in its config; no user may read it"),
    (Role::Client, "for the users of every host, as OUTBOARD_CREDENTIALS"),
    (Role::Admin, "for operators, as OUTBOARD_CREDENTIALS"),
];

const CERTIFICATE_LABEL: &str = "CERTIFICATE";
const LONGEST_VALIDITY: Duration = Duration::from_secs(100 * 366 * 24 * 3600);

#[derive(clap::Args)]
pub struct CredentialsArgs {
    /// The folder for agent.pem, client.pem and admin.pem.
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Make them expire after this time, such as 90d. Every host and card then needs a correct clock [default: never].
    #[arg(long, value_name = "TIME", value_parser = validity)]
    valid_for: Option<Duration>,
    /// Also write DIR/step-1 and DIR/step-2, by which a cluster changes over from the files in this folder while its
    /// jobs run.
    #[arg(long, value_name = "OLD_DIR")]
    replace: Option<PathBuf>,
}

fn validity(text: &str) -> Result<Duration> {
    let time = humantime::parse_duration(text.trim()).context("write a time such as 90d or 1year")?;
    ensure!(!time.is_zero() && time <= LONGEST_VALIDITY, "use 1s to 100years");
    Ok(time)
}

/// The PEM blocks of one role's file.
#[derive(Clone)]
struct RoleFile {
    /// The holder's certificate and key.
    identity: Vec<Pem>,
    /// The authorities and the fabric keys that the holder accepts. An agent signs with the first such key.
    trusted: Vec<Pem>,
}

impl RoleFile {
    fn read(folder: &Path, role: Role) -> Result<Self> {
        let file = file_in(folder, role);
        ensure!(Credentials::load(&file)?.role() == role, "{} is not for the role {role}", file.display());
        let mut blocks = pem::parse_many(fs::read(&file)?)?;
        let own = blocks.iter().position(|block| block.tag() == CERTIFICATE_LABEL);
        let own = blocks.remove(own.expect("the file has loaded"));
        let is_trusted = |block: &Pem| [CERTIFICATE_LABEL, FABRIC_KEY_LABEL].contains(&block.tag());
        let (trusted, key): (Vec<Pem>, Vec<Pem>) = blocks.into_iter().partition(is_trusted);
        Ok(Self { identity: [vec![own], key].concat(), trusted })
    }

    /// The same holder, who also accepts whomever `other` accepts.
    fn also_trusting(&self, other: &Self) -> Self {
        Self { identity: self.identity.clone(), trusted: [&self.trusted[..], &other.trusted].concat() }
    }

    fn write(&self, folder: &Path, role: Role) -> Result<()> {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
        created.with_context(|| format!("cannot create {}", folder.display()))?;
        let lines = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        let blocks = self.identity.iter().chain(&self.trusted);
        let text: String = blocks.map(|block| pem::encode_config(block, lines)).collect();
        let file = file_in(folder, role);
        let opened = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&file);
        let written = opened.and_then(|mut opened| opened.write_all(text.as_bytes()));
        written.with_context(|| format!("cannot write {}", file.display()))
    }
}

fn file_in(folder: &Path, role: Role) -> PathBuf {
    folder.join(format!("{role}.pem"))
}

pub fn main(CredentialsArgs { folder, valid_for, replace }: &CredentialsArgs) -> Result<ExitCode> {
    let [first_step, second_step] = ["step-1", "step-2"].map(|name| folder.join(name));
    for (role, _) in USES {
        for file in [folder, &first_step, &second_step].map(|folder| file_in(folder, role)) {
            ensure!(!file.exists(), "{} exists; choose another folder", file.display());
        }
    }
    let read_set = |old: &Path| USES.iter().map(|(role, _)| RoleFile::read(old, *role)).collect();
    let old: Vec<RoleFile> = replace.as_deref().map_or(Ok(Vec::new()), read_set)?;
    let expiry = valid_for.map(|time| SystemTime::now() + time);
    let new = make_set(expiry)?;

    let mut output = io::stdout();
    for (index, (role, purpose)) in USES.into_iter().enumerate() {
        new[index].write(folder, role)?;
        if let Some(old) = old.get(index) {
            old.also_trusting(&new[index]).write(&first_step, role)?;
            new[index].also_trusting(old).write(&second_step, role)?;
        }
        writeln!(output, "{}: {purpose}", file_in(folder, role).display())?;
    }
    if let Some(expiry) = expiry {
        writeln!(output, "They expire at {}.", humantime::format_rfc3339_seconds(expiry))?;
    }
    if replace.is_some() {
        let [first, second, last] = [&first_step, &second_step, folder].map(|folder| folder.display());
        writeln!(
            output,
            "Install the files of {first} everywhere, then those of {second}, and then those of {last}. \
             Reload every agent in each round."
        )?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Makes a file for each role of [`USES`]. The authority's key is not kept, so there is nothing to steal that could make
/// more.
fn make_set(expiry: Option<SystemTime>) -> Result<Vec<RoleFile>> {
    let mut authority = certificate("outboard cluster", Vec::new(), expiry)?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    let make = |&(role, _): &(Role, &str)| {
        let (key, own) =
            (KeyPair::generate()?, certificate(&format!("outboard {role}"), vec![role.dns_name()], expiry)?);
        let identity =
            vec![pem::parse(own.signed_by(&key, &authority)?.pem())?, pem::parse(key.serialize_pem())?];
        let mut trusted = vec![pem::parse(authority.pem())?];
        if role == Role::Agent {
            let mut secret = [0; 32];
            getrandom::fill(&mut secret).map_err(anyhow::Error::msg)?;
            trusted.push(Pem::new(FABRIC_KEY_LABEL, secret));
        }
        Ok(RoleFile { identity, trusted })
    };
    USES.iter().map(make).collect()
}

/// Without an expiry it is valid at any date, since a card's clock is often wrong until it has been set up.
fn certificate(
    common_name: &str,
    dns_names: Vec<String>,
    expiry: Option<SystemTime>,
) -> Result<CertificateParams> {
    let mut certificate = CertificateParams::new(dns_names)?;
    certificate.distinguished_name.push(DnType::CommonName, common_name);
    certificate.not_before = rcgen::date_time_ymd(1970, 1, 1);
    certificate.not_after = expiry.map_or(certificate.not_after, Into::into);
    Ok(certificate)
}
