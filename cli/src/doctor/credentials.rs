//! The checks of this process's credentials, and of when credentials expire.

use std::time::{Duration, SystemTime};

use outboard_proto::Credentials;

use super::report::Checklist;

/// Credentials that expire sooner than this get a warning.
const NOTICE: Duration = Duration::from_secs(30 * 24 * 3600);

pub fn check_own(report: &mut Checklist) {
    match Credentials::from_env() {
        Ok(Some(credentials)) => {
            let whose = format!("those of the role {}", credentials.role());
            match credentials.expiry() {
                Some(expiry) => check_expiry(report, &whose, expiry),
                None => report.ok("credentials", whose),
            }
        }
        Ok(None) => report.note("credentials", "none; a secured agent's IP:PORT needs OUTBOARD_CREDENTIALS"),
        Err(error) => {
            report.fail("credentials", error, "set OUTBOARD_CREDENTIALS to the cluster's client.pem")
        }
    }
}

pub fn check_expiry(report: &mut Checklist, whose: &str, expiry: SystemTime) {
    let date = humantime::format_rfc3339_seconds(expiry);
    let remedy =
        "make new ones with `outboard credentials NEW --replace OLD`, or correct this machine's clock";
    match expiry.duration_since(SystemTime::now()) {
        Ok(left) if left > NOTICE => report.ok("credentials", format!("{whose} expire at {date}")),
        Ok(_) => report.warn("credentials", format!("{whose} expire at {date}"), remedy),
        Err(_) => report.fail("credentials", format!("{whose} expired at {date}"), remedy),
    }
}
