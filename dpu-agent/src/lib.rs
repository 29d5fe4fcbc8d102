//! The daemon that runs collectives for the ranks of its host.
//!
//! This library is not an interface. It exists so that the `outboard` command can start agents without a second
//! program, and it may change in any release.
//!
//! The main thread serves the control API. The driver has threads of its own, and is reached by its handle.

mod access;
pub mod card;
mod config;
mod connections;
mod flags;
mod listen;
mod logs;
mod monitor;
mod operator;
mod service;
mod systemd;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::{self, ExitCode};
use std::{panic, thread};

use anyhow::{Context, Result};
use clap::Parser;
use outboard_driver::Driver;
use outboard_proto::Credentials;
use outboard_transport::fabric::FabricKey;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use self::config::AgentConfig;
pub use self::flags::{Flags, VERSION};
use self::listen::Listeners;
use self::monitor::{Monitor, STUCK_AFTER};
use self::service::Service;

/// Runs the agent with a command line, the program's name first.
pub fn main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    match run(&Flags::parse_from(args)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("outboard-agent: {}", format!("{error:#}").trim_end());
            ExitCode::FAILURE
        }
    }
}

fn run(flags: &Flags) -> Result<()> {
    let config =
        AgentConfig::load(flags.check_config.as_deref().or(flags.config.as_deref()), &flags.settings()?)?;
    let credentials = config.credentials.as_deref().map(access::load_credentials).transpose()?;
    if let Some(file) = &flags.check_config {
        return Ok(writeln!(io::stdout(), "{} is valid", file.display())?);
    }
    logs::start(&config);
    abort_on_panic();
    // Each client and each peer takes a file, and the usual soft limit is 1,024.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, rustix::process::Rlimit { current: files.maximum, ..files }).ok();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(serve(
        flags,
        &config,
        credentials,
    ))
}

/// Makes a panic on any thread end the process. If only the progress thread died, the ranks would hang, whereas they
/// notice an agent's exit at once.
fn abort_on_panic() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        report(info);
        process::abort();
    }));
}

async fn serve(flags: &Flags, config: &AgentConfig, credentials: Option<Credentials>) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut driver = config.driver();
    let key = credentials.as_ref().and_then(Credentials::fabric_key).map(FabricKey::new);
    driver.fabrics.iter_mut().for_each(|fabric| fabric.key = key.clone());
    let driver = Driver::new(&driver)?;
    let handle = driver.handle().clone();
    let listeners = Listeners::bind(&config.listen, &config.doca).await?;
    let addresses = listeners.addresses().join(" ");
    let service = Service::new(handle.clone(), config);
    let metrics = Monitor::start(config, &service).await?;
    let progress = driver.spawn().context("cannot start the progress thread")?;
    for fabric in handle.fabrics() {
        tracing::info!(fabric = fabric.name, kind = fabric.kind, address = %fabric.address, "fabric open");
    }
    tracing::info!(name = config.name, addresses, links = handle.links().join(" "), "ready");
    let notifier = systemd::Notifier::ready(&handle, &addresses);
    if flags.ready {
        let metrics = metrics.map(|address| format!("\nmetrics {address}")).unwrap_or_default();
        writeln!(io::stdout(), "ready {addresses}{metrics}")?;
    }
    let drained = async {
        terminate.recv().await;
        notifier.stopping();
        tokio::select! {
            () = operator::drain(&service, config.drain_timeout) => {}
            _ = terminate.recv() => {}
        }
    };
    tokio::select! {
        () = listeners.serve(service.clone(), credentials) => {}
        () = drained => {}
        error = card::device_failure() => return Err(error),
        _ = interrupt.recv() => {}
        () = end_of_input(), if flags.exit_with_stdin => {}
    }
    tracing::info!("stopping");
    timeout(STUCK_AFTER, service.call_driver(Driver::stop))
        .await
        .context("the progress thread is stuck")??;
    progress.join().expect("a panic aborts");
    Ok(())
}

async fn end_of_input() {
    let (ended, wait) = tokio::sync::oneshot::channel();
    thread::spawn(|| ended.send(io::copy(&mut io::stdin(), &mut io::sink())));
    wait.await.ok();
}
